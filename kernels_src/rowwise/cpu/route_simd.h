// The SIMD source of route.cpp. The compiler turns the loops over ranks into vectors.

#include "common/cpu/float16.h"
#include "common/cpu/vector_math.h"

// log(1 + e) = 2 * atanh(e / (2 + e)), whose series is short for e up to 1.
HK_INLINE Floats softplus(Floats x) {
  const Floats e = exp_of_negative(-abs(x)), u = e / (2 + e);
  return fma(2 * u, polynomial(u * u, 1.f, 1.f / 3, 1.f / 5, 1.f / 7, 1.f / 9, 1.f / 11, 1.f / 13), at_least(x, 0));
}

// Both rows have room for whole vectors.
void load_token(const Router& router, int64_t token, float* logits, float* scores) {
  const int experts = router.rows.width;
  with_type(router.rows.dtype, [&]<class T>(T) {
    convert(logits, static_cast<const T*>(router.logits) + token * experts, experts);
  });
  std::fill(logits + experts, logits + round_up(experts, kLanes), -INFINITY);
  if (router.score == Score::kSigmoid) {
    for (int i = 0; i < experts; i += kLanes) store(scores + i, sigmoid(load(logits + i)));
    return;
  }
  if (router.score == Score::kSqrtSoftplus) {
    for (int i = 0; i < experts; i += kLanes) store(scores + i, softplus(load(logits + i)));
    // Where softplus is flushed to zero, its root may still count.
    for (int i = 0; i < experts; ++i) scores[i] = scores[i] == 0 ? std::exp(logits[i] / 2) : std::sqrt(scores[i]);
    return;
  }
  Floats peaks = splat(-FLT_MAX), sums = {};
  for (int i = 0; i < experts; i += kLanes) peaks = load(logits + i) > peaks ? load(logits + i) : peaks;
  float peak = peaks[0];
  for (int lane = 1; lane < kLanes; ++lane) peak = peaks[lane] > peak ? peaks[lane] : peak;
  for (int i = 0; i < experts; i += kLanes) {
    const Floats weights = exp_of_negative(load(logits + i) - peak);
    store(scores + i, weights);
    sums += weights;
  }
  const float share = 1 / sum(sums);
  for (int i = 0; i < experts; i += kLanes) store(scores + i, load(scores + i) * share);
}

// The first of the best, which then drops out.
int take_best(Rank* ranks, int count) {
  Rank best = kTaken;
  for (int i = 0; i < count; ++i) best = ranks[i] > best ? ranks[i] : best;
  uint32_t first = count;
  for (int i = 0; i < count; ++i) {
    const uint32_t place = i | -uint32_t{ranks[i] != best};
    first = place < first ? place : first;
  }
  ranks[first] = kTaken;
  return first;
}

void keep_best_groups(const Choice& choice, Rank* ranks, int experts) {
  const int size = experts / choice.groups;
  Rank groups[kMostExpertGroups];
  for (int group = 0; group < choice.groups; ++group)
    groups[group] = rank_of_group(ranks + group * size, size, choice.group_top);
  for (int round = 0; round < choice.top_groups; ++round) take_best(groups, choice.groups);
  for (int group = 0; group < choice.groups; ++group) {
    if (groups[group] != kTaken) std::fill_n(ranks + group * size, size, rank_of(-INFINITY));
  }
}

// The token's ids, and their scores.
void choose(const Router& router, const Choice& choice, const float* bias, int64_t token, int64_t* ids, float* chosen) {
  const int experts = router.rows.width;
  float values[kMostExperts], scores[kMostExperts];
  Rank ranks[kMostExperts];
  load_token(router, token, values, scores);
  for (int expert = 0; expert < (choice.by_score() ? experts : 0); ++expert) {
    values[expert] = scores[expert] + bias[expert];
  }
  for (int expert = 0; expert < experts; ++expert) ranks[expert] = rank_of(values[expert]);
  if (choice.top_groups < choice.groups) keep_best_groups(choice, ranks, experts);
  for (int i = 0; i < router.top_k; ++i) chosen[i] = scores[ids[i] = take_best(ranks, experts)];
}
