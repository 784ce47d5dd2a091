// The time-invariant scans on tensors: each checks its operands, allocates its results and calls lti.h or diagonal.h.
#pragma once

#include <tuple>

#include "common/torch/glue.h"

#define HK_LTI_INPUTS \
  const Tensor &u, const Tensor &a, const Tensor &b, const Tensor &c, const Tensor &d, const MaybeTensor &state

namespace hk::ssm::lti_ops {

// y, and the last state.
std::tuple<Tensor, Tensor> scan(HK_LTI_INPUTS);

// The gradient of each of HK_LTI_INPUTS. Those of a, b, c and d have no elements unless they are wanted.
std::tuple<Tensor, Tensor, Tensor, Tensor, Tensor, Tensor> scan_backward(HK_LTI_INPUTS, const Tensor& grad_y,
                                                                         const Tensor& grad_last, bool want_parameters);

// Every tensor ends in an axis of parts: one if real, two if complex. `a` is [1 or batch, width, parts].
Tensor diagonal(const Tensor& a, const Tensor& drive, const MaybeTensor& state, bool reverse);

// The gradients of a (for each sequence), the drive and the state.
std::tuple<Tensor, Tensor, Tensor> diagonal_backward(const Tensor& a, const Tensor& states, const MaybeTensor& state,
                                                     const Tensor& grad_states, bool reverse);

}  // namespace hk::ssm::lti_ops
