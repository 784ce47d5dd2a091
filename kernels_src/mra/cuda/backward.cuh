// The backward pass. Each side recomputes the weights for its own gradients, so nothing is added by atomics:
//
//   grad_logits = weights * (grad_out @ v.T - dot(out, grad_out))
#pragma once

#include "forward.cuh"

namespace hk::mra {

// A query comes with its grad_out, and a key with its value.
template <class P, int kWidth>
struct BackwardTiles {
  struct Pair {
    Tile<P, kWidth> first, second;
  } own, partners[2];
};
static_assert(sizeof(BackwardTiles<Float32, kMaxDim>) <= 99 * 1024);

// Scales the sums, adds the tokens' share of their mean's gradient, and stores them.
template <Level kLevel, class P, int kWidth, class Walk>
__device__ __forceinline__ void store_grads(Sums<kWidth>& sums, float scale, Tile<P, kWidth>& staging,
                                            const Backward& pass, Heads Qkv::* which, const Walk& partners) {
  const uint32_t valid = partners.own_valid;
  sums.for_each([&](float& sum, int, int) { sum *= scale; });
  if (kLevel == Level::kFine) {
    add_block_row(sums, pass.mean_grads.*which, partners.number, 1 / (__popc(valid) + kEpsilon));
  }
  sums.for_each([&](float& sum, int half, int) { sum = valid >> sums.row(half) & 1 ? sum : 0; });
  staging.store(sums, {pass.layout, pass.grads.*which, partners.head}, partners.own, partners.present());
}

// Turns dot products into the weights. log_sum(half, i) is that of the pair's query.
template <class Walk, class LogSum>
__device__ __forceinline__ void recompute_weights(Logits& dots, float scale, const Walk& partners, LogSum log_sum) {
  // Rounded as in the forward pass, whose largest logit is in log_sum.
  dots.for_each([&](float& dot, int half, int i) { dot = __fmul_rn(dot, scale * kLog2E) - log_sum(half, i); });
  partners.mask(dots);
  dots.for_each([](float& logit, int, int) { logit = fast_exp2(logit); });
  partners.weigh(dots);
}

template <class P, int kWidth, Level kLevel>
__global__ void __launch_bounds__(kTileThreads) query_grads(const __grid_constant__ Backward pass) {
  using T = typename P::Element;
  auto& tiles = shared_storage<BackwardTiles<P, kWidth>>();
  follow_previous_kernel();
  Partners<kLevel, Side::kQueries> partners(pass.layout, pass.selection);
  const int head = partners.head, own = partners.own;
  const RowStats* own_stats = pass.stats + int64_t(partners.number) * kBlock;
  const RowStats stats[2] = {own_stats[Logits::row(0)], own_stats[Logits::row(1)]};

  tiles.own.first.load({pass.layout, pass.inputs.q, head}, own, partners.own_valid);
  tiles.own.second.load({pass.layout, pass.grad_out, head}, own, partners.own_valid);
  const Rows<T> k(pass.layout, pass.inputs.k, head), v(pass.layout, pass.inputs.v, head);
  Stream stream(partners, [&](int tile, int stage) {
    const uint32_t valid = partners.valid_ahead();
    tiles.partners[stage].first.load(k, tile, valid);
    tiles.partners[stage].second.load(v, tile, valid);
  });
  OwnRows queries(tiles.own.first), grad_out(tiles.own.second);

  Sums<kWidth> grad_q;
  stream.for_each([&](int stage) {
    const auto& [keys, values] = tiles.partners[stage];
    Logits weights = queries.dots(keys), grad_logits = grad_out.dots(values);
    recompute_weights(weights, pass.scale, partners, [&](int half, int) { return stats[half].log_sum; });
    grad_logits.for_each(
        [&](float& grad, int half, int i) { grad = weights.at(half, i) * (grad - stats[half].out_dot_grad); });
    keys.add_weighted(grad_q, grad_logits);
  });
  store_grads<kLevel>(grad_q, pass.scale, tiles.own.first, pass, &Qkv::q, partners);
}

// A tile of queries keeps their RowStats in its spare chunks, two a row.
template <class P, int kWidth>
__device__ __forceinline__ const RowStats& stats_in(const Tile<P, kWidth>& queries, int query) {
  return reinterpret_cast<const RowStats*>(&queries.values[query / 2][kWidth])[query % 2];
}

template <class P, int kWidth, Level kLevel>
__global__ void __launch_bounds__(kTileThreads, kWidth <= 64 && !P::kCompensated ? 6 : 4)
    key_grads(const __grid_constant__ Backward pass) {
  using T = typename P::Element;
  auto& tiles = shared_storage<BackwardTiles<P, kWidth>>();
  follow_previous_kernel();
  Partners<kLevel, Side::kKeys> partners(pass.layout, pass.transposed_selection);
  const int head = partners.head, own = partners.own;
  const RowStats* head_stats = pass.stats + int64_t(partners.number - own) * kBlock;

  tiles.own.first.load({pass.layout, pass.inputs.k, head}, own, partners.own_valid);
  tiles.own.second.load({pass.layout, pass.inputs.v, head}, own, partners.own_valid);
  const Rows<T> q(pass.layout, pass.inputs.q, head), grad_out(pass.layout, pass.grad_out, head);
  Stream stream(partners, [&](int tile, int stage) {
    const uint32_t valid = partners.valid_ahead();
    tiles.partners[stage].first.load(q, tile, valid);
    tiles.partners[stage].second.load(grad_out, tile, valid);
    if (const int query = 2 * threadIdx.x; query < kBlock) {
      copy_async(shared_address(&stats_in(tiles.partners[stage].first, query)), head_stats + tile * kBlock + query,
                 true);
    }
  });
  OwnRows keys(tiles.own.first), values(tiles.own.second);

  Sums<kWidth> grad_k, grad_v;
  stream.for_each([&](int stage) {
    const auto& queries = tiles.partners[stage].first;
    const auto& grads = tiles.partners[stage].second;
    RowStats stats[kBlock / 4];
#pragma unroll
    for (int i = 0; i < kBlock / 4; ++i) stats[i] = stats_in(queries, Logits::col(i));
    Logits weights = keys.dots(queries), grad_logits = values.dots(grads);
    recompute_weights(weights, pass.scale, partners, [&](int, int i) { return stats[i].log_sum; });
    grads.add_weighted(grad_v, weights);
    grad_logits.for_each(
        [&](float& grad, int half, int i) { grad = weights.at(half, i) * (grad - stats[i].out_dot_grad); });
    queries.add_weighted(grad_k, grad_logits);
  });
  store_grads<kLevel>(grad_k, pass.scale, tiles.own.first, pass, &Qkv::k, partners);
  store_grads<kLevel>(grad_v, 1, tiles.own.second, pass, &Qkv::v, partners);
}

template <class P, Level kLevel>
void Passes<P, kLevel>::backward(const Launcher& launch, const Backward& pass, int64_t all_heads) {
  with_tile_width(pass.layout.dim, [&](auto width) {
    const Grid grid{all_heads * Partners<kLevel, Side::kQueries>::tiles(pass.layout), kTileThreads,
                    sizeof(BackwardTiles<P, width>)};
    launch(key_grads<P, width, kLevel>, grid, pass);
    launch(query_grads<P, width, kLevel>, grid, pass);
  });
}

}  // namespace hk::mra
