// The CPU kernels, compiled once per vector level, and the choice among those levels.
#pragma once

#include <string>

#include "core/jobs.h"

namespace mi::cpu {

// The entry points of one level.
struct Kernels {
  // True if the job may have met a fault.
  bool (*run)(const Job&);
  // These three find a fault. Each gives a row-major position, or -1 if all is well.
  int64_t (*first_bad_index)(const Tensor& indices, int64_t size, Bounds bounds);
  int64_t (*first_bad_offset)(const Tensor& offsets, int64_t limit);
  BadRow (*first_bad_row)(const SampleJob& job);
  // The element at a row-major position of an integer tensor.
  int64_t (*integer_at)(const Tensor& tensor, int64_t position);
};

const Kernels& kernels();

// The levels that this CPU can run, slowest first.
std::vector<std::string> simd_levels();
std::string simd_level();
void set_simd_level(const std::string& name);

}  // namespace mi::cpu
