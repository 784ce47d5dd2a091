// Linear layers on a few rows, as in decoding, where reading the weights is all the work.
#pragma once

#include <cstdint>

#include "common/context.h"

namespace hk::gemm {

#ifdef CUDA_KERNEL
constexpr int kFewRows = 8;
#else
constexpr int kFewRows = 4;
#endif
constexpr int kMostLinears = 3;

// out = x @ weight.T + bias. All are dense. On CUDA the weight starts at a multiple of 16 bytes.
struct Linear {
  const void *weight, *bias;  // the second may be null
  void* out;
  int outputs;  // 0 if there is no such layer
};

// Layers that share their input, and so a launch.
struct Linears {
  Dtype dtype;      // bf16, or on CUDA fp16, or on the CPU fp32
  const void* x;    // dense [rows, depth], on CUDA at a multiple of 16 bytes
  int rows, depth;  // the second is a multiple of 8
  Linear layers[kMostLinears];
};

// Sums are taken in fp32, and rounded once.
void linears(Context& context, const Linears& linears);

}  // namespace hk::gemm
