// The functions that compiled kernels call, and the dispatch loop that Python calls.

#include "memory.h"

#define EXPORT extern "C" [[gnu::visibility("default")]]

namespace {

struct Launch {
  void (*entry)();
  uint64_t groups[2], threads, bindings, seed;
};

Launch launch;

constexpr uint32_t kFlushSubnormals = 0x8040;  // MXCSR's flush-to-zero and denormals-are-zero.
constexpr uint32_t kSpinLimit = 1 << 16;
constexpr uint32_t kExecution = 1 << kExecutionFence;

void pause(State state) {
  settle_contested_write();
  suspend(state);
}

uint32_t on_x(uint32_t axis, uint32_t value, uint32_t elsewhere) {
  return axis == 0 ? value : elsewhere;
}

uint64_t coprime_step(uint64_t count) {
  while (true) {
    uint64_t step = 1 + random_below(count), a = step, b = count;
    while (b) {
      uint64_t rest = a % b;
      a = b;
      b = rest;
    }
    if (a == 1) return step;
  }
}

}  // namespace

EXPORT uint32_t msl_threadgroup_position_in_grid(uint32_t axis) { return group_position[axis]; }
EXPORT uint32_t msl_threadgroups_per_grid(uint32_t axis) {
  return axis < 2 ? launch.groups[axis] : 1;
}
EXPORT uint32_t msl_threads_per_threadgroup(uint32_t axis) { return on_x(axis, thread_count, 1); }
EXPORT uint32_t msl_thread_position_in_threadgroup(uint32_t axis) {
  return on_x(axis, current->index, 0);
}
EXPORT uint32_t msl_thread_position_in_grid(uint32_t axis) {
  return on_x(axis, group_position[0] * thread_count + current->index, group_position[axis]);
}
EXPORT uint32_t msl_thread_index_in_threadgroup(uint32_t) { return current->index; }
EXPORT uint32_t msl_thread_index_in_simdgroup(uint32_t) { return current->index % kSimdWidth; }
EXPORT uint32_t msl_simdgroup_index_in_threadgroup(uint32_t) { return current->index / kSimdWidth; }

EXPORT uint64_t emu_buffer(uint32_t index, int64_t needed) {
  int64_t size = regions[index].high - regions[index].bound_at;
  if (needed && size < needed) fail("buffer %u has %ld bytes, but needs %ld", index, size, needed);
  return pointer_to(index, regions[index].bound_at);
}

EXPORT uint64_t emu_threadgroup(uint32_t variable, int64_t size) {
  return threadgroup_variable(variable, size);
}

EXPORT char* emu_load(uint64_t pointer, int64_t size, uint32_t alignment, uint32_t line) {
  current->line = line;
  return resolve(pointer, size, alignment, kRead, {.reads = true});
}

EXPORT char* emu_load_struct(uint64_t pointer, int64_t size, uint32_t alignment, uint32_t line) {
  current->line = line;
  return resolve(pointer, size, alignment, kRead, {.reads = true, .copies_struct = true});
}

EXPORT char* emu_store(uint64_t pointer, int64_t size, uint32_t alignment, uint32_t line) {
  current->line = line;
  return resolve(pointer, size, alignment, kWrite, {.writes = true});
}

// Lets other threads in first, and returns the word for the caller to update at once.
EXPORT char* emu_atomic(uint64_t pointer, uint32_t operation, bool reads, bool writes) {
  pause(State::kRunnable);
  current->atomic_loads = writes ? 0 : current->atomic_loads + 1;
  if (current->atomic_loads > kSpinLimit) fail("waits for another thread, which may never run");
  return resolve(pointer, 4, 4, Kind(kAtomic + operation), {reads, writes});
}

// A weak compare-and-exchange may fail although the word matches.
EXPORT bool emu_fails_spuriously() { return random_below(4) == 0; }

EXPORT void emu_enter(uint64_t key, uint32_t line) {
  current->path += key;
  if (line) current->line = line;
}

EXPORT void emu_leave(uint64_t key) { current->path -= key; }

EXPORT void emu_barrier(uint32_t flags) {
  current->uniform = flags | kExecution;
  current->atomic_loads = 0;
  pause(State::kAtBarrier);
}

EXPORT const uint32_t* emu_exchange(uint32_t value, uint32_t uniform) {
  Simdgroup& simdgroup = simdgroups[current->index / kSimdWidth];
  uint32_t* values = simdgroup.values[simdgroup.exchanges++ / kSimdWidth % 2];
  values[current->index % kSimdWidth] = value;
  current->uniform = uniform;
  pause(State::kAtSimdCall);
  return values;
}

EXPORT void emu_simdgroup_barrier(uint32_t flags) {
  Simdgroup& simdgroup = simdgroups[current->index / kSimdWidth];
  bool arrives_last = simdgroup.exchanges % kSimdWidth == kSimdWidth - 1;
  if (arrives_last) record_fence(simdgroup.fenced_at, flags | kExecution);
  emu_exchange(0, flags);
}

EXPORT void emu_count(uint32_t counter) { ++counters[counter]; }

EXPORT void emu_bad_lane(uint32_t lane) { fail("shuffle from lane %u", lane); }

// `check` is clang's number for the sanitizer check that failed.
EXPORT void emu_trap(uint32_t check, uint32_t line) {
  constexpr uint32_t kDivisionCheck = 3, kBoundsCheck = 18;
  current->line = line;
  if (check == kDivisionCheck) fail("integer division by zero, or one that overflows");
  fail(check == kBoundsCheck ? "out of bounds: an array index" : "signed integer overflow");
}

EXPORT void emu_remainder(uint32_t has_negative_operand, uint32_t line) {
  if (!has_negative_operand) return;
  current->line = line;
  fail("%% with a negative operand");
}

// Returns what went wrong, or null. Adds what the dispatch cost to `costs`, by Counter.
EXPORT const char* emu_dispatch(const Launch* request, const Binding* bindings, uint64_t* costs) {
  launch = *request;
  kernel_entry = [] {
    launch.entry();
    settle_contested_write();
  };
  thread_count = launch.threads;
  random_state = launch.seed;
  dispatch_started_at = ++now;
  *failure = 0;
  memset(counters, 0, sizeof counters);
  for (Simdgroup& simdgroup : simdgroups) simdgroup.exchanges = 0;
  bind(bindings, launch.bindings);

  uint32_t control = __builtin_ia32_stmxcsr();
  __builtin_ia32_ldmxcsr(control | kFlushSubnormals);
  uint64_t count = launch.groups[0] * launch.groups[1];
  uint64_t group = random_below(count), step = coprime_step(count);
  for (uint64_t i = 0; i < count && !*failure; ++i, group = (group + step) % count) {
    group_position[0] = group % launch.groups[0];
    group_position[1] = group / launch.groups[0];
    poison_threadgroup_memory(0);
    run_threadgroup();
  }
  __builtin_ia32_ldmxcsr(control);

  for (int i = 0; i < kCounters; ++i) costs[i] += counters[i];
  return *failure ? failure : nullptr;
}
