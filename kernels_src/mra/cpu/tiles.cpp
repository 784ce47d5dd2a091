#include "tiles.h"

#include <array>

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

}  // namespace

void load(Rows& to, const Block& from) { HK_SIMD_CALL(load_rows(to, from)); }
void load(Panel& to, const Block& from) { HK_SIMD_CALL(load_panel(to, from)); }
void store(const Block& to, const Panel& from) { HK_SIMD_CALL(store_panel(to, from)); }

void set_product(float* out, const Factor& left, const float* right, float scale) {
  HK_SIMD_CALL(product<false>(out, left, right, scale, nullptr));
}

void add_product(float* out, const Factor& left, const float* right, float scale, const float* keep) {
  HK_SIMD_CALL(product<true>(out, left, right, scale, keep));
}

void sum_rows(float* sums, const Rows& rows, int64_t dim, const float* weights) {
  HK_SIMD_CALL(sum_rows(sums, rows, dim, weights ? weights : kOnes.data()));
}

void dot_rows(float* dots, const Rows& a, const Rows& b, int64_t dim) { HK_SIMD_CALL(dot_rows(dots, a, b, dim)); }

void weigh(Square& logits, const Pairs& pairs, uint32_t present, Softmax& softmax, float* keep) {
  HK_SIMD_CALL(weigh(logits, pairs, present, softmax, keep));
}

void weigh_backward(Square& logits, Square& grads, const Pairs& pairs, const QueryTerms& terms, OnLanes on_lanes) {
  if (on_lanes == OnLanes::kQueries) {
    HK_SIMD_CALL(weigh_backward<true>(logits, grads, pairs, terms));
  } else {
    HK_SIMD_CALL(weigh_backward<false>(logits, grads, pairs, terms));
  }
}

}  // namespace hk::mra::cpu
