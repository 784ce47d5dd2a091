#include "tiles.h"

#include <array>

#include "common/cpu/matmul.h"
#include "common/cpu/simd.h"

namespace hk::mra::cpu {
namespace {
#define HK_SIMD_SOURCE "cpu/tiles_simd.h"
#include "common/cpu/for_each_simd.h"

constexpr auto kOnes = [] {
  std::array<float, kBlock> ones{};
  ones.fill(1);
  return ones;
}();

hk::cpu::Factor gathered(const Block& head, const Positions& positions) {
  return {.data = head.data, .stride = head.row_stride, .index = positions.at};
}

}  // namespace

void load(Rows& to, const Block& from) { HK_SIMD_CALL(load_rows(to, from)); }
void store(const Block& to, const Rows& from) { HK_SIMD_CALL(store_rows(to, from)); }

void scale_rows(Rows& rows, int64_t dim, const float* factors) { HK_SIMD_CALL(scale_rows(rows, dim, factors)); }

void sum_rows(float* sums, const Rows& rows, int64_t dim, const float* weights) {
  HK_SIMD_CALL(sum_rows(sums, rows, dim, weights ? weights : kOnes.data()));
}

void dot_rows(float* dots, const Rows& a, const Rows& b, int64_t dim) { HK_SIMD_CALL(dot_rows(dots, a, b, dim)); }

void find_scores(Scores& scores, const Meeting& meeting, const Block& on_rows, const Block& on_lanes, float scale) {
  const int rows = meeting.rows.count;
  multiply(
      {gathered(on_rows, meeting.rows), gathered(on_lanes, meeting.lanes), rows, kBlock, on_rows.dim, on_rows.dtype},
      hk::cpu::Sums{scores.at[0], kBlock});
  if (scale != 1) HK_SIMD_CALL(scale_scores(scores, rows, scale));
}

void add_weighted(Rows& sums, const Meeting& meeting, const Scores& weights, const Block& on_rows) {
  const hk::cpu::Factor left{.data = weights.at, .stride = kBlock, .depth_major = true, .dtype = Dtype::kFloat32};
  multiply({left, gathered(on_rows, meeting.rows).transposed(), kBlock, on_rows.dim, meeting.rows.count, on_rows.dtype},
           hk::cpu::Sums{sums.at[0], Rows::kStride, true});
}

void weigh(Scores& logits, const Meeting& meeting, Softmax& softmax, float* keep) {
  HK_SIMD_CALL(weigh(logits, meeting, softmax, keep));
}

void weigh_backward(Scores& logits, Scores& grads, const Meeting& meeting, const QueryTerms& terms, float scale) {
  if (meeting.on_lanes == OnLanes::kQueries) {
    HK_SIMD_CALL(weigh_backward<true>(logits, grads, meeting, terms, scale));
  } else {
    HK_SIMD_CALL(weigh_backward<false>(logits, grads, meeting, terms, scale));
  }
}

}  // namespace hk::mra::cpu
