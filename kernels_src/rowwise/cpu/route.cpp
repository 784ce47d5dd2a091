#include "common/cpu/rows.h"
#include "routing.h"
#include "tasks.h"

namespace hk::rowwise {
namespace {

#define HK_SIMD_SOURCE "cpu/route_simd.h"
#include "common/cpu/for_each_simd.h"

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
    float scores[kMostChoices], sum = 0;
    HK_SIMD_CALL(choose(router, choice, bias, token, ids + token * top_k, scores));
    for (int i = 0; i < top_k; ++i) sum += scores[i];
    for (int i = 0; i < top_k; ++i)
      scores[i] = router.scale * (router.normalize ? scores[i] / (sum + kRoutingEps) : scores[i]);
    cpu::store_row(cpu::element(weights, dtype, token * top_k), dtype, scores, top_k);
  });
}

void route_backward(Context&, const Router& router, const int64_t* ids, const void* grad_weights, Dtype dtype,
                    void* grad_logits) {
  const int experts = router.rows.width, top_k = router.top_k;
  for_each_token(router, [&](int64_t token) {
    float row[kMostExperts], scores[kMostExperts], given[kMostChoices], sum = 0, dot = 0;
    HK_SIMD_CALL(load_token(router, token, row, scores));
    cpu::load_row(given, cpu::element(grad_weights, dtype, token * top_k), dtype, top_k);
    const auto for_each_choice = [&](auto function) {
      for (int i = 0; i < top_k; ++i) {
        if (const int64_t id = ids[token * top_k + i]; id >= 0 && id < experts) function(i, id);
      }
    };
    for_each_choice([&](int i, int id) { sum += scores[id], dot += scores[id] * given[i]; });
    const LogitGrads grads(router, sum, dot);
    for (int expert = 0; expert < experts; ++expert) row[expert] = grads.pull != 0 ? grads.of_other(scores[expert]) : 0;
    for_each_choice([&](int i, int id) { row[id] = grads.of_chosen(scores[id], given[i]); });
    cpu::store_row(cpu::element(grad_logits, router.rows.dtype, token * experts), router.rows.dtype, row, experts);
  });
}

}  // namespace hk::rowwise
