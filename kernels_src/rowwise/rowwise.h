// The kernels, over pointers and sizes. Each backend defines all of them.
//
// Operands are dense and not empty, and on CUDA they start at multiples of 16 bytes. All arithmetic is in fp32.
#pragma once

#include <cstdint>

#include "common/context.h"

namespace hk::rowwise {

// Of a layer norm or a softmax. Columns are counted in 32 bits, with room to spare.
constexpr int64_t kMaxWidth = 1 << 30;

// The shape and dtype of the input, the result and their gradients.
struct Rows {
  Dtype dtype;
  int64_t count, width;
};

// A row's normal form is (x - mean) * scale.
struct alignas(8) Moments {
  float mean, scale;
};

struct LayerNorm {
  Rows rows;
  const void* x;
  const void* weight;     // [width], or null for ones
  Dtype parameter_dtype;  // of the weight, the bias and their gradients: that of the rows, or on the CPU also fp32
  Moments* moments;       // [count]. The forward pass writes them unless this is null, and the backward pass reads them
};

struct LayerNormGrads {
  void* x;
  void *weight, *bias;  // both null if they aren't wanted, as they must be without a weight
};

// The bias may be null.
void layer_norm(Context& context, const LayerNorm& norm, const void* bias, float eps, void* out);
void layer_norm_backward(Context& context, const LayerNorm& norm, const void* grad_out, const LayerNormGrads& grads);

void softmax(Context& context, const Rows& rows, const void* x, void* out);
void softmax_backward(Context& context, const Rows& rows, const void* grad_out, const void* out, void* grad_x);

// result = gate <= 0 ? 0 : values. This is ReLU if both are x, and its gradient if they are `out` and `grad_out`.
void keep_positive(Context& context, const Rows& rows, const void* gate, const void* values, void* result);

}  // namespace hk::rowwise
