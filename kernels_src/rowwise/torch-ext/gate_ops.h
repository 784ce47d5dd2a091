// Gated activations on tensors. Without `up`, the first tensor's rows hold the gate and then up.
#pragma once

#include <tuple>

#include "row_call.h"

namespace hk::rowwise::ops {

inline GatedActivation gated_activation_of(RowCall& call, const Tensor& gate, const MaybeTensor& up, int64_t activation,
                                           double alpha, double limit, double up_offset) {
  const int64_t width = up ? call.rows.width : call.rows.width / 2;
  const Gate formula = gate_of(activation, int(Gating::kHalves), alpha, limit, up_offset, up ? 0 : call.rows.width);
  const Strided first = call.where_rows_lie(gate);
  const Strided second{static_cast<const char*>(first.data) + width * size_of(call.rows.dtype), first.stride};
  return {{call.rows.dtype, call.rows.count, width}, formula, first, up ? call.strided(*up, "up") : second};
}

inline std::vector<int64_t> with_width(const Tensor& tensor, int64_t width) {
  std::vector<int64_t> shape(tensor.sizes().begin(), tensor.sizes().end());
  if (!shape.empty()) shape.back() = width;
  return shape;
}

inline Tensor gated_activation(const Tensor& gate, const MaybeTensor& up, int64_t activation, double alpha,
                               double limit, double up_offset) {
  RowCall call(gate);
  const GatedActivation gated = gated_activation_of(call, gate, up, activation, alpha, limit, up_offset);
  Tensor out = call.base.empty(with_width(gate, gated.rows.width), gate.scalar_type());
  rowwise::gated_activation(call.base, gated, out.data_ptr());
  return out;
}

inline std::tuple<Tensor, MaybeTensor> gated_activation_backward(const Tensor& grad_out, const Tensor& gate,
                                                                 const MaybeTensor& up, int64_t activation,
                                                                 double alpha, double limit, double up_offset) {
  RowCall call(gate);
  const GatedActivation gated = gated_activation_of(call, gate, up, activation, alpha, limit, up_offset);
  const std::vector<int64_t> shape = with_width(gate, gated.rows.width);
  HK_CHECK(grad_out.sizes().equals(shape) && grad_out.scalar_type() == gate.scalar_type(), "expected grad_out as ",
           shape_text(shape), " in ", toString(gate.scalar_type()), ", got ", shape_text(grad_out.sizes()), " in ",
           toString(grad_out.scalar_type()));
  call.base.check_device(grad_out, "grad_out");
  const Tensor grad_gate = call.empty_rows();
  const MaybeTensor grad_up = up ? call.empty_rows() : MaybeTensor{};
  void* second = up ? grad_up->data_ptr() : data_of<char>(grad_gate) + gated.rows.width * size_of(gated.rows.dtype);
  rowwise::gated_activation_backward(call.base, gated, call.where_rows_lie(grad_out), grad_gate.data_ptr(), second,
                                     call.rows.width);
  return {grad_gate, grad_up};
}

#define GATED "Tensor gate, Tensor? up, int activation, float alpha, float limit, float up_offset"

inline void define_gates(Library& library) {
  library.def("gated_activation(" GATED ") -> Tensor");
  library.def("gated_activation_backward(Tensor grad_out, " GATED ") -> (Tensor, Tensor?)");
}

inline void bind_gates(Library& library) {
  library.impl("gated_activation", TORCH_BOX(&ops::gated_activation));
  library.impl("gated_activation_backward", TORCH_BOX(&ops::gated_activation_backward));
}

}  // namespace hk::rowwise::ops
