// The head with its cross-entropy, on tensors.
#pragma once

#include <tuple>

#include "head.h"
#include "operands.h"

namespace hk::gemm::ops {

// Each token's loss, and the gradients that are wanted. All are in fp32, but for the weight's with `narrow`.
inline std::tuple<Tensor, MaybeTensor, MaybeTensor, MaybeTensor> head_loss(
    const Tensor& x, const Tensor& weight, const MaybeTensor& bias, const Tensor& labels,
    const MaybeTensor& token_scale, int64_t ignore_index, double smoothing, double scale, double cap, int64_t chunk,
    bool narrow, bool want_x, bool want_weight, bool want_bias) {
  Call call(x);
  const ScalarType dtype = factor_type(call, x, "x");
  const int64_t tokens = x.size(0), width = x.size(1);
  check_matrix(call, weight, "weight", {kAny, width}, dtype);
  const int64_t classes = weight.size(0);
  if (bias) call.check(*bias, "bias", {classes}, dtype);
  call.check(labels, "labels", {tokens}, ScalarType::Long);
  HK_CHECK(chunk > 0, "expected a chunk of at least 1 token, got ", chunk);
  const Head head{row_major(call, x),
                  factor_of(call, weight),
                  bias ? call.dense(*bias) : nullptr,
                  static_cast<const int64_t*>(call.dense(labels)),
                  {ignore_index, float(smoothing), float(scale), float(cap)},
                  chunk,
                  token_scale ? floats_of(call, *token_scale, "token_scale", {tokens}) : nullptr};

  const Tensor losses = call.empty({tokens}, ScalarType::Float);
  MaybeTensor grad_x, grad_weight, grad_bias;
  if (want_x) grad_x = new_matrix(call, tokens, width, ScalarType::Float);
  if (want_weight) grad_weight = new_matrix(call, classes, width, narrow ? dtype : ScalarType::Float);
  if (want_bias) grad_bias = call.empty({classes}, ScalarType::Float);
  gemm::head_loss(call, head, data_of<float>(losses),
                  {static_cast<float*>(data_of(grad_x)), want_weight ? result_of(*grad_weight) : Matrix{},
                   static_cast<float*>(data_of(grad_bias))});
  return {losses, grad_x, grad_weight, grad_bias};
}

inline void rescale(const Tensor& values, const Tensor& factor) {
  Call call(values);
  call.check_device(values, "values");
  check_not_empty(values, "values");
  const Dtype dtype = dtype_of(values, "values");
  HK_CHECK(dtype != Dtype::kFloat32 && values.is_contiguous() && is_aligned(values.data_ptr()),
           "expected dense and aligned values of 16 bits");
  gemm::rescale(call, {values.data_ptr(), dtype}, values.numel(), floats_of(call, factor, "factor", {}));
}

inline void define_head(Library& library) {
  library.def(
      "head_loss(Tensor x, Tensor weight, Tensor? bias, Tensor labels, Tensor? token_scale, int ignore_index,"
      " float smoothing, float scale, float cap, int chunk, bool narrow, bool want_x, bool want_weight, bool want_bias)"
      " -> (Tensor, Tensor?, Tensor?, Tensor?)");
  library.def("rescale(Tensor(a!) values, Tensor factor) -> ()");
}

inline void bind_head(Library& library) {
  library.impl("head_loss", TORCH_BOX(&ops::head_loss));
  library.impl("rescale", TORCH_BOX(&ops::rescale));
}

}  // namespace hk::gemm::ops
