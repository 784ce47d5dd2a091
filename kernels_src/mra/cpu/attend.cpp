// The coarse level runs first. Its unnormalised results are where the online softmax of the fine level starts.
#include <cfloat>
#include <cmath>

#include "levels.h"

namespace hk::mra {
namespace {

using namespace cpu;

Softmax start_softmax(float top = -FLT_MAX, float sum = 0) {
  Softmax softmax;
  std::fill_n(softmax.tops, kBlock, top);
  std::fill_n(softmax.sums, kBlock, sum);
  return softmax;
}

// Adds the keys that query block a meets to its softmax, and their weighted values to `out`.
template <class Level, class Inputs>
void add_keys(const Level& level, const Inputs& inputs, int64_t a, float scale, Softmax& softmax, Rows& out) {
  const Block q = level.block(inputs.q, 0), k = level.block(inputs.k, 0), v = level.block(inputs.v, 0);
  for_each_meeting(level, a, OnLanes::kQueries, [&](const Meeting& meeting) {
    Scores weights;
    float keep[kBlock];
    find_scores(weights, meeting, k, q, scale);
    weigh(weights, meeting, softmax, keep);
    scale_rows(out, v.dim, keep);
    add_weighted(out, meeting, weights, v);
  });
}

}  // namespace

void attend(Context& context, const Attention& attention, const Heads& out, const Normalizers& normalizers) {
  const Sizes& sizes = attention.sizes;
  const int64_t blocks = sizes.blocks(), dim = sizes.dim, all_blocks = sizes.all_heads() * blocks;
  const Means means(sizes, attention.summary.means);
  float *coarse_sums = nullptr, *coarse_out = nullptr;
  if (attention.full) {
    coarse_sums = context.scratch<float>(all_blocks);
    coarse_out = context.scratch<float>(all_blocks * dim);
    for_each_part(sizes, sizes.words(), 2 * sizes.words(), [&](int64_t head, int64_t a) {
      const Coarse coarse(Fine(attention, head));
      Softmax softmax = start_softmax();
      Rows values;
      broadcast(values, dim);
      add_keys(coarse, means, a, attention.scale, softmax, values);
      store(coarse.block(coarse_out, a), values);
      std::copy_n(softmax.tops, coarse.rows(a), normalizers.peaks + head * blocks + a * kBlock);
      std::copy_n(softmax.sums, coarse.rows(a), coarse_sums + head * blocks + a * kBlock);
    });
  }

  prefer_huge_pages(sizes, attention.dtype, out);
  for_each_part(sizes, blocks, 8, [&](int64_t head, int64_t a) {
    const Fine fine(attention, head);
    const int64_t row = head * blocks + a;
    const bool has_tiles = fine.any_partner(a, [](int64_t) { return true; });
    const bool has_coarse = attention.full && fine.any_block([&](int64_t b) { return !fine.meet(a, b); });
    const bool lost = !has_tiles && fine.present(a) && is_spoilt(fine, means);
    const bool nan = lost || fine.any_partner(a, [&](int64_t b) { return is_spoilt(fine, means.k, b); });
    if (!has_coarse) normalizers.peaks[row] = kNoPeak;
    if (lost) normalizers.peaks[row] = NAN;

    Softmax softmax = has_coarse ? start_softmax(normalizers.peaks[row], coarse_sums[row]) : start_softmax();
    Rows values;
    broadcast(values, dim, has_coarse ? coarse_out + row * dim : nullptr);
    add_keys(fine, attention.inputs, a, attention.scale, softmax, values);

    const float extra = nan ? NAN : has_coarse || !has_tiles ? kEpsilon : 0;
    float inverses[kBlock];
    for (int i = 0; i < kBlock; ++i) {
      inverses[i] = 1 / (softmax.sums[i] + extra);
      normalizers.log_sums[row * kBlock + i] = softmax.tops[i] + std::log(softmax.sums[i] + extra);
    }
    scale_rows(values, dim, inverses);
    store(fine.block(out, a), values);
  });
}

}  // namespace hk::mra
