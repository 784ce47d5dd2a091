// The ops on tensors: each checks its operands, allocates dense results and calls a kernel. Rows are the last axis.
#include <tuple>

#include "gate_ops.h"
#include "loss_ops.h"
#include "norm_ops.h"
#include "rope_ops.h"
#include "routing_ops.h"

#ifndef CUDA_KERNEL
#include "cpu/relu.h"
#endif

namespace hk::rowwise::ops {
namespace {

ScalarType parameter_type(const Tensor& x, const MaybeTensor& weight) {
  const bool mixed = !kOnCuda && weight && weight->scalar_type() == ScalarType::Float;
  return mixed ? ScalarType::Float : x.scalar_type();
}

const void* parameter(RowCall& call, const MaybeTensor& tensor, const char* name, ScalarType dtype) {
  if (!tensor) return nullptr;
  call.base.check(*tensor, name, {call.rows.width}, dtype);
  return call.base.aligned(*tensor);
}

LayerNorm norm_of(RowCall& call, const Tensor& x, const MaybeTensor& weight, const void* moments) {
  call.check_width();
  return {call.rows, call.base.aligned(x), parameter(call, weight, "weight", parameter_type(x, weight)),
          weight ? dtype_of(*weight, "weight") : call.rows.dtype, static_cast<Moments*>(const_cast<void*>(moments))};
}

Tensor normalize(RowCall& call, const Tensor& x, const MaybeTensor& weight, const MaybeTensor& bias, double eps,
                 void* moments) {
  const LayerNorm norm = norm_of(call, x, weight, moments);
  const void* bias_data = parameter(call, bias, "bias", parameter_type(x, weight));
  Tensor out = call.empty_rows();
  rowwise::layer_norm(call.base, norm, bias_data, eps, out.data_ptr());
  return out;
}

Tensor differentiate(RowCall& call, const Tensor& grad_out, const Tensor& x, const Tensor& moments,
                     const MaybeTensor& weight, void* grad_weight, void* grad_bias) {
  call.base.check(moments, "moments", {call.rows.count, 2}, ScalarType::Float);
  const LayerNorm norm = norm_of(call, x, weight, call.base.aligned(moments));
  const void* grad_data = call.rows_of(grad_out, "grad_out");
  Tensor grad_x = call.empty_rows();
  rowwise::layer_norm_backward(call.base, norm, grad_data, {grad_x.data_ptr(), grad_weight, grad_bias});
  return grad_x;
}

Tensor layer_norm(const Tensor& x, const MaybeTensor& weight, const MaybeTensor& bias, double eps) {
  RowCall call(x);
  return normalize(call, x, weight, bias, eps, nullptr);
}

std::tuple<Tensor, Tensor> layer_norm_with_moments(const Tensor& x, const MaybeTensor& weight, const MaybeTensor& bias,
                                                   double eps) {
  RowCall call(x);
  Tensor moments = call.base.empty({call.rows.count, 2}, ScalarType::Float);
  return {normalize(call, x, weight, bias, eps, moments.data_ptr()), moments};
}

Tensor layer_norm_input_grad(const Tensor& grad_out, const Tensor& x, const Tensor& moments,
                             const MaybeTensor& weight) {
  RowCall call(x);
  return differentiate(call, grad_out, x, moments, weight, nullptr, nullptr);
}

// The gradients of x, the weight and the bias.
std::tuple<Tensor, Tensor, Tensor> layer_norm_backward(const Tensor& grad_out, const Tensor& x, const Tensor& moments,
                                                       const Tensor& weight) {
  RowCall call(x);
  Tensor grad_weight = call.base.empty({call.rows.width}, weight.scalar_type());
  Tensor grad_bias = call.base.empty({call.rows.width}, weight.scalar_type());
  return {differentiate(call, grad_out, x, moments, weight, grad_weight.data_ptr(), grad_bias.data_ptr()), grad_weight,
          grad_bias};
}

Tensor softmax(const Tensor& x) {
  RowCall call(x);
  call.check_width();
  Tensor out = call.empty_rows();
  rowwise::softmax(call.base, call.rows, call.base.aligned(x), out.data_ptr());
  return out;
}

Tensor softmax_backward(const Tensor& grad_out, const Tensor& out) {
  RowCall call(out);
  call.check_width();
  Tensor grad_x = call.empty_rows();
  rowwise::softmax_backward(call.base, call.rows, call.rows_of(grad_out, "grad_out"), call.base.aligned(out),
                            grad_x.data_ptr());
  return grad_x;
}

Tensor relu(const Tensor& x) {
  RowCall call(x);
  const void* data = call.base.aligned(x);
  Tensor out = call.empty_rows();
  keep_positive(call.base, call.rows, data, data, out.data_ptr());
  return out;
}

Tensor relu_backward(const Tensor& grad_out, const Tensor& out) {
  RowCall call(out);
  Tensor grad_x = call.empty_rows();
  keep_positive(call.base, call.rows, call.base.aligned(out), call.rows_of(grad_out, "grad_out"), grad_x.data_ptr());
  return grad_x;
}

#ifndef CUDA_KERNEL
std::tuple<Tensor, Tensor> relu_with_mask(const Tensor& x) {
  RowCall call(x);
  Tensor out = call.empty_rows(), mask = call.base.empty({mask_blocks(call.rows), kMaskBlockBytes}, ScalarType::Byte);
  rowwise::relu_with_mask(call.rows, call.base.dense(x), out.data_ptr(), mask.data_ptr());
  return {out, mask};
}

Tensor relu_backward_by_mask(const Tensor& grad_out, const Tensor& mask) {
  RowCall call(grad_out);
  call.base.check(mask, "mask", {mask_blocks(call.rows), kMaskBlockBytes}, ScalarType::Byte);
  Tensor grad_x = call.empty_rows();
  rowwise::relu_backward_by_mask(call.rows, call.base.dense(grad_out), call.base.dense(mask), grad_x.data_ptr());
  return grad_x;
}
#endif

}  // namespace
}  // namespace hk::rowwise::ops

