// ReLU for training on the CPU. Its backward pass reads one bit an element instead of the result, which spares a third
// of that pass's memory traffic.
#pragma once

#include "common/arithmetic.h"
#include "rowwise.h"

namespace hk::rowwise {

// Each block of so many elements has one cache line of the mask, in an order that only these kernels know.
constexpr int64_t kMaskBlock = 512, kMaskBlockBytes = kMaskBlock / 8;

inline int64_t mask_blocks(const Rows& rows) { return ceil_div(rows.count * rows.width, kMaskBlock); }

void relu_with_mask(const Rows& rows, const void* x, void* out, void* mask);
void relu_backward_by_mask(const Rows& rows, const void* grad_out, const void* mask, void* grad_x);

}  // namespace hk::rowwise
