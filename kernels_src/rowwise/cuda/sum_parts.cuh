// The second stage of a weight's gradient, which adds up the sums that thread blocks have taken over their own rows.
#pragma once

#include "common/cuda/launch.cuh"

namespace hk::rowwise {

struct Parts {
  float* data;  // [count, width], or [count, 2, width] if there is a bias
  int count;
};

void sum_parts(const Launcher& launch, const Parts& parts, int64_t width, Dtype dtype, void* grad_weight,
               void* grad_bias = nullptr);

}  // namespace hk::rowwise
