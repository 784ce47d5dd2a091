// The last step of a sum that was split for parallelism. cpu/ and cuda/ each implement it.
#pragma once

#include <cstdint>

#include "common/context.h"

namespace hk::ssm {

// Dense [count, groups, group_stride], of which each group's first `width` values are summed.
struct Parts {
  const float* data;
  int64_t count, groups, group_stride, width;
};

// out[groups, width] = the sum of the parts, in an order that depends on their count alone.
void sum_parts(Context& context, const Parts& parts, void* out, Dtype dtype);

}  // namespace hk::ssm
