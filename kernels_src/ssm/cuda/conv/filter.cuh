// A thread's channels in registers: their values, and their filter.
#pragma once

#include "common/cuda/any_dtype.cuh"
#include "conv/conv.h"

namespace hk::ssm::conv {

__device__ __forceinline__ float sigmoid(float x) { return __fdividef(1, 1 + fast_exp2(-kLog2E * x)); }

// 8 bytes of adjacent channels if kWide, and one channel if not. 16 bytes would leave too few registers for loads.
template <class T, bool kWide>
struct Channels {
  static constexpr bool kFloat = std::is_same_v<T, float>;
  static constexpr int kCount = kWide ? sizeof(uint2) / sizeof(T) : 1;
  using Element = T;
  using Bits = std::conditional_t<kWide, uint2, std::conditional_t<kFloat, uint32_t, uint16_t>>;

  float values[kCount];

  __device__ __forceinline__ float& operator[](int i) { return values[i]; }
  __device__ __forceinline__ float operator[](int i) const { return values[i]; }

  static __device__ __forceinline__ Channels of(Bits bits) {
    if constexpr (kFloat && kWide) {
      return {{__uint_as_float(bits.x), __uint_as_float(bits.y)}};
    } else if constexpr (kFloat) {
      return {{__uint_as_float(bits)}};
    } else if constexpr (kWide) {
      const float2 low = unpack<T>(bits.x), high = unpack<T>(bits.y);
      return {{low.x, low.y, high.x, high.y}};
    } else {
      return {{unpack<T>(bits).x}};
    }
  }

  __device__ __forceinline__ Bits bits() const {
    if constexpr (kFloat && kWide) {
      return {__float_as_uint(values[0]), __float_as_uint(values[1])};
    } else if constexpr (kFloat) {
      return __float_as_uint(values[0]);
    } else if constexpr (kWide) {
      return {pack<T>(values[0], values[1]), pack<T>(values[2], values[3])};
    } else {
      return pack<T>(values[0], 0);
    }
  }
};

// The values of the latest tokens, the oldest first. In an unrolled loop, a push only renames registers.
template <class Values, int kTaps>
struct Window {
  static constexpr int kHistory = kTaps - 1;
  Values tokens[kTaps] = {};

  __device__ __forceinline__ void push(const Values& latest) {
#pragma unroll
    for (int k = 0; k < kHistory; ++k) tokens[k] = tokens[k + 1];
    tokens[kHistory] = latest;
  }
};

template <class Values, int kTaps>
struct Filter {
  static constexpr int kHistory = kTaps - 1;
  Values taps[kTaps], bias;
  int first_tap;

  __device__ __forceinline__ Filter(const Conv& conv, int channel) : first_tap(kTaps - conv.width) {
    const View& weight = conv.weight;
    const View offsets = conv.bias.data ? conv.bias : weight;  // a load that is ignored costs less than a branch
#pragma unroll
    for (int c = 0; c < Values::kCount; ++c) {
#pragma unroll
      for (int k = 0; k < kTaps; ++k) {
        const int64_t index = (channel + c) * weight.strides[0] + max(k - first_tap, 0) * weight.strides[1];
        taps[k][c] = load_value(weight.data, weight.dtype, index);
      }
      const float offset = load_value(offsets.data, offsets.dtype, (channel + c) * offsets.strides[0]);
      bias[c] = conv.bias.data ? offset : 0;
    }
  }

  // Before the activation. A missing tap is skipped, since a weight of zero would let a NaN through.
  __device__ __forceinline__ Values apply(const Window<Values, kTaps>& inputs) const {
    Values sum = bias;
#pragma unroll
    for (int k = 0; k < kTaps; ++k) add_tap(sum, k, inputs.tokens[k]);
    return sum;
  }

  // The gradient of the input at the window's oldest token.
  __device__ __forceinline__ Values apply_transposed(const Window<Values, kTaps>& grads) const {
    Values sum = {};
#pragma unroll
    for (int k = 0; k < kTaps; ++k) add_tap(sum, k, grads.tokens[kHistory - k]);
    return sum;
  }

 private:
  __device__ __forceinline__ void add_tap(Values& sum, int k, const Values& term) const {
#pragma unroll
    for (int c = 0; c < Values::kCount; ++c) {
      if (k == kHistory || k >= first_tap) sum[c] = fmaf(taps[k][c], term[c], sum[c]);
    }
  }
};

template <class Values>
__device__ __forceinline__ Values activate(Values sum, bool silu) {
#pragma unroll
  for (int c = 0; c < Values::kCount; ++c) {
    if (silu) sum[c] *= sigmoid(sum[c]);
  }
  return sum;
}

}  // namespace hk::ssm::conv
