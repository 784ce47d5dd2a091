// A language model's head with its cross-entropy. cpu/ and cuda/ each implement this header.
//
// The tokens that are not ignored go through it a chunk at a time. A chunk's logits turn into their gradients G where
// they lie, and then grad_x = G @ weight and grad_weight += G^T @ x. So the loss and all gradients take three products.
#pragma once

#include "common/cross_entropy.h"
#include "gemm.h"

namespace hk::gemm {

struct Head {
  Matrix x;          // [tokens, width], row-major
  Matrix weight;     // [classes, width]
  const void* bias;  // dense [classes] in their dtype, or null
  const int64_t* labels;
  CrossEntropy loss;
  int64_t chunk;  // tokens at once

  // [tokens] of at most 1 in size, or null for ones. The gradients are those of the sum of token_scale * loss.
  const float* token_scale;
};

// All are dense, and one that isn't wanted has null data. An ignored token gets zeros.
struct HeadGrads {
  float* x;
  Matrix weight;  // in fp32 or the dtype of x, in which it is then rounded once for each chunk
  float* bias;

  bool any() const { return x || weight.data || bias; }
};

// A label outside the classes makes its loss and the gradients NaN. On the CPU it is refused.
void head_loss(Context& context, const Head& head, float* losses, const HeadGrads& grads);

// Multiplies dense 16-bit values in fp32, and does nothing for a factor of 1.
void rescale(Context& context, const Vector& values, int64_t count, const float* factor);

}  // namespace hk::gemm
