// The ops on tensors: each checks its operands, allocates its results and calls the kernel of the same name.
// An optional result is the low rows of a weight that has low-rank factors.
#pragma once

#include <tuple>

#include "common/torch/formats.h"

namespace hk::moe::ops {

std::tuple<Tensor, Tensor, Tensor> route(const Tensor& top_k_index, int64_t experts);

// Without a gate.
std::tuple<Tensor, MaybeTensor> up(const Tensor& hidden, const Tensor& weight, const MaybeTensor& scales,
                                   const MaybeTensor& global_scale, const MaybeNumbers& packing,
                                   const MaybeTensor& bias, const MaybeTensor& a, const MaybeTensor& b, double scale,
                                   const Tensor& offsets, const Tensor& row_slot, const Tensor& slot_row);

std::tuple<Tensor, MaybeTensor> down(const Tensor& act, const Tensor& weight, const MaybeTensor& scales,
                                     const MaybeTensor& global_scale, const MaybeNumbers& packing,
                                     const MaybeTensor& bias, const MaybeTensor& a, const MaybeTensor& b, double scale,
                                     const MaybeTensor& scores, const Tensor& offsets, const Tensor& row_slot,
                                     const Tensor& slot_row);

Tensor experts(const Tensor& hidden, const Tensor& up_proj, const Tensor& down_proj, const Tensor& top_k_index,
               const Tensor& scores, const MaybeTensor& up_bias, const MaybeTensor& down_bias, const MaybeTensor& up_a,
               const MaybeTensor& up_b, const MaybeTensor& down_a, const MaybeTensor& down_b,
               const MaybeTensor& up_scales, const MaybeTensor& up_global_scale, const MaybeTensor& down_scales,
               const MaybeTensor& down_global_scale, const MaybeNumbers& up_packing, const MaybeNumbers& down_packing,
               double up_scale, double down_scale, int64_t activation, int64_t gating, double alpha, double limit,
               double up_offset);

// The same by way of route, up and down. Also returns what the backward pass needs: the pre-activation, the low rows
// and the routing.
std::tuple<Tensor, Tensor, MaybeTensor, MaybeTensor, Tensor, Tensor, Tensor> experts_with_pre(
    const Tensor& hidden, const Tensor& up_proj, const Tensor& down_proj, const Tensor& top_k_index,
    const Tensor& scores, const MaybeTensor& up_bias, const MaybeTensor& down_bias, const MaybeTensor& up_a,
    const MaybeTensor& up_b, const MaybeTensor& down_a, const MaybeTensor& down_b, const MaybeTensor& up_scales,
    const MaybeTensor& up_global_scale, const MaybeTensor& down_scales, const MaybeTensor& down_global_scale,
    const MaybeNumbers& up_packing, const MaybeNumbers& down_packing, double up_scale, double down_scale,
    int64_t activation, int64_t gating, double alpha, double limit, double up_offset);

std::tuple<Tensor, Tensor, Tensor, MaybeTensor> down_backward(
    const Tensor& grad_out, const Tensor& weight, const MaybeTensor& scales, const MaybeTensor& global_scale,
    const MaybeNumbers& packing, const MaybeTensor& a, const MaybeTensor& b, double scale, const Tensor& pre,
    const Tensor& scores, const Tensor& offsets, const Tensor& row_slot, const Tensor& slot_row, int64_t activation,
    int64_t gating, double alpha, double limit, double up_offset);

Tensor weight_grad(const Tensor& by_row, const Tensor& by_token, const Tensor& offsets, const Tensor& row_slot,
                   const Tensor& slot_row, bool token_side_first);

// Like `factor`, which is [experts, rank, width]. With experts_last, its axes lie in memory in the opposite order.
Tensor factor_grad(const Tensor& factor, const Tensor& low, const MaybeTensor& scores, const Tensor& wide,
                   const Tensor& offsets, const Tensor& row_slot, const Tensor& slot_row, bool gathers,
                   bool experts_last);

Tensor transpose(const Tensor& weight);

}  // namespace hk::moe::ops
