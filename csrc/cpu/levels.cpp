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

std::vector<Level> supported_levels() {
#if defined(__x86_64__)
  std::vector<Level> levels = {{"baseline", &baseline::kKernels}};
#ifdef MI_X86_LEVELS
  // These match the flags in CMakeLists.txt. Every CPU with AVX2 and BMI2 has F16C and POPCNT.
#define HAS __builtin_cpu_supports
  __builtin_cpu_init();
  if (!(HAS("avx2") && HAS("fma") && HAS("bmi") && HAS("bmi2"))) return levels;
  levels.push_back({"avx2", &avx2::kKernels});
  if (!(HAS("avx512f") && HAS("avx512bw") && HAS("avx512dq") && HAS("avx512vl"))) return levels;
  levels.push_back({"avx512", &avx512::kKernels});
#endif
  return levels;
#else
  return {{"neon", &baseline::kKernels}};
#endif
}

// Never freed: a stream's thread may still run kernels while the process exits.
const std::vector<Level>& levels = *new std::vector<Level>(supported_levels());
std::atomic<const Level*> current = &levels.back();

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
