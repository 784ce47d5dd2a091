// The causal convolution on tensors: each op checks its operands, allocates its results and calls conv.h.
// x, y and their gradients are [batch, length, channels].
#pragma once

#include <tuple>

#include "common/torch/glue.h"

#define HK_CONV_INPUTS \
  const Tensor &x, const Tensor &weight, const MaybeTensor &bias, const MaybeTensor &boundaries, bool silu

namespace hk::ssm::conv_ops {

Tensor forward(HK_CONV_INPUTS);

// Goes on from the state [batch, channels, slots], and updates it.
Tensor update(HK_CONV_INPUTS, const Tensor& state);

// The gradients of x, the weight and the bias. The last has no elements without a bias.
std::tuple<Tensor, Tensor, Tensor> backward(HK_CONV_INPUTS, const Tensor& grad_y);

}  // namespace hk::ssm::conv_ops
