// The ops on tensors: each checks its operands, allocates its results and calls the kernel of the same name.
#pragma once

#include <tuple>

#include "common/torch/glue.h"

namespace hk::moe::ops {

std::tuple<Tensor, Tensor, Tensor> route(const Tensor& top_k_index, int64_t experts);

// Without a gate.
Tensor up(const Tensor& hidden, const Tensor& weight, const MaybeTensor& bias, const Tensor& offsets,
          const Tensor& row_slot, const Tensor& slot_row);

Tensor down(const Tensor& act, const Tensor& weight, const MaybeTensor& bias, const MaybeTensor& scores,
            const Tensor& offsets, const Tensor& row_slot, const Tensor& slot_row);

Tensor experts(const Tensor& hidden, const Tensor& up_proj, const Tensor& down_proj, const Tensor& top_k_index,
               const Tensor& scores, const MaybeTensor& up_bias, const MaybeTensor& down_bias, int64_t activation,
               int64_t gating, double alpha, double limit, double up_offset);

// The same by way of route, up and down. Also returns what the backward pass needs: the pre-activation and the routing.
std::tuple<Tensor, Tensor, Tensor, Tensor, Tensor> experts_with_pre(
    const Tensor& hidden, const Tensor& up_proj, const Tensor& down_proj, const Tensor& top_k_index,
    const Tensor& scores, const MaybeTensor& up_bias, const MaybeTensor& down_bias, int64_t activation, int64_t gating,
    double alpha, double limit, double up_offset);

std::tuple<Tensor, Tensor, Tensor> down_backward(const Tensor& grad_out, const Tensor& weight, const Tensor& pre,
                                                 const Tensor& scores, const Tensor& offsets, const Tensor& row_slot,
                                                 const Tensor& slot_row, int64_t activation, int64_t gating,
                                                 double alpha, double limit, double up_offset);

Tensor weight_grad(const Tensor& by_row, const Tensor& by_token, const Tensor& offsets, const Tensor& row_slot,
                   const Tensor& slot_row, bool token_side_first);

Tensor transpose(const Tensor& weight);

}  // namespace hk::moe::ops
