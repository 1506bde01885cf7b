// Launch plans: which kernels a job runs, on what grids, with which bindings and scratch. They hold
// no MLX or Metal type, so the Metal adapter, the emulator and the CUDA runner all execute them.
#pragma once

#include <string>

#include "core/jobs.h"
#include "shared/arguments.h"

namespace mi::gpu {

// A buffer, or constants if `slot` is negative.
struct Binding {
  int slot = -1;
  int64_t offset = 0;  // in bytes, from the array's first element
  bool write = false;
  std::string bytes;
};

struct Dispatch {
  std::string library, kernel;
  std::array<uint32_t, 2> groups;  // of kThreads threads each
  std::vector<Binding> bindings;
};

// Slots number the job's arrays, then the fault flag, then the scratch buffers.
struct Plan {
  Dims scratch;  // sizes in bytes
  std::vector<Dispatch> dispatches;
};

// Both depend on types and shapes alone, so they can be asked before any data exists.
bool supports(const Job& job);
std::vector<std::string> libraries(const Job& job);

// `slots` counts the job's arrays and the fault flag.
Plan plan(const Job& job, int slots);

std::string to_json(const Plan& plan);

}  // namespace mi::gpu
