// The PTX that these kernels need beyond common/cuda.
#pragma once

#include "common/cuda/memory.cuh"

namespace hk::rowwise {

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
