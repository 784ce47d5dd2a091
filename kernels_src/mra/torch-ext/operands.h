// Checked access to dense operands.
#pragma once

#include "ops.h"

namespace hk::mra::ops {

constexpr int64_t kAny = Call::kAnySize;

// What addresses and row strides must be multiples of, in bytes.
#ifdef CUDA_KERNEL
constexpr int64_t kByteAlign = 16;
#else
constexpr int64_t kByteAlign = 1;
#endif

template <class T>
T* data_of(const Tensor& tensor) {
  return static_cast<T*>(tensor.data_ptr());
}

// The elements in row-major order at an aligned address, which takes a copy only if they aren't there already.
template <class T>
T* dense_input(Call& call, const Tensor& tensor, const char* name, Shape shape, ScalarType dtype) {
  call.check(tensor, name, shape, dtype);
  HK_CHECK(tensor.numel() > 0, "expected at least one element in ", name, ", got ", shape_text(tensor.sizes()));
  void* data = const_cast<void*>(call.dense(tensor));
  if (reinterpret_cast<uintptr_t>(data) % kByteAlign != 0) data = call.keep(torch::stable::clone(tensor));
  return static_cast<T*>(data);
}

}  // namespace hk::mra::ops
