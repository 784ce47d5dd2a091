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
  const float *log_sums, *deltas;  // of this head
  float scale;

  QueryTerms terms(int64_t a) const {
    const int64_t first = a * kBlock, count = std::min<int64_t>(kBlock, level.length() - first);
    QueryTerms terms{};
    std::copy_n(log_sums + first, count, terms.log_sums);
    std::copy_n(deltas + first, count, terms.deltas);
    return terms;
  }

  void add_query_grads(int64_t a, Panel& grad_q) const {
    const int64_t dim = level.sizes.dim;
    const QueryTerms own = terms(a);
    Panel queries, upstream;
    Rows keys, values;
    Square shares, grads;
    load(queries, level.block(inputs.q, a));
    load(upstream, level.block(grad_out, a));
    for (int64_t b = 0; b < level.blocks(); ++b) {
      if (!level.meet(a, b)) continue;
      load(values, level.block(inputs.v, b));
      set_product(grads.at, values.factor(dim), upstream.at);
      load(keys, level.block(inputs.k, b));
      set_product(shares.at, keys.factor(dim), queries.at, scale);
      weigh_backward(shares, grads, level.pairs(a, b, OnLanes::kQueries), own, OnLanes::kQueries);
      add_product(grad_q.at, keys.factor(dim).transposed(), grads.at, scale);
    }
  }

  void add_key_grads(int64_t b, Panel& grad_k, Panel& grad_v) const {
    const int64_t dim = level.sizes.dim;
    Panel keys, values;
    Rows queries, upstream;
    Square shares, grads;
    load(keys, level.block(inputs.k, b));
    load(values, level.block(inputs.v, b));
    for (int64_t a = 0; a < level.blocks(); ++a) {
      if (!level.meet(a, b)) continue;
      load(queries, level.block(inputs.q, a));
      set_product(shares.at, queries.factor(dim), keys.at, scale);
      load(upstream, level.block(grad_out, a));
      set_product(grads.at, upstream.factor(dim), values.at);
      weigh_backward(shares, grads, level.pairs(a, b, OnLanes::kKeys), terms(a), OnLanes::kKeys);
      add_product(grad_v.at, upstream.factor(dim).transposed(), shares.at);
      add_product(grad_k.at, queries.factor(dim).transposed(), grads.at, scale);
    }
  }

  // Writes the gradients of one block. They start from `factor` times a row each, or from zero for a null row.
  void write_grads(int64_t block, const Inputs& grads, const float* q_row = nullptr, const float* k_row = nullptr,
                   const float* v_row = nullptr, float factor = 1) const {
    const int64_t dim = level.sizes.dim;
    Panel first, second;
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
      const Sweep<Coarse, Means, float*> sweep{
          Coarse(Fine(attention, head)),     Means(sizes, attention.summary.means), coarse_grad_out,
          normalizers.peaks + head * blocks, coarse_deltas + head * blocks,         attention.scale};
      sweep.write_grads(block, Means(sizes, mean_grads));
    });
  }

  for (const Heads& grad : {grads.q, grads.k, grads.v}) prefer_huge_pages(sizes, attention.dtype, grad);
  for_each_part(sizes, blocks, 28, [&](int64_t head, int64_t block) {
    const Fine fine(attention, head);
    const int64_t first = head * blocks * kBlock;
    const Sweep<Fine, Qkv, Heads> sweep{fine,           attention.inputs, grad_out, normalizers.log_sums + first,
                                        deltas + first, attention.scale};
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
