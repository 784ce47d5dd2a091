// Single values of any dtype, and the rotation's rate.
#pragma once

#include "common/cuda/numeric.cuh"
#include "mimo.h"

namespace hk::ssm::mimo {

constexpr float kPi = 3.14159265f;

// 0 if the view is absent. There is no branch, so that the loads of several calls are under way together.
__device__ __forceinline__ float value_at(const View& view, int a, int b = 0, int c = 0, int d = 0) {
  const int size = !view.data ? 0 : view.dtype == Dtype::kFloat32 ? 4 : 2;
  const int64_t at = a * view.strides[0] + b * view.strides[1] + c * view.strides[2] + d * view.strides[3];
  uint32_t wide = 0, narrow = 0;
  asm volatile(
      "{ .reg .pred four, two; setp.eq.b32 four, %3, 4; setp.eq.b32 two, %3, 2;\n"
      "@four ld.global.b32 %0, [%2]; @two ld.global.u16 %1, [%2]; }"
      : "+r"(wide), "+r"(narrow)
      : "l"(static_cast<const char*>(view.data) + at * size), "r"(size));
  return view.dtype == Dtype::kFloat16 ? unpack<half>(narrow).x : __uint_as_float(wide | narrow << 16);
}

__device__ __forceinline__ void store_value(void* data, Dtype dtype, int64_t at, float value) {
  if (dtype == Dtype::kFloat32) {
    static_cast<float*>(data)[at] = value;
  } else {
    static_cast<uint16_t*>(data)[at] = dtype == Dtype::kBFloat16 ? pack<nv_bfloat16>(value, 0) : pack<half>(value, 0);
  }
}

// An angle as a fraction of a turn in 32 bits, so that sums are exact and wrap by themselves.
__device__ __forceinline__ uint32_t to_fixed(float half_turns) { return __float2ll_rn(half_turns * 0x1p31f); }

// In [0, 2 pi).
__device__ __forceinline__ float to_radians(uint32_t fixed) {
  const float radians = fixed * (kPi * 0x1p-31f);
  return radians < 2 * kPi ? radians : 0;
}

}  // namespace hk::ssm::mimo
