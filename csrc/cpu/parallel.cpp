#include "cpu/parallel.h"

#include <atomic>
#include <new>
#include <thread>

#if defined(__APPLE__)
#include <dispatch/dispatch.h>
#elif defined(_OPENMP)
#include <omp.h>
#endif

namespace mi::cpu {

namespace {

int default_thread_count() {
#if defined(_OPENMP) && !defined(__APPLE__)
  return omp_get_max_threads();
#else
  return std::max(1, int(std::thread::hardware_concurrency()));
#endif
}

std::atomic<int> configured_threads = default_thread_count();

struct Queue {
  int64_t count;
  void (*task)(void*, int64_t);
  void* context;
  std::atomic<int64_t> next = 0;
  std::atomic<bool> out_of_memory = false;
};

void drain(void* shared, size_t) {
  Queue& queue = *static_cast<Queue*>(shared);
  try {
    for (int64_t i = queue.next++; i < queue.count; i = queue.next++) queue.task(queue.context, i);
  } catch (const std::bad_alloc&) {
    queue.out_of_memory = true;
  }
}

void drain_together(Queue& queue, int threads) {
#if defined(__APPLE__)
  dispatch_apply_f(threads, DISPATCH_APPLY_AUTO, &queue, drain);
#elif defined(_OPENMP)
#pragma omp parallel num_threads(threads)
  drain(&queue, 0);
#else
  // ThreadSanitizer cannot see into OpenMP, so its build takes this branch.
  if (threads == 1) return drain(&queue, 0);
  std::thread helper(drain, &queue, 0);
  drain_together(queue, threads - 1);
  helper.join();
#endif
}

}  // namespace

int thread_count() { return configured_threads; }

void set_thread_count(int count) { configured_threads = count; }

void run_tasks(int64_t count, int threads, void (*task)(void*, int64_t), void* context) {
  Queue queue{count, task, context};
  threads > 1 ? drain_together(queue, threads) : drain(&queue, 0);
  if (queue.out_of_memory) throw std::bad_alloc();
}

}  // namespace mi::cpu
