// What the kernels of decoding share.
#pragma once

#include "common/cuda/any_dtype.cuh"
#include "common/cuda/memory.cuh"
#include "gate.cuh"
#include "kernels.cuh"

namespace hk::moe {

constexpr int kSpan = kWarpSize * kVectorSize;  // the values that a warp loads at once

template <class T>
__device__ __forceinline__ float bias_of(const Weights& weights, int expert, int row) {
  return weights.bias ? float(static_cast<const T*>(weights.bias)[expert * weights.out + row]) : 0;
}

// Low-rank factors are read where they lie.
__device__ __forceinline__ float factor_at(const Array& factor, int expert, int rank, int col) {
  const auto& strides = factor.strides;
  return load_value(factor.data, factor.dtype, expert * strides[0] + rank * strides[1] + col * strides[2]);
}

// The row of the up-projection that has a feature's gate (0) or its up value (1).
__device__ __forceinline__ int row_for(const Gate& gate, int width, int feature, int which) {
  return gate.gating == Gating::kInterleaved ? 2 * feature + which : feature + which * width;
}

__device__ __forceinline__ float gated(const Gate& gate, float pre, float up) {
  float result;
  with_gate_math(gate, [&](auto math) {
    result = math.activate(pre).value * (gate.gating == Gating::kNone ? 1 : math.factor(up).value);
  });
  return result;
}

// The two projections for transposed weights. `low` is [slots, rank], the first step of a low-rank term.
void decode_up_transposed(const Launcher& launch, const Matrix& hidden, const Weights& weights, const Choices& choices,
                          const Gate& gate, const float* low, const Matrix& act);
void decode_down_transposed(const Launcher& launch, const Matrix& act, const Weights& weights, const Choices& choices,
                            const Scores& scores, const float* low, const Matrix& out);

}  // namespace hk::moe
