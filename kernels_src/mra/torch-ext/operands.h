// Checked access to dense operands.
#pragma once

#include "ops.h"

namespace hk::mra::ops {

// The elements in row-major order at an aligned address, which takes a copy only if they aren't there already.
template <class T>
T* dense_input(Call& call, const Tensor& tensor, const char* name, Shape shape, ScalarType dtype) {
  call.check(tensor, name, shape, dtype);
  check_not_empty(tensor, name);
  return static_cast<T*>(const_cast<void*>(call.aligned(tensor)));
}

}  // namespace hk::mra::ops
