// A linear layer with binary cross-entropy on any device, without its logits ever being held whole.
#pragma once

#include "gemm.h"

namespace hk::gemm {

// `logits` has all the labels that this call owns, and positives.most may be 0.
struct Classifier {
  Logits logits;
  Positives positives;
  int64_t chunk;  // labels in a run, or 0 for the backend's choice
};

// Results in row-major order. Those with null data are skipped.
struct Gradients {
  Matrix x;  // fp32
  Matrix weight;
  Vector bias;
};

// weight = *keep * weight - *rate * the gradient of the summed loss, and the bias likewise but without `keep`. All
// three lie on the device.
struct Update {
  const float *rate, *keep;
  const int64_t* seed;  // or null, to round to nearest
};

// Adds each row's loss to loss[row].
void bce_forward(Context& context, const Classifier& classifier, float* loss);

// The gradients of *factor * the sum of row_scale[row] * loss[row]. row_scale lies in [-1, 1], or is null for ones.
void bce_backward(Context& context, const Classifier& classifier, const float* factor, const float* row_scale,
                  const Gradients& gradients);

// bce_forward, the gradient of x times *factor, and then the update of the classifier's weight and bias in place.
void bce_step(Context& context, const Classifier& classifier, const float* factor, const Update& update, float* loss,
              const Matrix& grad_x);

}  // namespace hk::gemm
