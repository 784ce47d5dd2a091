// Checked conversions from tensors to the operands of gemm.h and bce.h.
#pragma once

#include <optional>

#include "bce.h"
#include "common/torch/glue.h"

#ifndef CUDA_KERNEL
#include "common/cpu/memory.h"
#endif

namespace hk::gemm::ops {

inline void check_matrix(const Call& call, const Tensor& tensor, const char* name, Shape shape, ScalarType dtype) {
  call.check(tensor, name, shape, dtype);
  for (const int64_t size : tensor.sizes()) {
    HK_CHECK(size > 0 && size <= kMaxSize, "expected the sizes of ", name, " between 1 and 2^30, got ", size);
  }
}

// Checks the first factor, which fixes the dtype.
inline ScalarType factor_type(const Call& call, const Tensor& tensor, const char* name) {
  check_matrix(call, tensor, name, {kAny, kAny}, tensor.scalar_type());
#ifdef CUDA_KERNEL
  HK_CHECK(dtype_of(tensor, name) != Dtype::kFloat32, "expected ", name,
           " in bfloat16 or float16 on CUDA, got float32");
#endif
  return tensor.scalar_type();
}

// The matrix where it lies, if it is row-major or column-major. The stride of an axis of size 1 means nothing.
inline std::optional<Matrix> in_place(const Tensor& tensor) {
  const int64_t rows = tensor.size(0), cols = tensor.size(1), down = tensor.stride(0), across = tensor.stride(1);
  const Dtype dtype = dtype_of(tensor, "a matrix");
  if ((cols == 1 || across == 1) && (rows == 1 || down >= cols)) {
    return Matrix{tensor.data_ptr(), rows, cols, rows == 1 ? cols : down, 1, dtype};
  }
  if ((rows == 1 || down == 1) && across >= rows) return Matrix{tensor.data_ptr(), rows, cols, 1, across, dtype};
  return std::nullopt;
}

inline Matrix copy_of(Call& call, const Tensor& tensor) {
  const Tensor copy = call.dense_copy(tensor);
  call.keep(copy);
  return *in_place(copy);
}

inline bool overlap(const Matrix& a, const Matrix& b) {
  const auto address = [](const void* pointer) { return reinterpret_cast<uintptr_t>(pointer); };
  const auto end = [&](const Matrix& one) { return address(one.at(one.rows - 1, one.cols - 1)) + size_of(one.dtype); };
  return address(a.data) < end(b) && address(b.data) < end(a);
}

// A factor is copied only if it has another layout, or if the result would overwrite it.
inline Matrix factor_of(Call& call, const Tensor& tensor, const std::optional<Matrix>& out = {}) {
  const std::optional<Matrix> matrix = in_place(tensor);
  return matrix && !(out && overlap(*matrix, *out)) ? *matrix : copy_of(call, tensor);
}

inline Matrix row_major(Call& call, const Tensor& tensor) {
  const std::optional<Matrix> matrix = in_place(tensor);
  return matrix && matrix->row_major() ? *matrix : copy_of(call, tensor);
}

// A new result, which is about to be written in full.
inline Tensor new_matrix(const Call& call, int64_t rows, int64_t cols, ScalarType dtype) {
  Tensor tensor = call.empty({rows, cols}, dtype);
#ifndef CUDA_KERNEL
  if (rows > 0) cpu::prefer_huge_pages(tensor.data_ptr(), tensor.numel() * tensor.element_size());
#endif
  return tensor;
}

// Null data if the tensor is empty, which stands for a result that is not wanted.
inline Matrix result_of(const Tensor& tensor) { return tensor.numel() ? *in_place(tensor) : Matrix{}; }

inline const float* floats_of(Call& call, const Tensor& tensor, const char* name, Shape shape) {
  call.check(tensor, name, shape, ScalarType::Float);
  return static_cast<const float*>(call.dense(tensor));
}

inline Positives positives_of(Call& call, const Tensor& tensor, int64_t rows, int64_t first_label, int64_t all_labels) {
  call.check(tensor, "positives", {rows, kAny}, ScalarType::Long);
  HK_CHECK(tensor.size(1) <= kMaxSize, "expected at most 2^30 positives a row, got ", tensor.size(1));
  const Positives positives{static_cast<const int64_t*>(call.dense(tensor)), tensor.size(1), first_label, all_labels};
#ifndef CUDA_KERNEL
  for (int64_t i = 0; i < rows * positives.most; ++i) {
    HK_CHECK(positives.ids[i] >= -1 && positives.ids[i] < all_labels, "expected label ids from 0 to ", all_labels - 1,
             " in positives, got ", positives.ids[i], " in row ", i / positives.most, "; pad with -1");
  }
#endif
  return positives;
}

inline Classifier classifier_of(Call& call, const Tensor& x, const Tensor& weight, const Tensor& positives,
                                const MaybeTensor& bias, int64_t first_label, int64_t all_labels, int64_t chunk) {
  const ScalarType dtype = factor_type(call, x, "x");
  check_matrix(call, weight, "weight", {kAny, x.size(1)}, dtype);
  const int64_t labels = weight.size(0);
  HK_CHECK(all_labels <= kMaxSize && labels <= all_labels && first_label >= 0 && first_label <= all_labels - labels,
           "expected the weight's ", labels, " labels from ", first_label, " on among ", all_labels, ", at most 2^30");
  HK_CHECK(chunk >= 0, "expected a chunk size of at least 0, got ", chunk);
  Vector biases{nullptr, Dtype::kFloat32};
  if (bias) {
    call.check(*bias, "bias", {labels}, float_or(dtype, *bias));
    biases = {const_cast<void*>(call.dense(*bias)), dtype_of(*bias, "bias")};
  }
  return {{row_major(call, x), row_major(call, weight), biases},
          positives_of(call, positives, x.size(0), first_label, all_labels),
          chunk};
}

}  // namespace hk::gemm::ops
