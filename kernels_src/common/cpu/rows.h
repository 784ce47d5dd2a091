// Element-wise steps between rows of floats and rows in any dtype, of any length and alignment.
#pragma once

#include <cstdint>

#include "common/context.h"

namespace hk::cpu {

void load_row(float* to, const void* from, Dtype dtype, int64_t count);
void store_row(void* to, Dtype dtype, const float* from, int64_t count);

// to += scale * from
void add_row(float* to, const void* from, Dtype dtype, int64_t count, float scale = 1);

}  // namespace hk::cpu
