// Routing on tensors.
#pragma once

#include <tuple>

#include "row_call.h"

namespace hk::rowwise::ops {

inline Router router_of(RowCall& call, const Tensor& logits, int64_t top_k, int64_t score, bool normalize,
                        double scale) {
  const int64_t experts = sizes_of(logits, "logits", 2)[1];
  HK_CHECK(experts <= kMostExperts && top_k > 0 && top_k <= std::min(experts, kMostChoices),
           "expected at most 32 choices among at most 2048 experts, got ", top_k, " among ", experts);
  HK_CHECK(score >= 0 && score < 3, "expected a score from 0 to 2, got ", score);
  return {call.rows, call.base.dense(logits), top_k, Score(score), normalize, float(scale)};
}

// The ids, and their weights in the type of `dtype`: 0 for fp32, 1 for bf16 and 2 for fp16.
inline std::tuple<Tensor, Tensor> route(const Tensor& logits, const MaybeTensor& bias, int64_t top_k, int64_t score,
                                        bool normalize, double scale, int64_t groups, int64_t top_groups,
                                        int64_t group_top, int64_t dtype) {
  constexpr ScalarType kTypes[] = {ScalarType::Float, ScalarType::BFloat16, ScalarType::Half};
  RowCall call(logits);
  const Router router = router_of(call, logits, top_k, score, normalize, scale);
  const int64_t experts = call.rows.width;
  HK_CHECK(top_groups > 0 && top_groups <= groups && groups <= kMostExpertGroups && experts % groups == 0 &&
               (group_top == 1 || (group_top == 2 && experts / groups > 1)),
           "expected some of at most 32 equal groups, each judged by 1 or 2 of its experts, got ", top_groups, " of ",
           groups, " by ", group_top);
  HK_CHECK(dtype >= 0 && dtype < 3, "expected a dtype from 0 to 2, got ", dtype);
  Choice choice{nullptr, Dtype::kFloat32, groups, top_groups, group_top};
  if (bias) {
    call.base.check(*bias, "bias", {experts}, bias->scalar_type());
    choice.bias_dtype = dtype_of(*bias, "bias"), choice.bias = call.base.dense(*bias);
  }
  const Tensor ids = call.base.empty({call.rows.count, top_k}, ScalarType::Long);
  const Tensor weights = call.base.empty({call.rows.count, top_k}, kTypes[dtype]);
  rowwise::route(call.base, router, choice, data_of<int64_t>(ids), weights.data_ptr(), dtype_of(weights, "weights"));
  return {ids, weights};
}

inline Tensor route_backward(const Tensor& grad_weights, const Tensor& logits, const Tensor& ids, int64_t score,
                             bool normalize, double scale) {
  RowCall call(logits);
  const Router router = router_of(call, logits, sizes_of(ids, "ids", 2)[1], score, normalize, scale);
  call.base.check(ids, "ids", {call.rows.count, router.top_k}, ScalarType::Long);
  call.base.check(grad_weights, "grad_weights", {call.rows.count, router.top_k}, grad_weights.scalar_type());
  const Dtype dtype = dtype_of(grad_weights, "grad_weights");
  const Tensor grad_logits = call.empty_rows();
  rowwise::route_backward(call.base, router, static_cast<const int64_t*>(call.base.dense(ids)),
                          call.base.dense(grad_weights), dtype, grad_logits.data_ptr());
  return grad_logits;
}

#define SCORES "int score, bool normalize, float scale"

inline void define_routing(Library& library) {
  library.def("route(Tensor logits, Tensor? bias, int top_k, " SCORES
              ", int groups, int top_groups, int group_top, int dtype) -> (Tensor, Tensor)");
  library.def("route_backward(Tensor grad_weights, Tensor logits, Tensor ids, " SCORES ") -> Tensor");
}

inline void bind_routing(Library& library) {
  library.impl("route", TORCH_BOX(&ops::route));
  library.impl("route_backward", TORCH_BOX(&ops::route_backward));
}

}  // namespace hk::rowwise::ops
