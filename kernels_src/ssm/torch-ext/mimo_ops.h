// The selective scan's ops on tensors: each checks its operands, allocates its results and calls a kernel of mimo.h.
// A result that is not asked for, or is the gradient of an absent input, has no elements.
#pragma once

#include <optional>
#include <tuple>

#include "common/torch/glue.h"

#define HK_MIMO_PER_HEAD                                                                                \
  const MaybeTensor &b_bias, const MaybeTensor &c_bias, const MaybeTensor &w_x, const MaybeTensor &w_z, \
      const MaybeTensor &w_o, const MaybeTensor &skip, const MaybeTensor &norm_w

#define HK_MIMO_SCAN                                                                                                   \
  const Tensor &x, const MaybeTensor &z, const Tensor &b, const Tensor &c, const Tensor &log_decay, const Tensor &now, \
      const Tensor &later, HK_MIMO_PER_HEAD, const MaybeTensor &phases, bool split_pairs, int64_t norm_width,          \
      bool allow_tf32

namespace hk::ssm::mimo_ops {

// now and later
std::tuple<Tensor, Tensor> trapezoid(const Tensor& dt, const Tensor& trap, const MaybeTensor& restarts);

// The gradients of dt and trap.
std::tuple<Tensor, Tensor> trapezoid_backward(const Tensor& dt, const Tensor& trap, const MaybeTensor& restarts,
                                              const Tensor& grad_now, const Tensor& grad_later);

Tensor phases(const Tensor& omega, const Tensor& dt, const MaybeTensor& start, const MaybeTensor& restarts);

// The gradients of omega and dt.
std::tuple<Tensor, Tensor> phases_backward(const Tensor& omega, const Tensor& dt, const Tensor& grad_turns);

// y, last, checkpoints
std::tuple<Tensor, Tensor, Tensor> scan(HK_MIMO_SCAN, const MaybeTensor& first, bool want_last, bool want_checkpoints);

// The gradient of each tensor in HK_MIMO_SCAN, with `turns` in place of that of the phases, and then that of `first`.
using Gradients = std::tuple<Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor,
                             Tensor, Tensor, Tensor, Tensor, Tensor>;
Gradients scan_backward(HK_MIMO_SCAN, const Tensor& checkpoints, const Tensor& grad_y, const MaybeTensor& grad_last,
                        bool want_first);

// The same two for packed sequences, with int64 boundaries [batch, count]. The forward pass also takes what the phases
// were made of, and returns the faults that it has found.
std::tuple<Tensor, Tensor, Tensor, Tensor> packed_scan(HK_MIMO_SCAN, const MaybeTensor& first, bool want_last,
                                                       bool want_checkpoints, const Tensor& boundaries,
                                                       const MaybeTensor& omega, const MaybeTensor& start);
Gradients packed_scan_backward(HK_MIMO_SCAN, const Tensor& checkpoints, const Tensor& grad_y,
                               const MaybeTensor& grad_last, bool want_first, const Tensor& boundaries,
                               const Tensor& faults);

Tensor step(const Tensor& x, const Tensor& b, const Tensor& c, const Tensor& dt, const Tensor& log_decay,
            const MaybeTensor& trap, const MaybeTensor& omega, const MaybeTensor& z, HK_MIMO_PER_HEAD,
            const MaybeTensor& phase, const Tensor& state, const MaybeTensor& k_prev, const MaybeTensor& x_prev,
            bool split_pairs);

std::tuple<Tensor, Tensor> step_sizes(const Tensor& delta, const Tensor& bias, const Tensor& a, int64_t rate,
                                      double least_rate);

}  // namespace hk::ssm::mimo_ops
