// Device access to the operands of decoder.h.
#pragma once

#include <initializer_list>

#include "common/cuda/pack.cuh"
#include "decoder.h"

namespace hk::rowwise {

// Whether runs of this width, from the start of each row on, can move as vectors. Absent rows can.
inline bool are_aligned(Dtype dtype, int64_t width, std::initializer_list<Strided> operands) {
  uintptr_t bytes = width * size_of(dtype);
  for (const Strided& rows : operands) bytes |= reinterpret_cast<uintptr_t>(rows.data) | rows.stride * size_of(dtype);
  return bytes % sizeof(uint4) == 0;
}

template <class T>
__device__ __forceinline__ const T* row_of(const Strided& rows, int64_t row) {
  return static_cast<const T*>(rows.data) + row * rows.stride;
}

template <class Pack>
__device__ __forceinline__ Widened<Pack> gains_at(const Gains& gains, int column) {
  Widened<Pack> values = {};
  if (gains.weight) values = load_widened<Pack>(gains.weight, gains.dtype, column);
  repeat<Pack::kSize>([&](int i) { values[i] += gains.weight ? gains.offset : 1; });
  return values;
}

}  // namespace hk::rowwise
