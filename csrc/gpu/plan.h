// Launch plans: which kernels a job runs, on what grids, with which bindings and scratch. They hold
// no MLX or Metal type, so the Metal adapter, the emulator and the CUDA runner all execute them.
#pragma once

#include <stdexcept>
#include <string>

#include "core/jobs.h"
#include "shared/arguments.h"

namespace mi::gpu {

// A kernel's argument: a buffer, or the constants in `bytes` if `slot` is negative.
struct Binding {
  int slot = -1;
  int64_t offset = 0;  // in bytes, from the array's first element
  bool write = false;
  std::string bytes;
};

struct Dispatch {
  std::string library, kernel;
  std::array<uint32_t, 2> groups;  // of kThreads threads each
  std::vector<Binding> bindings;   // by buffer index
};

// Slots number the job's arrays, then the fault flag, then the scratch buffers.
struct Plan {
  Dims scratch;  // sizes in bytes
  std::vector<Dispatch> dispatches;
};

// The GPU kernels cannot do a job. The message says why, and is the same for jobs of any size.
struct Unsupported : std::runtime_error {
  using std::runtime_error::runtime_error;
};

// `slots` counts the job's arrays and the fault flag. A job needs no data to be planned, and
// whether it is Unsupported depends on its shapes alone. A plan is used again for other arrays of
// the same layout, so it may depend on their addresses only modulo kVectorBytes.
Plan plan(const Job& job, int slots);

}  // namespace mi::gpu
