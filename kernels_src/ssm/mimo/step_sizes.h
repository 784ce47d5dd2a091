// From a mixer's raw projections to the step and the decay of one token, which would take torch up to ten launches.
#pragma once

#include <cmath>

#include "common/arithmetic.h"
#include "view.h"

namespace hk::ssm::mimo {

// How the rate of decay follows from a. They are numbered as in step_sizes.py.
enum class Rate { kExp, kSoftplus, kHeavyTail };

struct StepSizes {
  int64_t batch, heads;
  View delta, a;  // [batch, heads]
  View bias;      // [heads]
  Rate rate;
  float least_rate;
  float *dt, *log_decay;  // the results, dense [batch, heads]

  // read(view, offset) gives a float.
  template <class Read>
  HK_HOST_DEVICE void compute(int64_t index, Read read) const {
    const auto softplus = [](float x) { return x > 20 ? x : log1pf(expf(x)); };
    const int64_t row = index / heads, head = index % heads;
    const float raw = read(a, row * a.strides[0] + head * a.strides[1]);
    const float step =
        softplus(read(delta, row * delta.strides[0] + head * delta.strides[1]) + read(bias, head * bias.strides[0]));
    const float heavy_tail = raw >= 0 ? 1 + raw : 1 / (1 - raw);
    const float own = rate == Rate::kExp ? expf(raw) : rate == Rate::kSoftplus ? softplus(raw) : heavy_tail;
    dt[index] = step, log_decay[index] = -(own < least_rate ? least_rate : own) * step;
  }
};

void step_sizes(Context& context, const StepSizes& sizes);

}  // namespace hk::ssm::mimo
