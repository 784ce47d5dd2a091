// Single values whose dtype is known only at run time.
#pragma once

#include "common/context.h"
#include "common/cuda/numeric.cuh"

namespace hk {

// It has no branch, so that the loads of several calls are under way together. Its two loads have opposite predicates:
// with any others, the second would wait for the first.
__device__ __forceinline__ uint32_t load_bits(const void* address, Dtype dtype) {
  uint32_t bits;
  asm volatile(
      "{ .reg .pred four; setp.ne.b32 four, %2, 0; @four ld.global.b32 %0, [%1]; @!four ld.global.u16 %0, [%1]; }"
      : "=r"(bits)
      : "l"(address), "r"(int(dtype == Dtype::kFloat32)));
  return bits;
}

__device__ __forceinline__ float value_of(uint32_t bits, Dtype dtype) {
  return dtype == Dtype::kFloat16 ? unpack<half>(bits).x
                                  : __uint_as_float(dtype == Dtype::kBFloat16 ? bits << 16 : bits);
}

__device__ __forceinline__ float load_value(const void* data, Dtype dtype, int64_t index) {
  return value_of(load_bits(static_cast<const char*>(data) + index * size_of(dtype), dtype), dtype);
}

__device__ __forceinline__ void store_value(void* data, Dtype dtype, int64_t index, float value) {
  if (dtype == Dtype::kFloat32) {
    static_cast<float*>(data)[index] = value;
  } else {
    static_cast<uint16_t*>(data)[index] =
        dtype == Dtype::kBFloat16 ? pack<nv_bfloat16>(value, 0) : pack<half>(value, 0);
  }
}

}  // namespace hk
