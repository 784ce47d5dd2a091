// The ops on tensors: each checks its operands, allocates its results and calls the kernel.
#include <tuple>

#include "few_rows_ops.h"
#include "head_ops.h"
#include "operands.h"
#include "packed_ops.h"

namespace hk::gemm::ops {
namespace {

void product_into(const Tensor& a, const Tensor& b, const Tensor& out, double alpha, double beta, bool sigmoid) {
  Call call(a);
  const ScalarType dtype = factor_type(call, a, "a");
  check_matrix(call, b, "b", {a.size(1), kAny}, dtype);
  call.check(out, "out", {a.size(0), b.size(1)}, float_or(dtype, out));
  const bool direct = in_place(out).has_value();
  const Tensor target = direct ? out : call.dense_copy(out);
  const Matrix result = *in_place(target), left = factor_of(call, a, result), right = factor_of(call, b, result);
  const Epilogue epilogue{{float(alpha)}, {float(beta)}, sigmoid};
  if (result.row_major()) {
    gemm::product(call, left, right, result, epilogue);
  } else {
    gemm::product(call, right.transposed(), left.transposed(), result.transposed(), epilogue);
  }
  if (Tensor destination = out; !direct) torch::stable::copy_(destination, target);
}

Tensor product(const Tensor& a, const Tensor& b, double alpha, bool sigmoid, bool to_float) {
  const Call call(a);
  const ScalarType dtype = factor_type(call, a, "a");
  check_matrix(call, b, "b", {a.size(1), kAny}, dtype);
  const Tensor out = new_matrix(call, a.size(0), b.size(1), to_float ? ScalarType::Float : dtype);
  product_into(a, b, out, alpha, 0, sigmoid);
  return out;
}

Tensor zero_loss(const Call& call, const Tensor& x) {
  Tensor loss = call.empty({x.size(0)}, ScalarType::Float);
  torch::stable::zero_(loss);
  return loss;
}

Tensor bce_forward(const Tensor& x, const Tensor& weight, const Tensor& positives, const MaybeTensor& bias,
                   int64_t first_label, int64_t all_labels, int64_t chunk) {
  Call call(x);
  const Classifier classifier = classifier_of(call, x, weight, positives, bias, first_label, all_labels, chunk);
  const Tensor loss = zero_loss(call, x);
  gemm::bce_forward(call, classifier, data_of<float>(loss));
  return loss;
}

// A gradient that is not wanted has no rows.
std::tuple<Tensor, Tensor, Tensor> bce_backward(const Tensor& x, const Tensor& weight, const Tensor& positives,
                                                const MaybeTensor& bias, int64_t first_label, int64_t all_labels,
                                                int64_t chunk, const Tensor& factor, const MaybeTensor& row_scale,
                                                bool want_x, bool want_weight, bool want_bias) {
  Call call(x);
  const Classifier classifier = classifier_of(call, x, weight, positives, bias, first_label, all_labels, chunk);
  const int64_t rows = x.size(0), labels = weight.size(0), width = x.size(1);
  const Tensor grad_x = new_matrix(call, want_x ? rows : 0, width, ScalarType::Float);
  const Tensor grad_weight = new_matrix(call, want_weight ? labels : 0, width, x.scalar_type());
  const Tensor grad_bias = call.empty({want_bias ? labels : 0}, bias ? bias->scalar_type() : ScalarType::Float);
  const Vector biases{want_bias ? grad_bias.data_ptr() : nullptr, dtype_of(grad_bias, "bias")};
  gemm::bce_backward(call, classifier, floats_of(call, factor, "factor", {}),
                     row_scale ? floats_of(call, *row_scale, "row_scale", {rows}) : nullptr,
                     {result_of(grad_x), result_of(grad_weight), biases});
  return {grad_x, grad_weight, grad_bias};
}

std::tuple<Tensor, Tensor> bce_step(const Tensor& x, const Tensor& weight, const Tensor& positives,
                                    const MaybeTensor& bias, int64_t first_label, int64_t all_labels, int64_t chunk,
                                    const Tensor& factor, const Tensor& rate, const Tensor& keep,
                                    const MaybeTensor& seed, bool want_x) {
  Call call(x);
  Classifier classifier = classifier_of(call, x, weight, positives, bias, first_label, all_labels, chunk);
  Logits& logits = classifier.logits;
  HK_CHECK(logits.weight.data == weight.data_ptr() && (!bias || logits.bias.data == bias->data_ptr()),
           "expected a row-major weight and a contiguous bias, since they are updated in place");
  if (overlap(logits.x, logits.weight)) logits.x = copy_of(call, x);
  if (seed) call.check(*seed, "seed", {}, ScalarType::Long);
  const Update update{floats_of(call, rate, "rate", {}), floats_of(call, keep, "keep", {}),
                      seed ? static_cast<const int64_t*>(seed->data_ptr()) : nullptr};
  const Tensor loss = zero_loss(call, x);
  const Tensor grad_x = new_matrix(call, want_x ? x.size(0) : 0, x.size(1), ScalarType::Float);
  gemm::bce_step(call, classifier, floats_of(call, factor, "factor", {}), update, data_of<float>(loss),
                 result_of(grad_x));
  return {loss, grad_x};
}

}  // namespace
}  // namespace hk::gemm::ops

#define LABELS "int first_label, int all_labels, int chunk"

HK_LIBRARY(TORCH_EXTENSION_NAME, library) {
  hk::gemm::ops::define_head(library);
  library.def("product(Tensor a, Tensor b, float alpha, bool sigmoid, bool to_float) -> Tensor");
  library.def("product_into(Tensor a, Tensor b, Tensor(a!) out, float alpha, float beta, bool sigmoid) -> ()");
  library.def(
      "linears(Tensor x, Tensor weight0, Tensor? bias0, Tensor? weight1, Tensor? bias1, Tensor? weight2, Tensor? bias2)"
      " -> (Tensor, Tensor?, Tensor?)");
  library.def("packed_linear(Tensor x, Tensor codes, " HK_PACKING("") ", Tensor? bias) -> Tensor");
  library.def("unpack(Tensor codes, " HK_PACKING("") ", int dtype) -> Tensor");
  library.def("bce_forward(Tensor x, Tensor weight, Tensor positives, Tensor? bias, " LABELS ") -> Tensor");
  library.def("bce_backward(Tensor x, Tensor weight, Tensor positives, Tensor? bias, " LABELS
              ", Tensor factor, Tensor? row_scale, bool want_x, bool want_weight, bool want_bias)"
              " -> (Tensor, Tensor, Tensor)");
  library.def("bce_step(Tensor x, Tensor(a!) weight, Tensor positives, Tensor(b!)? bias, " LABELS
              ", Tensor factor, Tensor rate, Tensor keep, Tensor? seed, bool want_x) -> (Tensor, Tensor)");
}

HK_LIBRARY_IMPL(TORCH_EXTENSION_NAME, HK_DISPATCH_KEY, library) {
  namespace ops = hk::gemm::ops;
  ops::bind_head(library);
  library.impl("product", TORCH_BOX(&ops::product));
  library.impl("product_into", TORCH_BOX(&ops::product_into));
  library.impl("linears", TORCH_BOX(&ops::linears));
  library.impl("packed_linear", TORCH_BOX(&ops::packed_linear));
  library.impl("unpack", TORCH_BOX(&ops::unpack));
  library.impl("bce_forward", TORCH_BOX(&ops::bce_forward));
  library.impl("bce_backward", TORCH_BOX(&ops::bce_backward));
  library.impl("bce_step", TORCH_BOX(&ops::bce_step));
}