#define FORWARD "Tensor x, Tensor? weight, Tensor? bias, float eps"
#define BACKWARD "Tensor grad_out, Tensor x, Tensor moments"

HK_LIBRARY(TORCH_EXTENSION_NAME, library) {
  namespace ops = hk::rowwise::ops;
  for (auto define : {ops::define_gates, ops::define_loss, ops::define_norms, ops::define_rope, ops::define_routing}) {
    define(library);
  }
  library.def("layer_norm(" FORWARD ") -> Tensor");
  library.def("layer_norm_with_moments(" FORWARD ") -> (Tensor, Tensor)");
  library.def("layer_norm_input_grad(" BACKWARD ", Tensor? weight) -> Tensor");
  library.def("layer_norm_backward(" BACKWARD ", Tensor weight) -> (Tensor, Tensor, Tensor)");
  library.def("softmax(Tensor x) -> Tensor");
  library.def("softmax_backward(Tensor grad_out, Tensor out) -> Tensor");
  library.def("relu(Tensor x) -> Tensor");
  library.def("relu_backward(Tensor grad_out, Tensor out) -> Tensor");
#ifndef CUDA_KERNEL
  library.def("relu_with_mask(Tensor x) -> (Tensor, Tensor)");
  library.def("relu_backward_by_mask(Tensor grad_out, Tensor mask) -> Tensor");
#endif
}

HK_LIBRARY_IMPL(TORCH_EXTENSION_NAME, HK_DISPATCH_KEY, library) {
  namespace ops = hk::rowwise::ops;
  for (auto bind : {ops::bind_gates, ops::bind_loss, ops::bind_norms, ops::bind_rope, ops::bind_routing}) bind(library);
  library.impl("layer_norm", TORCH_BOX(&ops::layer_norm));
  library.impl("layer_norm_with_moments", TORCH_BOX(&ops::layer_norm_with_moments));
  library.impl("layer_norm_input_grad", TORCH_BOX(&ops::layer_norm_input_grad));
  library.impl("layer_norm_backward", TORCH_BOX(&ops::layer_norm_backward));
  library.impl("softmax", TORCH_BOX(&ops::softmax));
  library.impl("softmax_backward", TORCH_BOX(&ops::softmax_backward));
  library.impl("relu", TORCH_BOX(&ops::relu));
  library.impl("relu_backward", TORCH_BOX(&ops::relu_backward));
#ifndef CUDA_KERNEL
  library.impl("relu_with_mask", TORCH_BOX(&ops::relu_with_mask));
  library.impl("relu_backward_by_mask", TORCH_BOX(&ops::relu_backward_by_mask));
#endif
}
