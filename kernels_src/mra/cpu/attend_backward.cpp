// Each level is swept twice, by query block and by key block, so that every gradient has one writer.
//
// The coarse weights of a block reach its query i through the factor exp(peak - log_sum[i]). Summing the queries'
// gradients and deltas by that factor makes the coarse level an attention whose log_sums are the peaks.
#include <array>
#include <cmath>

#include "levels.h"

namespace hk::mra {
namespace {

using namespace cpu;

constexpr auto kNans = [] {
  std::array<float, kMaxDim> nans{};
  nans.fill(NAN);
  return nans;
}();

// What a level's gradients are made from.
template <class Level, class Inputs, class Tensor>
struct Sweep {
  Level level;
  Inputs inputs;
  Tensor grad_out;
  QueryTerms terms;
  float scale;

  void add_query_grads(int64_t a, Rows& grad_q) const {
    const Block q = head(inputs.q), k = head(inputs.k), v = head(inputs.v), upstream = head(grad_out);
    for_each_meeting(level, a, OnLanes::kQueries, [&](const Meeting& meeting) {
      Scores shares, grads;
      find_scores(grads, meeting, v, upstream);
      find_scores(shares, meeting, k, q, scale);
      weigh_backward(shares, grads, meeting, terms, scale);
      add_weighted(grad_q, meeting, grads, k);
    });
  }

  void add_key_grads(int64_t b, Rows& grad_k, Rows& grad_v) const {
    const Block q = head(inputs.q), k = head(inputs.k), v = head(inputs.v), upstream = head(grad_out);
    for_each_meeting(level, b, OnLanes::kKeys, [&](const Meeting& meeting) {
      Scores shares, grads;
      find_scores(shares, meeting, q, k, scale);
      find_scores(grads, meeting, upstream, v);
      weigh_backward(shares, grads, meeting, terms, scale);
      add_weighted(grad_v, meeting, shares, upstream);
      add_weighted(grad_k, meeting, grads, q);
    });
  }

  Block head(const Tensor& tensor) const { return level.block(tensor, 0); }

  // Writes the gradients of one block. They start from `factor` times a row each, or from zero for a null row.
  void write_grads(int64_t block, const Inputs& grads, const float* q_row = nullptr, const float* k_row = nullptr,
                   const float* v_row = nullptr, float factor = 1) const {
    const int64_t dim = level.sizes.dim;
    Rows first, second;
    broadcast(first, dim, q_row, factor);
    add_query_grads(block, first);
    store(level.block(grads.q, block), first);
    broadcast(first, dim, k_row, factor);
    broadcast(second, dim, v_row, factor);
    add_key_grads(block, first, second);
    store(level.block(grads.k, block), first);
    store(level.block(grads.v, block), second);
  }
};

}  // namespace

void attend_backward(Context& context, const Attention& attention, const Heads& out, const Normalizers& normalizers,
                     const Heads& grad_out, const Qkv& grads) {
  const Sizes& sizes = attention.sizes;
  const int64_t blocks = sizes.blocks(), dim = sizes.dim, all_blocks = sizes.all_heads() * blocks;
  const bool full = attention.full;
  float* deltas = context.scratch<float>(all_blocks * kBlock);
  float* coarse_deltas = full ? context.scratch<float>(all_blocks) : nullptr;
  float* coarse_grad_out = full ? context.scratch<float>(all_blocks * dim) : nullptr;
  float* mean_grads = full ? context.scratch<float>(3 * all_blocks * dim) : nullptr;

  for_each_part(sizes, blocks, 2, [&](int64_t head, int64_t a) {
    const Fine fine(attention, head);
    const int64_t row = head * blocks + a;
    Rows results, upstream;
    load(results, fine.block(out, a));
    load(upstream, fine.block(grad_out, a));
    dot_rows(deltas + row * kBlock, results, upstream, dim);
    if (!full) return;
    float factors[kBlock], delta = 0;
    for (int i = 0; i < kBlock; ++i) {
      const int64_t at = row * kBlock + i;
      factors[i] = fine.present(a) >> i & 1 ? std::exp(normalizers.peaks[row] - normalizers.log_sums[at]) : 0;
      delta += factors[i] * deltas[at];
    }
    coarse_deltas[row] = delta;
    sum_rows(coarse_grad_out + row * dim, upstream, dim, factors);
  });

  if (full) {
    for_each_part(sizes, sizes.words(), 7 * sizes.words(), [&](int64_t head, int64_t block) {
      const QueryTerms terms{normalizers.peaks + head * blocks, coarse_deltas + head * blocks};
      const Sweep<Coarse, Means, float*> sweep{Coarse(Fine(attention, head)), Means(sizes, attention.summary.means),
                                               coarse_grad_out, terms, attention.scale};
      sweep.write_grads(block, Means(sizes, mean_grads));
    });
  }

  for (const Heads& grad : {grads.q, grads.k, grads.v}) prefer_huge_pages(sizes, attention.dtype, grad);
  for_each_part(sizes, blocks, 28, [&](int64_t head, int64_t block) {
    const Fine fine(attention, head);
    const int64_t first = head * blocks * kBlock;
    const QueryTerms terms{normalizers.log_sums + first, deltas + first};
    const Sweep<Fine, Qkv, Heads> sweep{fine, attention.inputs, grad_out, terms, attention.scale};
    if (!full) {
      // No coarse term takes a lost row's NaN to the other blocks.
      const bool any_lost = fine.any_block([&](int64_t a) { return std::isnan(normalizers.peaks[head * blocks + a]); });
      const float* row = any_lost ? kNans.data() : nullptr;
      return sweep.write_grads(block, grads, row, row, row);
    }
    const Means rows(sizes, mean_grads + (head * blocks + block) * dim);
    sweep.write_grads(block, grads, rows.q, rows.k, rows.v, 1 / mean_divisor(fine.present(block)));
  });
}

}  // namespace hk::mra
