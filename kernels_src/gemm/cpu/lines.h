// Element-wise steps on one line of a matrix, in any of the three dtypes, of any length and alignment.
#pragma once

#include "gemm.h"

namespace hk::gemm {

float dot(const void* a, const void* b, Dtype dtype, int64_t count);
float total(const void* from, Dtype dtype, int64_t count);

// Where a run of a result's elements lies, in memory and in the result.
struct Line {
  void* data;
  Dtype dtype;
  int64_t row, first_col, count;
};

// line = epilogue(sums). `sums` is overwritten, and has room for a whole number of cache lines.
void finish(float* sums, const Line& line, const Epilogue& epilogue);

// For one label's logits, dots + bias: loss += softplus(logit) and grads = scales * sigmoid(logit). Either may be null.
// The three arrays of floats have room for a whole number of cache lines.
void negative_terms(const float* dots, float bias, const float* scales, int64_t count, float* loss, void* grads,
                    Dtype dtype);

}  // namespace hk::gemm
