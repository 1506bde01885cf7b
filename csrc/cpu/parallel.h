// The one way in which kernels use threads.
#pragma once

#include <algorithm>
#include <atomic>
#include <chrono>
#include <cstdint>
#include <thread>

#include "cpu/tuning.h"

namespace mi::cpu {

int thread_count();
void set_thread_count(int count);

// Data that two threads write must lie this far apart. Apple's cache lines are this long.
inline constexpr int kFalseSharingBytes = 128;

// `cost` is the bytes of memory traffic that a whole job is worth. A cost of 0 gets one thread.
inline int threads_for(int64_t cost) {
  return int(std::clamp<int64_t>(cost / tuning::kCostPerThread, 1, thread_count()));
}

// Polls for a short while. Yielding instead would give up a whole time slice.
template <typename F>
void spin_briefly(F is_ready) {
  auto end =
      std::chrono::steady_clock::now() + std::chrono::microseconds(tuning::kSpinMicroseconds);
  while (!is_ready() && std::chrono::steady_clock::now() < end) {
  }
}

// Waits for a task that has started, and which may need this core to finish.
template <typename F>
void wait_until(F is_ready) {
  for (spin_briefly(is_ready); !is_ready();) std::this_thread::yield();
}

// Divides the tasks into `shares` consecutive shares. Within a share, tasks start in order.
void run_tasks(int64_t count, int threads, int shares, void (*task)(void*, int64_t), void* context);

enum class StartOrder { any, ascending };

// Calls task(i) for each i in [0, count). If one runs out of memory, the caller gets the exception.
template <typename F>
void parallel_for(int64_t count, int64_t cost, F task, StartOrder order = StartOrder::any) {
  int threads = int(std::min<int64_t>(threads_for(cost), count));
  int shares = order == StartOrder::ascending ? 1 : threads;
  run_tasks(count, threads, shares, [](void* f, int64_t i) { (*static_cast<F*>(f))(i); }, &task);
}

// Calls task(begin, end) on ranges that cover [0, count). They depend on the number of threads, so
// rounding must not depend on them.
template <typename F>
void parallel_ranges(int64_t count, int64_t cost, F task) {
  int threads = threads_for(cost);
  auto tasks_per_thread = [=] {
    return std::clamp(cost / threads / tuning::kCostPerTask, tuning::kMinTasksPerThread,
                      tuning::kMaxTasksPerThread);
  };
  int64_t ranges = std::min<int64_t>(count, threads == 1 ? 1 : tasks_per_thread() * threads);
  auto start = [=](int64_t i) { return count / ranges * i + std::min(i, count % ranges); };
  parallel_for(ranges, cost, [&](int64_t i) { task(start(i), start(i + 1)); });
}

// The least result of search(i) for i in [0, count), or -1 if there is none. Each search returns -1
// or a position, and positions must rise with i.
template <typename F>
int64_t find_first(int64_t count, int64_t cost, F search) {
  constexpr uint64_t kNone = uint64_t(-1);
  std::atomic<uint64_t> least = kNone;
  parallel_ranges(count, cost, [&](int64_t i, int64_t end) {
    uint64_t found = kNone;
    while (i < end && found == kNone) found = search(i++);
    for (uint64_t seen = least; found < seen && !least.compare_exchange_weak(seen, found);) {
    }
  });
  return int64_t(least.load());
}

}  // namespace mi::cpu
