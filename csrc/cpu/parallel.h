// The one way in which kernels use threads.
#pragma once

#include <algorithm>
#include <atomic>
#include <chrono>
#include <cstdint>
#include <thread>

namespace mi::cpu {

int thread_count();
void set_thread_count(int count);

// Work that moves fewer bytes than this is done before another thread would wake.
inline constexpr int64_t kParallelBytes = 512 << 10;

// Smaller pieces of a job leave less waiting at its end, but each costs a start.
inline constexpr int64_t kPieceBytes = 256 << 10;

inline int threads_for(int64_t bytes) {
  return int(std::clamp<int64_t>(2 * bytes / kParallelBytes, 1, thread_count()));
}

// Polls for about as long as waking a thread takes. Yielding would give up a whole time slice.
template <typename F>
void spin_briefly(F is_ready) {
  auto end = std::chrono::steady_clock::now() + std::chrono::microseconds(50);
  while (!is_ready() && std::chrono::steady_clock::now() < end) {
  }
}

// Waits for a task that has started, and which may need this core to finish.
template <typename F>
void wait_until(F is_ready) {
  for (spin_briefly(is_ready); !is_ready();) std::this_thread::yield();
}

// The tasks are divided into `lanes` consecutive shares, and each share's start in order.
void run_tasks(int64_t count, int threads, int lanes, void (*task)(void*, int64_t), void* context);

// Calls task(i) for each i in [0, count). `bytes` is the memory traffic that the whole job is
// worth. With `in_order`, tasks start in that order. If one runs out of memory, the caller gets the
// exception.
template <typename F>
void parallel_for(int64_t count, int64_t bytes, F task, bool in_order = false) {
  int threads = int(std::min<int64_t>(threads_for(bytes), count));
  run_tasks(
      count, threads, in_order ? 1 : threads, [](void* f, int64_t i) { (*static_cast<F*>(f))(i); },
      &task);
}

// Calls task(begin, end) on pieces of [0, count). Their bounds depend on the number of threads.
template <typename F>
void parallel_ranges(int64_t count, int64_t bytes, F task) {
  int threads = threads_for(bytes);
  int64_t pieces = std::min<int64_t>(
      count,
      threads == 1 ? 1 : std::clamp<int64_t>(bytes / threads / kPieceBytes, 4, 32) * threads);
  auto bound = [=](int64_t i) { return count / pieces * i + std::min(i, count % pieces); };
  parallel_for(pieces, bytes, [&](int64_t i) { task(bound(i), bound(i + 1)); });
}

// The least non-negative result of search(i) for i in [0, count), or -1. Results rise with i.
template <typename F>
int64_t find_first(int64_t count, int64_t bytes, F search) {
  std::atomic<uint64_t> least = UINT64_MAX;
  parallel_ranges(count, bytes, [&](int64_t i, int64_t end) {
    uint64_t found = UINT64_MAX;
    while (i < end && found == UINT64_MAX) found = search(i++);
    for (uint64_t seen = least; found < seen && !least.compare_exchange_weak(seen, found);) {
    }
  });
  return int64_t(least.load());
}

}  // namespace mi::cpu
