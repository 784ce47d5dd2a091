// The arithmetic of routing that both backends share.
#pragma once

#include <cstring>

#include "decoder.h"

namespace hk::rowwise {

// Turns a token's logits into its scores.
struct Scorer {
  bool sigmoid;
  float peak, share;  // of a softmax: the largest logit, and 1 / sum(exp(logit - peak))

  HK_HOST_DEVICE float operator()(float logit) const {
    return sigmoid ? 1 / (1 + expf(-logit)) : expf(logit - peak) * share;
  }
};

// An integer that orders floats, with NaN above all others. No float has the rank kTaken.
using Rank = uint32_t;
constexpr Rank kTaken = 0, kSignBit = 1u << 31;

HK_HOST_DEVICE Rank rank_of(float value) {
  if (value != value) return ~Rank{};
  value += 0;  // so that -0 equals 0
  Rank bits;
  memcpy(&bits, &value, sizeof bits);
  return bits & kSignBit ? ~bits : bits | kSignBit;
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
        pull(router.normalize || router.sigmoid ? 0 : factor * dot) {}

  HK_HOST_DEVICE float of_other(float score) const { return -score * pull; }

  HK_HOST_DEVICE float of_chosen(float score, float grad_weight) const {
    const float grad_score = factor * (grad_weight - mean);
    return score * (router.sigmoid ? grad_score * (1 - score) : grad_score - pull);
  }
};

}  // namespace hk::rowwise
