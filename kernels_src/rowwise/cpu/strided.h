// The operands of decoder.h as the CPU kernels take them.
#pragma once

#include "common/cpu/rows.h"
#include "decoder.h"
#include "tasks.h"

namespace hk::rowwise {

// A padded row of floats.
inline const float* widened(Context& context, const Gains& gains, int64_t width) {
  float* row = context.scratch<float>(padded(width) + cpu::kCacheLineFloats);  // a group may start anywhere
  std::fill_n(row, padded(width) + cpu::kCacheLineFloats, gains.weight ? gains.offset : 1);
  if (gains.weight) cpu::add_row(row, gains.weight, gains.dtype, width);
  return row;
}

template <class T>
const T* row_of(const Strided& rows, int64_t row) {
  return static_cast<const T*>(rows.data) + row * rows.stride;
}

}  // namespace hk::rowwise
