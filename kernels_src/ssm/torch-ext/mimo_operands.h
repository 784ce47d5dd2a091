// Checked tensors as the operands of mimo.h.
#pragma once

#include "mimo/mimo.h"
#include "mimo_ops.h"

namespace hk::ssm::mimo_ops {

constexpr ScalarType kFloat = ScalarType::Float;

inline void check_sizes(const Sizes& sizes, Pairing pairing) {
  HK_CHECK(sizes.rank <= kMaxRank, "expected a rank of at most ", kMaxRank, ", got ", sizes.rank);
  HK_CHECK(sizes.heads % sizes.groups == 0, "expected groups that divide ", sizes.heads, " heads, got ", sizes.groups);
  HK_CHECK(2 * sizes.angles <= sizes.states, "expected at most ", sizes.states / 2, " angles, got ", sizes.angles);
  HK_CHECK(sizes.angles == 0 || pairing == Pairing::kAdjacent || sizes.states % 2 == 0,
           "expected an even state size with split pairing, got ", sizes.states);
}

inline const float* floats(Call& call, const Tensor& tensor, const char* name, Shape shape) {
  call.check(tensor, name, shape, kFloat);
  return static_cast<const float*>(call.aligned(tensor));
}

inline const float* floats(Call& call, const MaybeTensor& tensor, const char* name, Shape shape) {
  return tensor ? floats(call, *tensor, name, shape) : nullptr;
}

// Copies the tensor only if a stride is too long.
inline View view(Call& call, const Tensor& tensor, const char* name, Shape shape) {
  call.check(tensor, name, shape, tensor.scalar_type());
  View result{tensor.data_ptr(), dtype_of(tensor, name), {}};
  const auto strides = tensor.strides();
  bool fits = true;
  for (size_t axis = 0; axis < shape.size(); ++axis) {
    result.strides[axis] = shape.begin()[axis] > 1 ? strides[axis] : 0;
    fits &= result.strides[axis] * size_of(result.dtype) <= kMaxStrideBytes;
  }
  if (fits) return result;
  result.data = call.dense(tensor);
  for (int64_t axis = shape.size() - 1, dense = 1; axis >= 0; dense *= shape.begin()[axis--])
    result.strides[axis] = dense;
  return result;
}

inline View view(Call& call, const MaybeTensor& tensor, const char* name, Shape shape) {
  return tensor ? view(call, *tensor, name, shape) : View{};
}

// Copies the tensor only if its rows are not adjacent values at aligned addresses.
inline Rows rows(Call& call, const Tensor& tensor, const char* name, Shape shape, ScalarType dtype) {
  call.check(tensor, name, shape, dtype);
  const int64_t axes = shape.size(), bytes = size_of(dtype_of(tensor, name));
  const int64_t* sizes = shape.begin();
  const auto given = tensor.strides();
  const void* data = tensor.data_ptr();
  bool fits = is_aligned(data) && (given[axes - 1] == 1 || sizes[axes - 1] == 1);
  for (int64_t axis = 0; axis < axes - 1; ++axis) fits &= sizes[axis] == 1 || given[axis] * bytes % kByteAlign == 0;
  fits &= sizes[1] == 1 || given[1] * bytes <= kMaxStrideBytes;
  if (!fits) data = call.aligned(tensor);

  // An axis of size 1 may come with any stride, so it gets that of a dense tensor.
  int64_t strides[4], dense = sizes[axes - 1];
  for (int64_t axis = axes - 2; axis >= 0; dense *= sizes[axis--]) {
    strides[axis] = fits && sizes[axis] > 1 ? given[axis] : dense;
  }
  return {data, strides[0], strides[1], axes == 5 ? strides[2] : 0, strides[axes - 2]};
}

// A result, and its address for the kernel, which is null unless it is wanted.
template <class T>
Tensor result(const Call& call, T*& data, Shape shape, ScalarType dtype, bool wanted = true) {
  Tensor tensor = wanted ? call.empty(shape, dtype) : call.empty({0}, dtype);
  data = wanted ? static_cast<T*>(tensor.data_ptr()) : nullptr;
  return tensor;
}

}  // namespace hk::ssm::mimo_ops
