#include "cpu/levels.h"

#include <atomic>
#include <stdexcept>

namespace mi::cpu {

namespace baseline {
extern const Kernels kKernels;
}
namespace avx2 {
extern const Kernels kKernels;
}
namespace avx512 {
extern const Kernels kKernels;
}

namespace {

struct Level {
  std::string name;
  const Kernels* kernels;
};

// Those that were built, and that this CPU can run.
std::vector<Level> supported_levels() {
#if defined(__x86_64__)
  // These match the flags in CMakeLists.txt. Every CPU with AVX2 and BMI2 has F16C and POPCNT.
#define HAS __builtin_cpu_supports
  __builtin_cpu_init();
  [[maybe_unused]] bool has_avx2 = HAS("avx2") && HAS("fma") && HAS("bmi") && HAS("bmi2");
  std::vector<Level> levels;
#if defined(MI_HAS_BASELINE) || !defined(MI_HAS_AVX2)
  levels.push_back({"baseline", &baseline::kKernels});
#endif
#ifdef MI_HAS_AVX2
  if (has_avx2) levels.push_back({"avx2", &avx2::kKernels});
#endif
#ifdef MI_HAS_AVX512
  if (has_avx2 && HAS("avx512f") && HAS("avx512bw") && HAS("avx512dq") && HAS("avx512vl"))
    levels.push_back({"avx512", &avx512::kKernels});
#endif
  return levels;
#else
  return {{"neon", &baseline::kKernels}};
#endif
}

// The import fails if there is none. Never freed: a stream's thread may still run kernels while the
// process exits.
const std::vector<Level>& levels = *new std::vector<Level>(supported_levels());
std::atomic<const Level*> current = levels.empty() ? nullptr : &levels.back();

}  // namespace

const Kernels& kernels() { return *current.load()->kernels; }

std::vector<std::string> simd_levels() {
  std::vector<std::string> names;
  for (const Level& level : levels) names.push_back(level.name);
  return names;
}

std::string simd_level() { return current.load()->name; }

void set_simd_level(const std::string& name) {
  for (const Level& level : levels) {
    if (level.name == name) return current.store(&level);
  }
  throw std::invalid_argument("[set_simd_level] This CPU has no vector level '" + name + "'.");
}

}  // namespace mi::cpu
