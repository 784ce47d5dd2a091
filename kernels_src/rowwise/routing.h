// The arithmetic of routing that both backends share.
#pragma once

#include <cstring>

#include "decoder.h"

namespace hk::rowwise {

// Turns a token's logits into its scores.
struct Scorer {
  Score score;
  float peak, share;  // of a softmax: the largest logit, and 1 / sum(exp(logit - peak))

  HK_HOST_DEVICE float operator()(float logit) const {
    if (score == Score::kSoftmax) return expf(logit - peak) * share;
    if (score == Score::kSigmoid) return 1 / (1 + expf(-logit));
    return sqrtf(logit > 20 ? logit : log1pf(expf(logit)));
  }
};

// An integer that orders floats, with NaN above all others. No float has the rank kTaken.
using Rank = uint32_t;
constexpr Rank kTaken = 0, kSignBit = 1u << 31;

HK_HOST_DEVICE Rank rank_of(float value) {
  value += 0;  // so that -0 equals 0
  Rank bits;
  memcpy(&bits, &value, sizeof bits);
  // Without a branch, a loop over this becomes vector code.
  const Rank is_nan = value != value, is_negative = bits >> 31;
  return (bits ^ (-is_negative | kSignBit)) | -is_nan;
}

HK_HOST_DEVICE float value_of(Rank rank) {
  const Rank bits = rank & kSignBit ? rank ^ kSignBit : ~rank;
  float value;
  memcpy(&value, &bits, sizeof value);
  return value;
}

HK_HOST_DEVICE Rank rank_of_group(const Rank* ranks, int size, int group_top) {
  Rank best = kTaken, second = kTaken;
  for (int i = 0; i < size; ++i) {
    const Rank lower = ranks[i] < best ? ranks[i] : best;
    best = ranks[i] < best ? best : ranks[i], second = lower < second ? second : lower;
  }
  return group_top == 1 ? best : rank_of(value_of(best) + value_of(second));
}

// The gradients of a token's logits, from the sums over its choices of the score and of score * the weight's gradient.
struct LogitGrads {
  const Router& router;
  float factor;  // weight = factor * score
  float mean;    // of the weights' gradients, which normalising takes away
  float pull;    // of every logit, through a softmax's sum. Normalising cancels it

  HK_HOST_DEVICE LogitGrads(const Router& router, float sum, float dot)
      : router(router),
        factor(router.normalize ? router.scale / (sum + kRoutingEps) : router.scale),
        mean(router.normalize ? dot / (sum + kRoutingEps) : 0),
        pull(router.normalize || router.score != Score::kSoftmax ? 0 : factor * dot) {}

  HK_HOST_DEVICE float of_other(float score) const { return -score * pull; }

  HK_HOST_DEVICE float of_chosen(float score, float grad_weight) const {
    const float grad_score = factor * (grad_weight - mean);
    if (router.score == Score::kSoftmax) return score * (grad_score - pull);
    if (router.score == Score::kSigmoid) return score * grad_score * (1 - score);
    return score == 0 ? 0 : grad_score * -expm1f(-score * score) / (2 * score);
  }
};

}  // namespace hk::rowwise
