// Addresses of elements, and advice to the operating system.
#pragma once

#include <cstdint>

#ifdef __linux__
#include <sys/mman.h>
#endif

#include "common/arithmetic.h"
#include "common/context.h"

namespace hk::cpu {

constexpr int64_t kCacheLineFloats = 16;

inline void* element(void* data, Dtype dtype, int64_t index) {
  return static_cast<char*>(data) + index * size_of(dtype);
}

inline const void* element(const void* data, Dtype dtype, int64_t index) {
  return static_cast<const char*>(data) + index * size_of(dtype);
}

// For a new buffer that is about to be written in full. Faulting it in by 4 KiB pages can take longer than computing
// its contents. Smaller buffers are mostly recycled by malloc, and have their pages already.
inline void prefer_huge_pages([[maybe_unused]] void* data, [[maybe_unused]] int64_t bytes) {
#ifdef MADV_HUGEPAGE
  constexpr uintptr_t kHugePage = 2 << 20;
  if (bytes < int64_t{2 * kHugePage}) return;
  const uintptr_t start = reinterpret_cast<uintptr_t>(data);
  const uintptr_t first = round_up(start, kHugePage), last = (start + bytes) / kHugePage * kHugePage;
  madvise(reinterpret_cast<void*>(first), last - first, MADV_HUGEPAGE);  // a refusal only costs speed
#endif
}

}  // namespace hk::cpu
