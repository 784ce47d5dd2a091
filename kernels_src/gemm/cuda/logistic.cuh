// The sigmoid and softplus, with their relative precision kept far below zero.
#pragma once

#include "common/cuda/numeric.cuh"
#include "gemm.h"

namespace hk::gemm {

__device__ __forceinline__ float sigmoid(float x) { return fast_reciprocal(1 + fast_exp2(-kLog2E * x)); }

// exp(-|x|)
__device__ __forceinline__ float tail_of(float x) { return fast_exp2(-kLog2E * fabsf(x)); }

// Four sigmoids in five special-function instructions instead of eight. A NaN spoils only its own.
__device__ __forceinline__ void sigmoids(float& a, float& b, float& c, float& d) {
  const auto below = [](float x) { return 1 + fminf(tail_of(x), 1); };
  const auto above = [](float x, float inverse) { return x > 0 ? inverse : tail_of(x) * inverse; };
  const float left = below(a) * below(b), right = below(c) * below(d), inverse = fast_reciprocal(left * right);
  const float of_a = inverse * right * below(b), of_b = inverse * right * below(a);
  const float of_c = inverse * left * below(d), of_d = inverse * left * below(c);
  a = above(a, of_a), b = above(b, of_b), c = above(c, of_c), d = above(d, of_d);
}

// softplus(x) = max(x, 0) + log(1 + exp(-|x|)). Multiplying the logarithms' arguments leaves one logarithm for all.
class SoftplusSum {
 public:
  static constexpr int kMostTerms = 32;

  // Returns sigmoid(x), which costs nothing unless it is used.
  __device__ __forceinline__ float add(float x) {
    const float tail = tail_of(x);
    linear_ += fmaxf(x, 0);
    product_less_one_ = fmaf(product_less_one_, tail, product_less_one_ + tail);
    return (x > 0 ? 1 : tail) * fast_reciprocal(1 + tail);
  }

  __device__ __forceinline__ float total() const { return linear_ + log1pf(product_less_one_); }

 private:
  float linear_ = 0, product_less_one_ = 0;
};

// A label that doesn't exist gets a bias that leaves no loss.
template <class T>
__device__ __forceinline__ float bias_of(const Vector& bias, int label, int labels) {
  if (label >= labels) return -INFINITY;
  if (!bias.data) return 0;
  if (bias.dtype == Dtype::kFloat32) return static_cast<const float*>(bias.data)[label];
  return float(static_cast<const T*>(bias.data)[label]);
}

// What a row's entries of Terms::grads are multiplied by.
__device__ __forceinline__ float scale_of(const Terms& terms, int row) {
  return terms.row_scale && row < terms.grads.cols ? terms.scale * terms.row_scale[row] : terms.scale;
}

}  // namespace hk::gemm
