// The rule token by token in fp32, with a decay for each channel. The columns of a state are independent, so sweeps
// share them out. Once those have left the residuals and their gradients, the rows are independent too, and so are the
// chunks: that is how the other gradients are shared out.
#pragma once

#include "cuda/vectors.cuh"

namespace hk::delta::recurrent {

constexpr int kWarps = 4, kThreads = kWarps * kWarpSize;

struct Vectors : KeyVectors {
  float* decay;  // dense [tokens, heads, key_width]
};

// What one sweep leaves.
struct Trace {
  float* states;  // [slots, heads, value_width, key_width], as the sweep enters each chunk
  float* tokens;  // [tokens, heads, value_width]: forward the residuals; backward the gradient of beta * residuals
};

void find_gradients(const Launcher& launch, const Rule& rule, const Backward& call, const Vectors& vectors,
                    const Trace& forward, const Trace& backward);

}  // namespace hk::delta::recurrent
