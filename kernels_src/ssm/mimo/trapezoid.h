// The trapezoid rule as the two weights of mimo.h. With its gradient, it would take torch sixteen launches.
//
//   now[t] = sigmoid(trap[t]) * dt[t]          later[t] = now[t] + dt[t + 1] - now[t + 1]
//
// A sequence's last token has no next one, and so its `later` is its `now`.
#pragma once

#include <cmath>
#include <cstdint>

#include "common/arithmetic.h"
#include "common/context.h"

namespace hk::ssm::mimo {

// All arrays of floats are dense [batch, length, heads].
struct Trapezoid {
  int64_t batch, length, heads;
  const float *dt, *trap;
  const uint8_t* restarts;  // [batch, length], nonzero where a packed sequence begins; or null

  HK_HOST_DEVICE int64_t size() const { return batch * length * heads; }
  HK_HOST_DEVICE float share(int64_t index) const { return 1 / (1 + expf(-trap[index])); }

  // Whether a token of [batch * length] has the one before it in its sequence.
  HK_HOST_DEVICE bool continues(int64_t token) const { return token % length != 0 && !(restarts && restarts[token]); }
};

struct TrapezoidWeights : Trapezoid {
  float *now, *later;

  HK_HOST_DEVICE void compute(int64_t token, int64_t head) const {
    const int64_t index = token * heads + head, next = index + heads;
    now[index] = share(index) * dt[index];
    later[index] = now[index] + (continues(token + 1) ? dt[next] - share(next) * dt[next] : 0);
  }
};

struct TrapezoidGrads : Trapezoid {
  const float *grad_now, *grad_later;
  float *grad_dt, *grad_trap;

  HK_HOST_DEVICE void compute(int64_t token, int64_t head) const {
    const int64_t index = token * heads + head;
    const float earlier = continues(token) ? grad_later[index - heads] : 0;
    const float own = grad_now[index] + grad_later[index] - earlier, sigmoid = share(index);
    grad_dt[index] = own * sigmoid + earlier;
    grad_trap[index] = own * dt[index] * (1 - sigmoid) * sigmoid;
  }
};

// For either of those two.
template <class Pass>
void trapezoid(Context& context, const Pass& pass);

}  // namespace hk::ssm::mimo
