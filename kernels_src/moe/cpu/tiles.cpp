#include "tiles.h"

#include <memory>

#include "common/check.h"

namespace hk::moe {
namespace {

// An expert's layer, from one of its outputs on.
Factor factor_of(const Weights& weights, Dtype dtype, int64_t expert, int first) {
  const bool transposed = weights.transposed();
  if (weights.packed) {
    return {nullptr, 0, transposed, nullptr, {&weights.packed, expert, transposed ? 0 : first, transposed ? first : 0}};
  }
  return {cpu::element(weights.data, dtype, expert * weights.expert_stride + first * weights.out_stride),
          transposed ? weights.in_stride : weights.out_stride, transposed};
}

}  // namespace

float score_of(const Scores& scores, int64_t slot) {
  float score = 1;
  if (scores.data) cpu::load_row(&score, cpu::element(scores.data, scores.dtype, slot), scores.dtype, 1);
  return score;
}

std::vector<int32_t> row_tokens(const Routing& routing) {
  std::vector<int32_t> tokens(routing.row_slot, routing.row_slot + used_rows(routing));
  for (int32_t& token : tokens) token /= static_cast<int32_t>(routing.top_k);
  return tokens;
}

void check_dtype(const Matrix& matrix) {
  HK_CHECK(matrix.dtype != Dtype::kFloat16, "expected bfloat16 or float32 on the CPU, got float16; cast the operands");
}

void project(const Matrix& input, const int32_t* index, const Weights& weights, const Expansion& expansion,
             const Routing& routing, const Block& block, Span cols, Tile& tile) {
  const Dtype dtype = input.dtype;
  const Factor left = index ? Factor{input.data, input.cols, false, index + block.rows.first}
                            : Factor{at(input, block.rows.first, 0), input.cols};
  const Factor right = factor_of(weights, dtype, block.expert, cols.first);
  const cpu::Product product{left, right, block.rows.count, cols.count, weights.in, dtype};
  // The expert's count decides, not the block's, so that the bits don't depend on how threads share the rows.
  if (rows_of(routing, block.expert).count <= cpu::kFewRows) {
    cpu::multiply_few(product, tile);
  } else {
    cpu::multiply(product, tile);
  }
  if (expansion.low.cols > 0) {
    thread_local const std::unique_ptr<Tile> term(new Tile);
    project(expansion.low, nullptr, expansion.b, {}, routing, block, cols, *term);
    for (int64_t row = 0; row < block.rows.count; ++row) {
      cpu::add_row(tile.rows[row], term->rows[row], Dtype::kFloat32, cols.count);
    }
  }
  if (!weights.bias) return;
  const void* bias = cpu::element(weights.bias, dtype, block.expert * weights.out + cols.first);
  for (int64_t row = 0; row < block.rows.count; ++row) cpu::add_row(tile.rows[row], bias, dtype, cols.count);
}

Tiling::Tiling(const Routing& routing, const Weights& weights, int64_t width, int64_t max_cols, int64_t col_step)
    : width_(width), threads_(cpu::threads_for(used_rows(routing) * weights.out * weights.in)) {
  for (int64_t expert = 0; expert < routing.experts; ++expert) {
    const Span rows = rows_of(routing, expert);
    if (rows.count == 0) continue;
    const int64_t size = even_size(rows.count, Tile::kMaxRows);
    for (int64_t row = rows.first; row < rows.end(); row += size) {
      blocks_.push_back({expert, {row, std::min(size, rows.end() - row)}});
    }
  }
  std::sort(blocks_.begin(), blocks_.end(), [](const Block& a, const Block& b) { return a.rows.count > b.rows.count; });

  // Each tile packs its rows anew, so tiles are only as narrow as balance requires. Streamed rows aren't packed.
  // But a stream takes microseconds to reach its speed, and quantised weights make short ones.
  const int64_t tallest = blocks_.empty() ? 0 : blocks_[0].rows.count;
  const int64_t tasks = kTasksPerThread * threads_ * (tallest <= cpu::kFewRows && !weights.packed ? 2 : 1);
  const int64_t parts = parts_for_balance(routing, tallest, tasks);
  cols_ = even_size(width, std::min(max_cols, ceil_div(width, parts)), col_step);
}

}  // namespace hk::moe
