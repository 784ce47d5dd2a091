// The gate and its derivative, on a run of columns of one row.
#pragma once

#include "moe.h"

namespace hk::moe {

// Where the pre-activations for some columns of the activation lie: in two runs for Gating::kHalves, else in one.
struct PreRuns {
  int count;
  int64_t first[2], length;

  PreRuns(const Gate& gate, int64_t width, int64_t first_col, int64_t cols) {
    const int spread = gate.gating == Gating::kInterleaved ? 2 : 1;
    count = gate.gating == Gating::kHalves ? 2 : 1;
    first[0] = first_col * spread;
    first[1] = first_col + width;
    length = cols * spread;
  }
};

// Runs of floats, as PreRuns describes them, with room for 32 more.
struct PreRow {
  float* runs[2];
};

// act = gate(pre). act may be the first run.
void apply_gate(const Gate& gate, const PreRow& pre, int64_t cols, float* act);

// Column counts at which gate_backward ends a partial sum.
constexpr int kDotCols = 64;

// Given grad, the gradient of the unscaled activation, replaces pre with its gradient and grad with score * act.
// dots gets dot(grad, act) for each kDotCols columns.
void gate_backward(const Gate& gate, const PreRow& pre, int64_t cols, float score, float* grad, float* dots);

}  // namespace hk::moe
