#include "common/cpu/rows.h"
#include "routing.h"
#include "tasks.h"

namespace hk::rowwise {
namespace {

Scorer load_token(const Router& router, int64_t token, float* logits) {
  const int64_t experts = router.rows.width;
  cpu::load_row(logits, cpu::element(router.logits, router.rows.dtype, token * experts), router.rows.dtype, experts);
  if (router.score != Score::kSoftmax) return {router.score, 0, 0};
  const float peak = *std::max_element(logits, logits + experts);
  float sum = 0;
  for (int64_t expert = 0; expert < experts; ++expert) sum += std::exp(logits[expert] - peak);
  return {router.score, peak, 1 / sum};
}

// The first of the best, which then drops out.
int take_best(Rank* ranks, int count) {
  Rank best = kTaken;
  for (int i = 0; i < count; ++i) best = std::max(best, ranks[i]);
  Rank* place = std::find(ranks, ranks + count, best);
  *place = kTaken;
  return place - ranks;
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

template <class Body>
void for_each_token(const Router& router, const Body& body) {
  const int threads = threads_for(router.rows);
  cpu::parallel_tasks(threads, threads, [&](int64_t task, int) {
    const int64_t tokens = router.rows.count;
    for (int64_t token = tokens * task / threads; token < tokens * (task + 1) / threads; ++token) body(token);
  });
}

}  // namespace

void route(Context&, const Router& router, const Choice& choice, int64_t* ids, void* weights, Dtype dtype) {
  const int experts = router.rows.width, top_k = router.top_k;
  float bias[kMostExperts] = {};
  if (choice.bias) cpu::load_row(bias, choice.bias, choice.bias_dtype, experts);
  for_each_token(router, [&](int64_t token) {
    float logits[kMostExperts], scores[kMostChoices], sum = 0;
    Rank ranks[kMostExperts];
    const Scorer scorer = load_token(router, token, logits);
    for (int expert = 0; expert < experts; ++expert) {
      ranks[expert] = rank_of(choice.by_score() ? scorer(logits[expert]) + bias[expert] : logits[expert]);
    }
    if (choice.top_groups < choice.groups) keep_best_groups(choice, ranks, experts);
    for (int i = 0; i < top_k; ++i)
      sum += scores[i] = scorer(logits[ids[token * top_k + i] = take_best(ranks, experts)]);
    for (int i = 0; i < top_k; ++i)
      scores[i] = router.scale * (router.normalize ? scores[i] / (sum + kRoutingEps) : scores[i]);
    cpu::store_row(cpu::element(weights, dtype, token * top_k), dtype, scores, top_k);
  });
}

void route_backward(Context&, const Router& router, const int64_t* ids, const void* grad_weights, Dtype dtype,
                    void* grad_logits) {
  const int experts = router.rows.width, top_k = router.top_k;
  for_each_token(router, [&](int64_t token) {
    float row[kMostExperts], given[kMostChoices], scores[kMostChoices], sum = 0, dot = 0;
    const Scorer scorer = load_token(router, token, row);
    cpu::load_row(given, cpu::element(grad_weights, dtype, token * top_k), dtype, top_k);
    const auto for_each_choice = [&](auto function) {
      for (int i = 0; i < top_k; ++i) {
        if (const int64_t id = ids[token * top_k + i]; id >= 0 && id < experts) function(i, id);
      }
    };
    for_each_choice([&](int i, int id) { sum += scores[i] = scorer(row[id]), dot += scores[i] * given[i]; });
    const LogitGrads grads(router, sum, dot);
    for (int expert = 0; expert < experts; ++expert)
      row[expert] = grads.pull != 0 ? grads.of_other(scorer(row[expert])) : 0;
    for_each_choice([&](int i, int id) { row[id] = grads.of_chosen(scores[i], given[i]); });
    cpu::store_row(cpu::element(grad_logits, router.rows.dtype, token * experts), router.rows.dtype, row, experts);
  });
}

}  // namespace hk::rowwise
