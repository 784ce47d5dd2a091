// Where the packed sequences of each row begin and end.
#pragma once

#include <cstdint>

#include "common/arithmetic.h"

namespace hk::ssm {

// The tokens of one sequence, or the unused ones at the end of a row.
struct Span {
  int begin, end;
  bool used;
};

// Dense [batch, count], in int64 if `wide` and in int32 if not. Null data means one sequence a row.
struct Boundaries {
  const void* data;
  int64_t count;
  bool wide;

  HK_HOST_DEVICE int64_t at(int row, int64_t index) const {
    index += row * count;
    return wide ? static_cast<const int64_t*>(data)[index] : static_cast<const int32_t*>(data)[index];
  }

  // The span holds the token and lies within the row's length, whatever the values.
  HK_HOST_DEVICE Span span_at(int row, int token, int length) const {
    Span span{0, length, !data};
    for (int64_t low = 0, high = count; low < high;) {
      const int64_t middle = (low + high) / 2, value = at(row, middle);
      if (value <= token) {
        low = middle + 1;
        if (value > span.begin) span.begin = value;
      } else {
        high = middle;
        span.used = true;
        if (value < span.end) span.end = value;
      }
    }
    return span;
  }
};

}  // namespace hk::ssm
