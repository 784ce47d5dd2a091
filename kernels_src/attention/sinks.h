// A sink is one more score in each row's softmax, whose value is zero. So it only rescales the row's result, and it can
// be added after any attention that returns the log-sum-exp (lse) of the row's scores.
//
// Each backend defines the kernels. No operand is empty, and all arithmetic is in fp32.
#pragma once

#include <cmath>
#include <cstdint>

#include "common/arithmetic.h"
#include "common/context.h"

namespace hk::attention {

// Attention's results are [batch, length, heads, width], and their lse is a dense [batch, heads, length].
struct Rows {
  Dtype dtype;
  int64_t batch, length, heads, width;

  // Tokens are counted through the whole batch.
  HK_HOST_DEVICE int64_t tokens() const { return batch * length; }
  HK_HOST_DEVICE int64_t lse_index(int64_t token, int64_t head) const {
    return (token / length * heads + head) * length + token % length;
  }
};

// Results whose last axis is dense.
struct Strided {
  const void* data;
  int64_t batch_stride, token_stride, head_stride;

  HK_HOST_DEVICE int64_t offset(const Rows& rows, int64_t token, int64_t head) const {
    return token / rows.length * batch_stride + token % rows.length * token_stride + head * head_stride;
  }
};

struct Sinks {
  const void* data;  // [heads]
  Dtype dtype;
};

struct Share {
  float of_keys, lse;
};

// A row without a key comes with an infinite lse of either sign. It leaves with +inf, which makes all its weights zero
// in the backward pass.
HK_HOST_DEVICE Share share_with_sink(float lse, float sink) {
  if (lse == -INFINITY) return {0, INFINITY};
  return {1 / (1 + expf(sink - lse)), fmaxf(lse, sink) + log1pf(expf(-fabsf(sink - lse)))};
}

// Writes the rescaled results, dense, and the lse that counts the sinks. Their data may be null, for no sinks.
void add_sinks(Context& context, const Rows& rows, const Strided& out, const float* lse, const Sinks& sinks,
               void* new_out, float* new_lse);

// grad_sinks = -sum(exp(sink - lse) * dot(grad_out, out)) over the tokens, in a fixed order and in the sinks' dtype.
// `out` and `lse` are from add_sinks. `grad_out` is dense too, and on CUDA both start at multiples of 16 bytes.
void sinks_grad(Context& context, const Rows& rows, const void* grad_out, const void* out, const float* lse,
                const Sinks& sinks, void* grad_sinks);

}  // namespace hk::attention
