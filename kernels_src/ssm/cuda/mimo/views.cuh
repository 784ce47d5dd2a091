// Single values of any dtype, and the rotation's rate.
#pragma once

#include "common/cuda/numeric.cuh"
#include "mimo.h"

namespace hk::ssm::mimo {

constexpr float kPi = 3.14159265f;

__device__ __forceinline__ float value_at(const View& view, int64_t a, int64_t b = 0, int64_t c = 0, int64_t d = 0) {
  const int64_t at = a * view.strides[0] + b * view.strides[1] + c * view.strides[2] + d * view.strides[3];
  if (view.dtype == Dtype::kFloat32) return static_cast<const float*>(view.data)[at];
  const uint16_t bits = static_cast<const uint16_t*>(view.data)[at];
  return view.dtype == Dtype::kBFloat16 ? unpack<nv_bfloat16>(bits).x : unpack<half>(bits).x;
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
