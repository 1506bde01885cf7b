#include "cpu/parallel.h"

#include <atomic>

#include <condition_variable>
#include <deque>
#include <memory>
#include <mutex>
#include <thread>

#ifdef __APPLE__
#include <dispatch/dispatch.h>
#else
#include <sched.h>
#endif

namespace mi::cpu {

namespace {

struct Queue {
  int64_t count;
  void (*task)(void*, int64_t);
  void* context;
  std::atomic<int64_t> started = 0, finished = 0;
  std::atomic<bool> out_of_memory = false;

  void drain() {
    for (int64_t i = started++; i < count; i = started++) {
      try {
        task(context, i);
      } catch (const std::bad_alloc&) {
        out_of_memory = true;
      }
      ++finished;
    }
  }
};

#ifdef __APPLE__

int usable_cores() { return int(std::thread::hardware_concurrency()); }

void drain_together(const std::shared_ptr<Queue>& queue, int threads) {
  dispatch_apply_f(threads, DISPATCH_APPLY_AUTO, queue.get(),
                   [](void* shared, size_t) { static_cast<Queue*>(shared)->drain(); });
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
    try {
      for (; threads_ < count; ++threads_) std::thread([this] { serve(); }).detach();
    } catch (const std::system_error&) {
      // The job gets done by the threads that exist.
    }
    std::erase_if(invitations_, [](const auto& old) { return old->started >= old->count; });
    invitations_.insert(invitations_.end(), count, queue);
    has_invitations_ = true;
    lock.unlock();
    while (count-- > 0) invited_.notify_one();
  }

 private:
  [[noreturn]] void serve() {
    for (;;) {
      spin_briefly([this] { return has_invitations_.load(); });
      std::unique_lock lock(mutex_);
      invited_.wait(lock, [this] { return !invitations_.empty(); });
      std::shared_ptr<Queue> queue = std::move(invitations_.front());
      invitations_.pop_front();
      has_invitations_ = !invitations_.empty();
      lock.unlock();
      queue->drain();
    }
  }

  std::mutex mutex_;
  std::condition_variable invited_;
  std::deque<std::shared_ptr<Queue> > invitations_;
  std::atomic<bool> has_invitations_ = false;
  int threads_ = 0;
};

void drain_together(const std::shared_ptr<Queue>& queue, int threads) {
  // Never freed: its threads run until the process ends.
  static Helpers& helpers = *new Helpers;
  helpers.invite(queue, threads - 1);
  queue->drain();
  wait_until([&] { return queue->finished == queue->count; });
}

#endif

std::atomic<int> configured_threads = std::max(1, usable_cores());

}  // namespace

int thread_count() { return configured_threads; }

void set_thread_count(int count) { configured_threads = count; }

void run_tasks(int64_t count, int threads, void (*task)(void*, int64_t), void* context) {
  if (threads <= 1) {
    for (int64_t i = 0; i < count; ++i) task(context, i);
    return;
  }
  std::shared_ptr<Queue> queue(new Queue{count, task, context});
  drain_together(queue, threads);
  if (queue->out_of_memory) throw std::bad_alloc();
}

}  // namespace mi::cpu
