// The ops on tensors: each checks its operands, allocates dense results and calls a kernel of sinks.h.
#include <tuple>

#include "common/torch/glue.h"
#include "decode_ops.h"
#include "sinks.h"

namespace hk::attention::ops {
namespace {

Rows rows_of(const Call& call, const Tensor& out, const Tensor& lse) {
  const auto sizes = sizes_of(out, "out", 4);
  const Rows rows{dtype_of(out, "out"), sizes[0], sizes[1], sizes[2], sizes[3]};
  call.check_device(out, "out");
  call.check(lse, "lse", {rows.batch, rows.heads, rows.length}, ScalarType::Float);
  return rows;
}

Sinks sinks_of(Call& call, const Tensor& sinks, const Rows& rows) {
  call.check(sinks, "sinks", {rows.heads}, sinks.scalar_type());
  return {call.dense(sinks), dtype_of(sinks, "sinks")};
}

std::tuple<Tensor, Tensor> add_sinks(const Tensor& out, const Tensor& lse, const MaybeTensor& sinks) {
  Call call(out);
  const Rows rows = rows_of(call, out, lse);
  const Sinks given = sinks ? sinks_of(call, *sinks, rows) : Sinks{};
  const Tensor from = out.stride(3) == 1 ? out : call.dense_copy(out);
  Tensor new_out = call.empty_like(out), new_lse = call.empty_like(lse);
  attention::add_sinks(call, rows, {from.data_ptr(), from.stride(0), from.stride(1), from.stride(2)},
                       static_cast<const float*>(call.dense(lse)), given, new_out.data_ptr(), data_of<float>(new_lse));
  return {new_out, new_lse};
}

Tensor sinks_grad(const Tensor& grad_out, const Tensor& out, const Tensor& lse, const Tensor& sinks) {
  Call call(out);
  const Rows rows = rows_of(call, out, lse);
  call.check(grad_out, "grad_out", {rows.batch, rows.length, rows.heads, rows.width}, out.scalar_type());
  const Sinks given = sinks_of(call, sinks, rows);
  Tensor grad_sinks = call.empty_like(sinks);
  attention::sinks_grad(call, rows, call.aligned(grad_out), call.aligned(out),
                        static_cast<const float*>(call.dense(lse)), given, grad_sinks.data_ptr());
  return grad_sinks;
}

}  // namespace
}  // namespace hk::attention::ops

HK_LIBRARY(TORCH_EXTENSION_NAME, library) {
  library.def("add_sinks(Tensor out, Tensor lse, Tensor? sinks) -> (Tensor, Tensor)");
  library.def(
      "decode(Tensor q, Tensor? k, Tensor? v, Tensor(a!) keys, Tensor(b!) values, Tensor position, Tensor? sinks,"
      " Tensor? key_mask, float scale) -> Tensor");
  library.def("sinks_grad(Tensor grad_out, Tensor out, Tensor lse, Tensor sinks) -> Tensor");
}

HK_LIBRARY_IMPL(TORCH_EXTENSION_NAME, HK_DISPATCH_KEY, library) {
  library.impl("add_sinks", TORCH_BOX(&hk::attention::ops::add_sinks));
  library.impl("decode", TORCH_BOX(&hk::attention::ops::decode));
  library.impl("sinks_grad", TORCH_BOX(&hk::attention::ops::sinks_grad));
}
