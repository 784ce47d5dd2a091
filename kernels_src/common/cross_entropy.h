// Cross-entropy, for the op on logits and for the one that makes its own.
#pragma once

#include <cmath>
#include <cstdint>

#include "common/arithmetic.h"

namespace hk {

// The softmax is taken of z = scale * logit or, with a cap, of z = cap * tanh(scale * logit / cap).
struct CrossEntropy {
  int64_t ignore_index;
  float smoothing, scale;
  float cap;  // 0 for none
};

// softmax(z) = exp(z - peak - log_sum). Kept apart, the two lose nothing when the logits are large.
struct alignas(8) Normalizer {
  float peak, log_sum;
};

struct TokenLoss {
  float loss;
  Normalizer normalizer;
};

// `chosen` is the label's z, which is NaN for a label outside the classes. Only smoothing reads `mean`, that of all z.
HK_HOST_DEVICE TokenLoss token_loss(const CrossEntropy& loss, Normalizer normalizer, float chosen, float mean) {
  float below_peak = normalizer.peak - chosen;
  if (loss.smoothing > 0) below_peak = (1 - loss.smoothing) * below_peak + loss.smoothing * (normalizer.peak - mean);
  return {below_peak + normalizer.log_sum, normalizer};
}

}  // namespace hk
