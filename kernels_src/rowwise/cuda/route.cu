// A warp takes a token. Each lane looks after every 32nd expert, and ends up with one of the choices.
#include "common/cuda/any_dtype.cuh"
#include "common/cuda/launch.cuh"
#include "routing.h"

namespace hk::rowwise {
namespace {

constexpr int kWarps = 4;
static_assert(kMostChoices <= kWarpSize && kMostExpertGroups <= kWarpSize);

// The token's logits, in the warp's share of shared memory.
class Token {
 public:
  const int64_t index;
  const int experts;
  float* const logits;

  __device__ __forceinline__ Token(const Router& router, float* shared)
      : index(int64_t(blockIdx.x) * kWarps + threadIdx.x / kWarpSize),
        experts(router.rows.width),
        logits(shared + threadIdx.x / kWarpSize * experts) {}

  template <class Function>
  __device__ __forceinline__ void for_each_own(Function function) const {
#pragma unroll 4
    for (int expert = own_lane(); expert < experts; expert += kWarpSize) function(expert);
  }

  __device__ __forceinline__ Scorer load(const Router& router) const {
    float peak = -INFINITY, sum = 0;
    for_each_own([&](int expert) {
      peak = fmaxf(peak, logits[expert] = load_value(router.logits, router.rows.dtype, index * experts + expert));
    });
    __syncwarp();
    if (router.score != Score::kSoftmax) return {router.score};
    peak = warp_max(peak);
    for_each_own([&](int expert) { sum += expf(logits[expert] - peak); });
    return {router.score, peak, 1 / warp_sum(sum)};
  }
};

// The lowest index among the lanes that have the best rank.
__device__ __forceinline__ unsigned best_of(Rank rank, unsigned index) {
  return __reduce_min_sync(kAllLanes, rank == __reduce_max_sync(kAllLanes, rank) ? index : ~0u);
}

__device__ __forceinline__ void keep_best_groups(const Token& token, const Choice& choice, Rank* ranks) {
  const int size = token.experts / int(choice.groups), lane = own_lane();
  __syncwarp();
  Rank own = lane < choice.groups ? rank_of_group(ranks + lane * size, size, choice.group_top) : kTaken;
  unsigned kept = 0;
  for (int round = 0; round < choice.top_groups; ++round) {
    const unsigned group = best_of(own, lane);
    kept |= 1u << group;
    if (group == lane) own = kTaken;
  }
  __syncwarp();
  token.for_each_own([&](int expert) {
    if (!(kept >> expert / size & 1)) ranks[expert] = rank_of(-INFINITY);
  });
}

__global__ void __launch_bounds__(kWarps* kWarpSize)
    route_kernel(Router router, Choice choice, int64_t* ids, void* weights, Dtype dtype) {
  extern __shared__ float shared[];  // the logits of all warps, and then their ranks
  const Token token(router, shared);
  Rank* ranks = reinterpret_cast<Rank*>(token.logits + kWarps * token.experts);
  follow_previous_kernel();
  if (token.index >= router.rows.count) return;

  const Scorer scorer = token.load(router);
  token.for_each_own([&](int expert) {
    const float bias = choice.bias ? load_value(choice.bias, choice.bias_dtype, expert) : 0;
    ranks[expert] = rank_of(choice.by_score() ? scorer(token.logits[expert]) + bias : token.logits[expert]);
  });
  if (choice.top_groups < choice.groups) keep_best_groups(token, choice, ranks);

  unsigned own_id = 0;
  for (int round = 0; round < router.top_k; ++round) {
    Rank best = kTaken;
    unsigned candidate = 0;
    token.for_each_own([&](int expert) {
      if (ranks[expert] > best) best = ranks[expert], candidate = expert;
    });
    const unsigned id = best_of(best, candidate);
    if (own_lane() == id % kWarpSize) ranks[id] = kTaken;
    if (own_lane() == round) own_id = id;
  }

  const bool has_choice = own_lane() < router.top_k;
  const float score = has_choice ? scorer(token.logits[own_id]) : 0;
  const float weight = router.scale * (router.normalize ? score / (warp_sum(score) + kRoutingEps) : score);
  if (!has_choice) return;
  ids[token.index * router.top_k + own_lane()] = own_id;
  store_value(weights, dtype, token.index * router.top_k + own_lane(), weight);
}

__global__ void __launch_bounds__(kWarps* kWarpSize)
    route_backward_kernel(Router router, const int64_t* ids, const void* grad_weights, Dtype dtype, void* grad_logits) {
  extern __shared__ float shared[];
  const Token token(router, shared);
  follow_previous_kernel();
  if (token.index >= router.rows.count) return;

  const int64_t slot = token.index * router.top_k + own_lane(), id = own_lane() < router.top_k ? ids[slot] : -1;
  const bool has_choice = id >= 0 && id < token.experts;
  const float grad = has_choice ? load_value(grad_weights, dtype, slot) : 0;
  const Scorer scorer = token.load(router);
  const float score = has_choice ? scorer(token.logits[id]) : 0;
  const LogitGrads grads(router, warp_sum(score), warp_sum(score * grad));
  const auto write = [&](int expert, float value) {
    store_value(grad_logits, router.rows.dtype, token.index * token.experts + expert, value);
  };
  token.for_each_own(
      [&](int expert) { write(expert, grads.pull != 0 ? grads.of_other(scorer(token.logits[expert])) : 0); });
  __syncwarp();
  if (has_choice) write(id, grads.of_chosen(score, grad));
}

Grid grid_for(const Router& router, int arrays) {
  return {ceil_div(router.rows.count, kWarps), kWarps * kWarpSize, int(arrays * kWarps * router.rows.width * 4)};
}

}  // namespace

void route(Context& context, const Router& router, const Choice& choice, int64_t* ids, void* weights, Dtype dtype) {
  const Launcher launch(context);
  launch(route_kernel, grid_for(router, 2), router, choice, ids, weights, dtype);
}

void route_backward(Context& context, const Router& router, const int64_t* ids, const void* grad_weights, Dtype dtype,
                    void* grad_logits) {
  const Launcher launch(context);
  launch(route_backward_kernel, grid_for(router, 1), router, ids, grad_weights, dtype, grad_logits);
}

}  // namespace hk::rowwise
