#pragma once

#include <sys/mman.h>

#include <cstdint>

namespace mi::cpu {

// Faulting in a large buffer 4 KB at a time costs several times more than filling it.
inline void prefer_huge_pages([[maybe_unused]] void* data, [[maybe_unused]] size_t bytes) {
#ifdef MADV_HUGEPAGE
  constexpr uintptr_t kHugePage = 2 << 20;
  // A smaller buffer may not hold one aligned page.
  if (bytes < 2 * kHugePage) return;
  uintptr_t first = (uintptr_t(data) + kHugePage - 1) & -kHugePage;
  uintptr_t last = (uintptr_t(data) + bytes) & -kHugePage;
  madvise(reinterpret_cast<void*>(first), last - first, MADV_HUGEPAGE);
#endif
}

}  // namespace mi::cpu
