// Cross-entropy on tensors.
#pragma once

#include <tuple>

#include "row_call.h"

namespace hk::rowwise::ops {

inline Logits logits_of(RowCall& call, const Tensor& logits, const Tensor& labels, const CrossEntropy& loss,
                        const Tensor& normalizers) {
  call.check_width();
  call.base.check(labels, "labels", {sizes_of(logits, "logits", 2)[0]}, ScalarType::Long);
  call.base.check(normalizers, "normalizers", {call.rows.count, 2}, ScalarType::Float);
  return {call.rows, call.base.aligned(logits), static_cast<const int64_t*>(call.base.dense(labels)), loss,
          static_cast<Normalizer*>(const_cast<void*>(call.base.aligned(normalizers)))};
}

// Each token's loss, and what the backward pass needs.
inline std::tuple<Tensor, Tensor> cross_entropy(const Tensor& logits, const Tensor& labels, int64_t ignore_index,
                                                double smoothing, double scale, double cap) {
  RowCall call(logits);
  const Tensor losses = call.base.empty({call.rows.count}, ScalarType::Float);
  const Tensor normalizers = call.base.empty({call.rows.count, 2}, ScalarType::Float);
  const CrossEntropy loss{ignore_index, float(smoothing), float(scale), float(cap)};
  rowwise::cross_entropy(call.base, logits_of(call, logits, labels, loss, normalizers), data_of<float>(losses));
  return {losses, normalizers};
}

inline Tensor cross_entropy_backward(const Tensor& grad_losses, const Tensor& normalizers, const Tensor& logits,
                                     const Tensor& labels, int64_t ignore_index, double smoothing, double scale,
                                     double cap) {
  RowCall call(logits);
  const CrossEntropy loss{ignore_index, float(smoothing), float(scale), float(cap)};
  const Logits operands = logits_of(call, logits, labels, loss, normalizers);
  call.base.check(grad_losses, "grad_losses", {call.rows.count}, ScalarType::Float);
  const Tensor grad_logits = call.empty_rows();
  rowwise::cross_entropy_backward(call.base, operands, static_cast<const float*>(call.base.dense(grad_losses)),
                                  grad_logits.data_ptr());
  return grad_logits;
}

#define LOSS "Tensor logits, Tensor labels, int ignore_index, float smoothing, float scale, float cap"

inline void define_loss(Library& library) {
  library.def("cross_entropy(" LOSS ") -> (Tensor, Tensor)");
  library.def("cross_entropy_backward(Tensor grad_losses, Tensor normalizers, " LOSS ") -> Tensor");
}

inline void bind_loss(Library& library) {
  library.impl("cross_entropy", TORCH_BOX(&ops::cross_entropy));
  library.impl("cross_entropy_backward", TORCH_BOX(&ops::cross_entropy_backward));
}

}  // namespace hk::rowwise::ops
