// Runs one threadgroup at a time, each thread a fiber, simdgroups and lanes in a random order.
#pragma once

#include <stdarg.h>
#include <stdint.h>
#include <stdio.h>

constexpr uint32_t kSimdWidth = 32;
constexpr uint32_t kMaxThreads = 1024;
// Not a power of two, so that the tops of the stacks spread over the cache.
constexpr size_t kStackBytes = 128 * 1024 + 320;

enum class State { kRunnable, kAtSimdCall, kAtBarrier, kDone };

// What a barrier orders. The first two are the bits of mem_flags.
enum Fence { kDeviceFence, kThreadgroupFence, kExecutionFence, kFenceCount };

struct Thread {
  void* stack_pointer;
  uint32_t index;
  State state;
  uint64_t path;     // The sum of a key for each call that led here.
  uint32_t line;     // Of the latest checked access or synchronising call.
  uint32_t uniform;  // An argument on which all who wait together must agree.
  uint32_t atomic_loads;
};

struct Simdgroup {
  // Double-buffered: a lane may reach the next simd call before the others have read this one.
  uint32_t values[2][kSimdWidth];
  uint32_t exchanges;
  uint64_t fenced_at[kFenceCount];
};

inline Thread threads[kMaxThreads];
inline Simdgroup simdgroups[kMaxThreads / kSimdWidth];
alignas(16) inline char stacks[kMaxThreads][kStackBytes];
inline Thread host;
inline Thread* current;
inline Thread** next_in_turn;

inline void (*kernel_entry)();
inline uint32_t thread_count;
inline uint32_t group_position[3];
inline char failure[512];

// Advances at every synchronisation and never restarts, so old records need no clearing.
inline uint64_t now = 1;
inline uint64_t dispatch_started_at, group_started_at, group_fenced_at[kFenceCount];

inline uint64_t random_state;

inline uint64_t random_below(uint64_t bound) {
  random_state = random_state * 6364136223846793005u + 1442695040888963407u;
  return (static_cast<__uint128_t>(random_state) * bound) >> 64;
}

// swapcontext makes a system call for the signal mask, and is far slower.
[[gnu::naked, gnu::noinline]] static void switch_stacks(void** /*save*/, void* /*resume*/) {
  asm("push %rbp; push %rbx; push %r12; push %r13; push %r14; push %r15;"
      "mov %rsp, (%rdi); mov %rsi, %rsp;"
      "pop %r15; pop %r14; pop %r13; pop %r12; pop %rbx; pop %rbp; ret");
}

inline void switch_to(Thread* next) {
  Thread* previous = current;
  current = next;
  switch_stacks(&previous->stack_pointer, next->stack_pointer);
}

inline void suspend(State state) {
  current->state = state;
  switch_to(*next_in_turn++);
}

// Abandons the dispatch from inside a thread.
[[noreturn, gnu::cold, gnu::format(printf, 1, 2)]] inline void fail(const char* format, ...) {
  va_list arguments;
  va_start(arguments, format);
  int length = vsnprintf(failure, sizeof failure / 2, format, arguments);
  va_end(arguments);
  snprintf(failure + length, sizeof failure / 2, " (thread %u of threadgroup %u, %u; line %u)",
           current->index, group_position[0], group_position[1], current->line);
  switch_to(&host);
  __builtin_unreachable();
}

inline void thread_main() {
  kernel_entry();
  suspend(State::kDone);
}

inline void start_thread(uint32_t index) {
  // Six saved registers, the address that switch_stacks returns to, and a slot for alignment.
  void** frame = reinterpret_cast<void**>(stacks[index] + kStackBytes) - 8;
  frame[6] = reinterpret_cast<void*>(thread_main);
  threads[index] = {.stack_pointer = frame, .index = index, .state = State::kRunnable};
}

// Wakes `count` threads, all of which must be waiting where `waiter` is.
inline bool release(Thread* first, uint32_t count, const Thread waiter, const char* what) {
  for (Thread* thread = first; thread < first + count; ++thread) {
    bool same_place = thread->state == waiter.state && thread->path == waiter.path;
    if (!same_place || thread->uniform != waiter.uniform) {
      snprintf(failure, sizeof failure,
               "divergent %s: thread %u waits at line %u, but thread %u %s", what, waiter.index,
               waiter.line, thread->index,
               same_place                      ? "passes another argument"
               : thread->state == State::kDone ? "has returned"
                                               : "waits elsewhere");
      return false;
    }
    thread->state = State::kRunnable;
  }
  return true;
}

inline void record_fence(uint64_t* fenced_at, uint32_t fences) {
  ++now;
  for (int fence = 0; fence < kFenceCount; ++fence) {
    if (fences >> fence & 1) fenced_at[fence] = now;
  }
}

inline Thread* find(Thread* first, uint32_t count, State state) {
  for (Thread* thread = first; thread < first + count; ++thread) {
    if (thread->state == state) return thread;
  }
  return nullptr;
}

// Runs each runnable lane until it next suspends. Returns whether the simdgroup can go on.
inline bool take_turn(uint32_t simdgroup) {
  Thread* lanes = threads + simdgroup * kSimdWidth;
  Thread* turn[kSimdWidth + 1];
  uint32_t count = 0, start = random_below(kSimdWidth), step = random_below(kSimdWidth) | 1;
  for (uint32_t i = 0; i < kSimdWidth; ++i) {
    Thread* lane = lanes + (start + i * step) % kSimdWidth;
    if (lane->state == State::kRunnable) turn[count++] = lane;
  }
  turn[count] = &host;
  next_in_turn = turn + 1;
  switch_to(turn[0]);
  if (*failure) return false;
  if (find(lanes, kSimdWidth, State::kRunnable)) return true;
  Thread* waiter = find(lanes, kSimdWidth, State::kAtSimdCall);
  return waiter && release(lanes, kSimdWidth, *waiter, "simd call");
}

inline void run_threadgroup() {
  current = &host;
  group_started_at = ++now;
  for (uint32_t index = 0; index < thread_count; ++index) start_thread(index);
  while (true) {
    uint32_t active[kMaxThreads / kSimdWidth], count = thread_count / kSimdWidth;
    for (uint32_t i = 0; i < count; ++i) active[i] = i;
    while (count > 0) {
      uint32_t pick = random_below(count);
      if (!take_turn(active[pick])) active[pick] = active[--count];
      if (*failure) return;
    }
    Thread* waiter = find(threads, thread_count, State::kAtBarrier);
    if (!waiter || !release(threads, thread_count, *waiter, "barrier")) return;
    record_fence(group_fenced_at, waiter->uniform);
  }
}
