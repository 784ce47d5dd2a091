// The time-invariant scan over pointers and sizes. For each head and sequence of the batch:
//
//   s[t, n] = a[n] * s[t - 1, n] + the sum over i of b[n, i] * u[t, i]
//   y[t, j] = the sum over n of c[n, j] * s[t, n] + the sum over i of d[i, j] * u[t, i]
//
// Every size is at least 1. All but the signals are dense.
#pragma once

#include <cstdint>

#include "common/context.h"

namespace hk::ssm {

constexpr int64_t kLtiMaxStates = 1024, kLtiMaxChannels = 64;

struct LtiShape {
  int64_t steps, heads, batch, states, channels;
  Dtype dtype;  // of the signals: u, y and their gradients
};

// [steps, heads, batch, channels]
struct LtiSignal {
  const void* data;
  int64_t step_stride, head_stride, batch_stride, channel_stride;
};

// One matrix a head.
struct LtiMatrices {
  const void* data;
  Dtype dtype;
};

struct LtiInputs {
  LtiShape shape;
  LtiSignal u;
  const float* a;        // [heads, states]
  LtiMatrices b, c, d;   // [heads, states, channels] twice, and [heads, channels, channels]
  const float* initial;  // [heads, batch, states]; null is zero
};

// Dense, and each in the dtype of its input. If `a` is null, no gradient of a parameter is computed.
struct LtiGrads {
  void* u;
  float *initial, *a;
  void *b, *c, *d;
};

void lti_scan(Context& context, const LtiInputs& inputs, void* y, float* last_state);

void lti_scan_backward(Context& context, const LtiInputs& inputs, const LtiSignal& grad_y, const float* grad_last_state,
                       const LtiGrads& grads);

}  // namespace hk::ssm
