// Linear layers on a few rows, as in decoding, where reading the weights is all the work. Only CUDA has them: the CPU's
// product streams its weights as it is.
#pragma once

#include <cstdint>

#include "common/context.h"

namespace hk::gemm {

constexpr int kFewRows = 8, kMostLinears = 3;

// out = x @ weight.T + bias. All are dense and have 16 bits. The weight starts at a multiple of 16 bytes.
struct Linear {
  const void *weight, *bias;  // the second may be null
  void* out;
  int outputs;  // 0 if there is no such layer
};

// Layers that share their input, and so a launch.
struct Linears {
  Dtype dtype;
  const void* x;    // dense [rows, depth], at a multiple of 16 bytes
  int rows, depth;  // the second is a multiple of 8
  Linear layers[kMostLinears];
};

// Sums are taken in fp32, and rounded once.
void linears(Context& context, const Linears& linears);

}  // namespace hk::gemm
