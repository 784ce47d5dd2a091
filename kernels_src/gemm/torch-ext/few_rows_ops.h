// Linear layers on a few rows, on tensors.
#pragma once

#include <tuple>

#include "common/torch/glue.h"
#include "few_rows.h"

namespace hk::gemm::ops {

inline std::tuple<Tensor, MaybeTensor, MaybeTensor> linears(const Tensor& x, const Tensor& weight0,
                                                            const MaybeTensor& bias0, const MaybeTensor& weight1,
                                                            const MaybeTensor& bias1, const MaybeTensor& weight2,
                                                            const MaybeTensor& bias2) {
  constexpr int64_t kMostSize = int64_t(1) << 28;
  Call call(x);
  const auto sizes = sizes_of(x, "x", 2);
  const int64_t rows = sizes[0], depth = sizes[1];
  call.check_device(x, "x");
  HK_CHECK(rows <= kFewRows && depth % 8 == 0 && depth <= kMostSize, "expected x with at most ", kFewRows,
           " rows, and up to 2^28 columns that are a multiple of 8, got ", shape_text(sizes));
  Linears operands{dtype_of(x, "x"), call.aligned(x), int(rows), int(depth)};
  HK_CHECK(kOnCuda || operands.dtype != Dtype::kFloat16, "expected bfloat16 or float32 on the CPU, got float16");
  const auto add = [&](int index, const MaybeTensor& weight, const MaybeTensor& bias) -> MaybeTensor {
    if (!weight) return std::nullopt;
    call.check(*weight, "weight", {kAny, depth}, x.scalar_type());
    const int64_t outputs = weight->size(0);
    HK_CHECK(outputs > 0 && outputs <= kMostSize, "expected a weight with 1 to 2^28 rows, got ", outputs);
    if (bias) call.check(*bias, "bias", {outputs}, x.scalar_type());
    const Tensor out = call.empty({rows, outputs}, x.scalar_type());
    operands.layers[index] = {call.aligned(*weight), bias ? call.dense(*bias) : nullptr, out.data_ptr(), int(outputs)};
    return out;
  };
  const std::tuple results{*add(0, weight0, bias0), add(1, weight1, bias1), add(2, weight2, bias2)};
  gemm::linears(call, operands);
  return results;
}

}  // namespace hk::gemm::ops
