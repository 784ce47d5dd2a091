// The RMS norms on tensors.
#pragma once

#include <algorithm>
#include <tuple>

#include "row_call.h"

namespace hk::rowwise::ops {

inline RmsNorm rms_norm_of(RowCall& call, const Tensor& x, const MaybeTensor& weight, const MaybeTensor& gate,
                           double eps, double offset, int64_t groups, int64_t gating) {
  call.check_width();
  HK_CHECK(groups > 0 && call.rows.width % groups == 0, "expected equal groups in a width of ", call.rows.width,
           ", got ", groups);
  HK_CHECK(gating >= 0 && gating <= int(NormGate::kSigmoidAfter) && (gating > 0) == gate.has_value(),
           "expected a gate and one of the numbers in norms.py, or neither, got ", gating);
  const Gains gains = gains_of(call.base, weight, "weight", call.rows.width, x.scalar_type(), offset);
  return {call.rows, groups, call.where_rows_lie(x), gains, float(eps), NormGate(gating), call.strided(gate, "gate")};
}

inline Tensor rms_norm(const Tensor& x, const MaybeTensor& weight, const MaybeTensor& gate, double eps, double offset,
                       int64_t groups, int64_t gating) {
  RowCall call(x);
  const RmsNorm norm = rms_norm_of(call, x, weight, gate, eps, offset, groups, gating);
  Tensor out = call.empty_rows();
  rowwise::rms_norm(call.base, norm, {}, out.data_ptr());
  return out;
}

// The norm, and the sum that it was taken of.
inline std::tuple<Tensor, Tensor> add_rms_norm(const Tensor& x, const Tensor& residual, const MaybeTensor& weight,
                                               double eps, double offset, double scale) {
  RowCall call(x);
  const RmsNorm norm = rms_norm_of(call, x, weight, {}, eps, offset, 1, 0);
  const Strided rows = call.strided(residual, "residual");
  Tensor out = call.empty_rows(), sum = call.empty_rows();
  rowwise::rms_norm(call.base, norm, {rows, float(scale), sum.data_ptr()}, out.data_ptr());
  return {out, sum};
}

inline std::tuple<MaybeTensor, MaybeTensor> wide_residual(const Tensor& residual, const MaybeTensor& branch,
                                                          const MaybeTensor& weight, double eps) {
  RowCall call(residual);
  const int64_t width = call.rows.width;
  HK_CHECK(call.rows.dtype == Dtype::kFloat32 && width % 8 == 0 && width <= WideResidual::kMostWidth,
           "expected a residual in float32, whose width is a multiple of 8 up to 8192, got ",
           shape_text(residual.sizes()));
  HK_CHECK(branch || weight, "expected a branch or a weight, got neither");
  const Tensor& narrow = branch ? *branch : *weight;
  const Dtype dtype = dtype_of(narrow, "branch");
  HK_CHECK(dtype != Dtype::kFloat32, "expected a branch and a weight of 16 bits, got float32");
  const std::vector<int64_t> shape(residual.sizes().begin(), residual.sizes().end());
  if (weight) call.base.check(*weight, "weight", {width}, narrow.scalar_type());
  if (branch) {
    HK_CHECK(std::ranges::equal(branch->sizes(), shape), "expected a branch of shape ", shape_text(shape), ", got ",
             shape_text(branch->sizes()));
    call.base.check_device(*branch, "branch");
  }
  const MaybeTensor sum = branch ? call.base.empty_like(residual) : MaybeTensor{};
  const MaybeTensor normed = weight ? call.base.empty(shape, narrow.scalar_type()) : MaybeTensor{};
  rowwise::wide_residual(call.base, {{dtype, call.rows.count, width},
                                     static_cast<const float*>(call.base.aligned(residual)),
                                     branch ? call.base.aligned(*branch) : nullptr,
                                     weight ? call.base.aligned(*weight) : nullptr,
                                     float(eps),
                                     static_cast<float*>(data_of(sum)),
                                     data_of(normed)});
  return {sum, normed};
}

// The gradients of x, the weight and the gate.
inline std::tuple<Tensor, MaybeTensor, MaybeTensor> rms_norm_backward(
    const Tensor& grad_out, const MaybeTensor& grad_sum, const Tensor& x, const MaybeTensor& weight,
    const MaybeTensor& gate, double eps, double offset, int64_t groups, int64_t gating, bool want_weight) {
  RowCall call(x);
  const RmsNorm norm = rms_norm_of(call, x, weight, gate, eps, offset, groups, gating);
  HK_CHECK(!(grad_sum && gate), "expected a residual or a gate, got both");
  const Strided given = call.strided(grad_out, "grad_out"), added = call.strided(grad_sum, "grad_sum");
  const Tensor grad_x = call.empty_rows();
  const MaybeTensor grad_weight = weight && want_weight ? call.base.empty_like(*weight) : MaybeTensor{};
  const MaybeTensor grad_gate = gate ? call.empty_rows() : MaybeTensor{};
  rowwise::rms_norm_backward(call.base, norm, given, added,
                             {grad_x.data_ptr(), data_of(grad_gate), data_of(grad_weight)});
  return {grad_x, grad_weight, grad_gate};
}

#define RMS_NORM "Tensor x, Tensor? weight, Tensor? gate, float eps, float offset, int groups, int gating"

inline void define_norms(Library& library) {
  library.def("rms_norm(" RMS_NORM ") -> Tensor");
  library.def(
      "add_rms_norm(Tensor x, Tensor residual, Tensor? weight, float eps, float offset, float scale)"
      " -> (Tensor, Tensor)");
  library.def("wide_residual(Tensor residual, Tensor? branch, Tensor? weight, float eps) -> (Tensor?, Tensor?)");
  library.def("rms_norm_backward(Tensor grad_out, Tensor? grad_sum, " RMS_NORM
              ", bool want_weight) -> (Tensor, Tensor?, Tensor?)");
}

inline void bind_norms(Library& library) {
  library.impl("rms_norm", TORCH_BOX(&ops::rms_norm));
  library.impl("add_rms_norm", TORCH_BOX(&ops::add_rms_norm));
  library.impl("wide_residual", TORCH_BOX(&ops::wide_residual));
  library.impl("rms_norm_backward", TORCH_BOX(&ops::rms_norm_backward));
}

}  // namespace hk::rowwise::ops
