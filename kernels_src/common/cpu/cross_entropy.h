// The loss of one row of logits, and its gradient.
#pragma once

#include "common/check.h"
#include "common/context.h"
#include "common/cross_entropy.h"

namespace hk::cpu {

struct LossRow {
  const void* logits;
  Dtype dtype;
  int64_t classes, label;
};

inline void check_labels(const CrossEntropy& loss, const int64_t* labels, int64_t count, int64_t classes) {
  for (int64_t i = 0; i < count; ++i) {
    HK_CHECK(labels[i] == loss.ignore_index || (labels[i] >= 0 && labels[i] < classes), "expected labels from 0 to ",
             classes - 1, ", or ", loss.ignore_index, " for a token to ignore, got ", labels[i]);
  }
}

TokenLoss row_loss(const CrossEntropy& loss, const LossRow& row);

// Writes factor * d loss / d (scale * logit), in the dtype of the logits. `grads` may be the same memory.
void row_gradient(const CrossEntropy& loss, const LossRow& row, Normalizer normalizer, float factor, void* grads);

}  // namespace hk::cpu
