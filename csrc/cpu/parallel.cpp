#include "cpu/parallel.h"

#include <atomic>
#include <condition_variable>
#include <deque>
#include <memory>
#include <mutex>
#include <thread>
#include <vector>

#ifdef __APPLE__
#include <dispatch/dispatch.h>
#else
#include <sched.h>
#include <sys/syscall.h>
#include <unistd.h>
#endif

namespace mi::cpu {

namespace {

// The tasks of one job. A thread works through its own share before it helps with the others. So
// consecutive jobs find their parts of an array in the same core's cache, and threads do not fault
// in the same huge page.
class Queue {
 public:
  Queue(int64_t count, int shares, void (*task)(void*, int64_t), void* context)
      : shares_(shares), unfinished_(count), task_(task), context_(context) {
    for (int i = 0; i < shares; ++i) {
      shares_[i].next = count * i / shares;
      shares_[i].end = count * (i + 1) / shares;
    }
  }

  void drain(size_t own_share) {
    int64_t done = 0;
    for (size_t step = 0; step < shares_.size(); ++step) {
      Share& share = shares_[(own_share + step) % shares_.size()];
      for (int64_t i; (i = share.next++) < share.end; ++done) {
        try {
          task_(context_, i);
        } catch (const std::bad_alloc&) {
          out_of_memory = true;
        }
      }
    }
    unfinished_ -= done;
  }

  bool is_finished() const { return unfinished_ == 0; }

  std::atomic<bool> out_of_memory = false;

 private:
  struct alignas(kFalseSharingBytes) Share {
    std::atomic<int64_t> next;
    int64_t end;
  };

  std::vector<Share> shares_;
  std::atomic<int64_t> unfinished_;
  void (*task_)(void*, int64_t);
  void* context_;
};

#ifdef __APPLE__

int usable_cores() { return int(std::thread::hardware_concurrency()); }

void drain_together(const std::shared_ptr<Queue>& queue, int threads) {
  dispatch_apply_f(threads, DISPATCH_APPLY_AUTO, queue.get(),
                   [](void* shared, size_t share) { static_cast<Queue*>(shared)->drain(share); });
}

#else

int usable_cores() {
  cpu_set_t cores;
  return sched_getaffinity(0, sizeof cores, &cores) == 0 ? CPU_COUNT(&cores) : 1;
}

// Helpers are invited to a queue, but only the tasks that they start are waited for. OpenMP waits
// for every thread of its team, which stalls a short job for a whole time slice on a busy machine.
class Helpers {
 public:
  void invite(const std::shared_ptr<Queue>& queue, int count) {
    std::unique_lock lock(mutex_);
    while (int(helpers_.size()) < count && add_helper()) {
    }
    std::erase_if(invitations_, [](const auto& old) { return old->is_finished(); });
    invitations_.insert(invitations_.end(), count, queue);
    has_invitations_ = true;
    for (Helper& helper : helpers_) move_off_this_core(helper);
    lock.unlock();
    while (count-- > 0) invited_.notify_one();
  }

 private:
  struct Helper {
    std::atomic<pid_t> thread = 0;
    std::atomic<int> polling_core = -1;  // -1 unless it is polling
  };

  bool add_helper() {
    Helper& helper = helpers_.emplace_back();
    try {
      std::thread([this, &helper] { serve(helper); }).detach();
      return true;
    } catch (const std::system_error&) {
      // The job gets done by the threads that exist.
      helpers_.pop_back();
      return false;
    }
  }

  // A helper that polls on this thread's core would wait behind it for the whole job, because the
  // scheduler looks for an idle core only when a thread wakes. Forbidding the core for a moment
  // moves the helper at once.
  static void move_off_this_core(Helper& helper) {
    int core = sched_getcpu();
    cpu_set_t allowed, others;
    if (core < 0 || helper.polling_core != core ||
        sched_getaffinity(helper.thread, sizeof allowed, &allowed))
      return;
    others = allowed;
    CPU_CLR(core, &others);
    if (sched_setaffinity(helper.thread, sizeof others, &others) == 0) {
      sched_setaffinity(helper.thread, sizeof allowed, &allowed);
    }
  }

  [[noreturn]] void serve(Helper& self) {
    self.thread = pid_t(syscall(SYS_gettid));
    for (;;) {
      // The thread that waits in mx.eval is often woken on this core, and must not wait for it.
      auto end = std::chrono::steady_clock::now() +
                 std::chrono::microseconds(tuning::kHelperPollMicroseconds);
      while (!has_invitations_ && std::chrono::steady_clock::now() < end) {
        self.polling_core = sched_getcpu();
        std::this_thread::yield();
      }
      self.polling_core = -1;
      std::unique_lock lock(mutex_);
      invited_.wait(lock, [this] { return !invitations_.empty(); });
      std::shared_ptr<Queue> queue = std::move(invitations_.front());
      invitations_.pop_front();
      has_invitations_ = !invitations_.empty();
      lock.unlock();
      queue->drain(sched_getcpu());
    }
  }

  std::mutex mutex_;
  std::condition_variable invited_;
  std::deque<Helper> helpers_;
  std::deque<std::shared_ptr<Queue> > invitations_;
  std::atomic<bool> has_invitations_ = false;
};

void drain_together(const std::shared_ptr<Queue>& queue, int threads) {
  // Never freed: its threads run until the process ends.
  static Helpers& helpers = *new Helpers;
  helpers.invite(queue, threads - 1);
  queue->drain(sched_getcpu());
  wait_until([&] { return queue->is_finished(); });
}

#endif

std::atomic<int> configured_threads = std::max(1, usable_cores());

}  // namespace

int thread_count() { return configured_threads; }

void set_thread_count(int count) { configured_threads = count; }

void run_tasks(int64_t count, int threads, int shares, void (*task)(void*, int64_t),
               void* context) {
  if (threads <= 1) {
    for (int64_t i = 0; i < count; ++i) task(context, i);
    return;
  }
  auto queue = std::make_shared<Queue>(count, shares, task, context);
  drain_together(queue, threads);
  if (queue->out_of_memory) throw std::bad_alloc();
}

}  // namespace mi::cpu
