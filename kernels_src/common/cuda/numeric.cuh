// 16-bit floats in registers, 16 bytes at a time, and warp-wide sums.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <cstdint>
#include <type_traits>

#include "common/cuda/threads.cuh"

namespace hk {

constexpr int kVectorSize = 8;  // 16-bit values in a uint4
constexpr float kLog2E = 1.44269504f;

// Calls function(i) for each i below kCount, unrolled, so that i may index registers.
template <int kCount, class Function>
__device__ __forceinline__ void repeat(Function function) {
#pragma unroll
  for (int i = 0; i < kCount; ++i) function(i);
}

// Code that asks this takes the other answer for fp16, so no third type compiles.
template <class T>
  requires std::is_same_v<T, nv_bfloat16> || std::is_same_v<T, half>
constexpr bool kIsBFloat16 = std::is_same_v<T, nv_bfloat16>;

template <class T>
__device__ __forceinline__ uint32_t pack(float low, float high) {
  uint32_t pair;
  if constexpr (kIsBFloat16<T>) {
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  } else {
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  }
  return pair;
}

template <class T>
__device__ __forceinline__ float2 unpack(uint32_t pair) {
  if constexpr (kIsBFloat16<T>) {
    return {__uint_as_float(pair << 16), __uint_as_float(pair & 0xffff0000)};
  } else {
    return __half22float2(reinterpret_cast<const half2&>(pair));
  }
}

struct Floats {
  float values[kVectorSize];

  __device__ __forceinline__ float& operator[](int i) { return values[i]; }
  __device__ __forceinline__ float operator[](int i) const { return values[i]; }
};

template <class T>
__device__ __forceinline__ Floats widen(const uint4& vector) {
  const float2 a = unpack<T>(vector.x), b = unpack<T>(vector.y), c = unpack<T>(vector.z), d = unpack<T>(vector.w);
  return {{a.x, a.y, b.x, b.y, c.x, c.y, d.x, d.y}};
}

template <class T>
__device__ __forceinline__ uint4 narrow(const Floats& f) {
  return {pack<T>(f[0], f[1]), pack<T>(f[2], f[3]), pack<T>(f[4], f[5]), pack<T>(f[6], f[7])};
}

__device__ __forceinline__ float dot(const Floats& a, const Floats& b) {
  float sum = 0;
#pragma unroll
  for (int i = 0; i < kVectorSize; ++i) sum = fmaf(a[i], b[i], sum);
  return sum;
}

__device__ __forceinline__ void add_scaled(Floats& sum, float factor, const Floats& term) {
#pragma unroll
  for (int i = 0; i < kVectorSize; ++i) sum[i] = fmaf(factor, term[i], sum[i]);
}

// Every lane gets the sum over its run of kRun lanes, of those that are a multiple of kStep lanes from it.
template <int kRun = kWarpSize, int kStep = 1, class Number>
__device__ __forceinline__ Number warp_sum(Number value) {
#pragma unroll
  for (int distance = kRun / 2; distance >= kStep; distance /= 2) value += __shfl_xor_sync(kAllLanes, value, distance);
  return value;
}

// Sums each of kCount terms over kCount lanes that are kStep apart. The nth of those lanes gets the nth sum.
template <int kStep, int kCount>
__device__ __forceinline__ float scattered_sum(float (&terms)[kCount]) {
  // Each exchange halves the terms that a lane is left with.
#pragma unroll
  for (int count = kCount / 2; count > 0; count /= 2) {
    const bool upper = threadIdx.x & kStep * count;
#pragma unroll
    for (int i = 0; i < kCount / 2; ++i) {
      if (i >= count) break;
      const float kept = upper ? terms[i + count] : terms[i], given = upper ? terms[i] : terms[i + count];
      terms[i] = kept + __shfl_xor_sync(kAllLanes, given, kStep * count);
    }
  }
  return terms[0];
}

// The sum over this lane and the lower ones.
template <class Number>
__device__ __forceinline__ Number warp_prefix_sum(Number value) {
#pragma unroll
  for (int distance = 1; distance < kWarpSize; distance *= 2) {
    const Number lower = __shfl_up_sync(kAllLanes, value, distance);
    if (own_lane() >= distance) value += lower;
  }
  return value;
}

// Unlike fminf and fmaxf, and like torch.clamp, these keep a NaN.
__device__ __forceinline__ float at_most(float value, float limit) {
  asm("min.NaN.f32 %0, %0, %1;" : "+f"(value) : "f"(limit));
  return value;
}

__device__ __forceinline__ float at_least(float value, float limit) {
  asm("max.NaN.f32 %0, %0, %1;" : "+f"(value) : "f"(limit));
  return value;
}

template <int kRun = kWarpSize>
__device__ __forceinline__ float warp_max(float value) {
#pragma unroll
  for (int distance = kRun / 2; distance > 0; distance /= 2) {
    value = at_least(value, __shfl_xor_sync(kAllLanes, value, distance));
  }
  return value;
}

// One instruction. Results below the normal range become zero.
__device__ __forceinline__ float fast_exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

// Likewise.
__device__ __forceinline__ float fast_reciprocal(float x) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

// One special-function instruction, where exp and a division take two. Its error is below 16-bit rounding.
__device__ __forceinline__ float fast_tanh(float x) {
  asm("tanh.approx.f32 %0, %0;" : "+f"(x));
  return x;
}

__device__ __forceinline__ float fast_sigmoid(float x) { return fmaf(0.5f, fast_tanh(0.5f * x), 0.5f); }

// To about fp32's precision.
__device__ __forceinline__ float precise_sigmoid(float x) { return fast_reciprocal(1 + fast_exp2(-kLog2E * x)); }

}  // namespace hk
