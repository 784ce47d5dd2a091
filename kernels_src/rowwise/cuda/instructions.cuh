// The PTX that these kernels need beyond common/cuda.
#pragma once

#include "common/cuda/memory.cuh"

namespace hk::rowwise {

// For a row. It has no hint, since L1::no_allocate costs up to 3% of the bandwidth on an H100.
__device__ __forceinline__ uint4 load_streamed(const void* address) {
  uint4 v;
  asm volatile("ld.global.v4.b32 {%0, %1, %2, %3}, [%4];" : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w) : "l"(address));
  return v;
}

// For a weight or bias, which L1 should keep while rows stream past.
__device__ __forceinline__ uint4 load_reused(const void* address) {
  uint4 v;
  asm volatile("ld.global.L1::evict_last.v4.b32 {%0, %1, %2, %3}, [%4];"
               : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w)
               : "l"(address));
  return v;
}

__device__ __forceinline__ void store_once(void* address, const uint4& v) {
  asm volatile("st.global.L1::no_allocate.v4.b32 [%0], {%1, %2, %3, %4};" ::"l"(address), "r"(v.x), "r"(v.y), "r"(v.z),
               "r"(v.w));
}

// Unlike copy_async, it goes through L1, where the next block finds the 16 bytes.
__device__ __forceinline__ void copy_cached_async(uint32_t destination, const void* source) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], 16;" ::"r"(destination), "l"(source) : "memory");
}

__device__ __forceinline__ void copy_8_bytes_async(uint32_t destination, const void* source) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], 8;" ::"r"(destination), "l"(source) : "memory");
}

#if __CUDA_ARCH__ >= 900

// Writes to a block of the cluster, and counts the 8 bytes at that block's barrier.
__device__ __forceinline__ void send(uint32_t destination, float2 value, uint32_t barrier) {
  asm volatile(
      "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v2.f32 [%0], {%1, %2}, [%3];" ::"r"(destination),
      "f"(value.x), "f"(value.y), "r"(barrier)
      : "memory");
}

#endif

}  // namespace hk::rowwise
