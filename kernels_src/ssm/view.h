#pragma once

#include <cstdint>

#include "common/context.h"

namespace hk::ssm {

// Any view of up to four axes, in any of the three dtypes. Strides count elements. Null data means absent.
struct View {
  const void* data;
  Dtype dtype;
  int64_t strides[4];
};

}  // namespace hk::ssm
