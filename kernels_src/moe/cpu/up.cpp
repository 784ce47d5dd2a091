// The two kernels that work beside the gate: the up-projection, and the backward of the down-projection.
#include <numeric>

#include "gate.h"
#include "tiles.h"

namespace hk::moe {
namespace {

void store_pre(const Matrix& matrix, int64_t row, const PreRuns& runs, const PreRow& values) {
  for (int run = 0; run < runs.count; ++run) {
    cpu::store_row(at(matrix, row, runs.first[run]), matrix.dtype, values.runs[run], runs.length);
  }
}

void load_pre(const PreRow& values, const Matrix& matrix, int64_t row, const PreRuns& runs) {
  for (int run = 0; run < runs.count; ++run) {
    cpu::load_row(values.runs[run], at(matrix, row, runs.first[run]), matrix.dtype, runs.length);
  }
}

// The most columns of the activation whose pre-activations fit the rows of a tile.
int64_t max_cols(const Gate& gate) { return gate.gating == Gating::kInterleaved ? Tile::kMaxCols / 2 : Tile::kMaxCols; }

}  // namespace

void up(Context& context, const Matrix& hidden, const Weights& weights, const Routing& routing, const Gate& gate,
        const Matrix& act, const Matrix& pre) {
  check_dtype(hidden);
  prefer_huge_pages(act);
  prefer_huge_pages(pre);
  const std::vector<int32_t> tokens = row_tokens(routing);
  const Expansion expansion = expansion_of(context, hidden, true, weights, routing);
  Tiling(routing, weights, act.cols, max_cols(gate), Tile::kColStep).run([&](const Block& block, Span cols) {
    Tile* const tiles[2] = {&cpu::thread_tile(0), &cpu::thread_tile(1)};
    const PreRuns runs(gate, act.cols, cols.first, cols.count);
    for (int run = 0; run < runs.count; ++run) {
      project(hidden, tokens.data(), weights, expansion, routing, block, {runs.first[run], runs.length}, *tiles[run]);
    }
    for (int64_t i = 0; i < block.rows.count; ++i) {
      const int64_t row = block.rows.first + i;
      const PreRow values{{tiles[0]->rows[i], tiles[1]->rows[i]}};
      if (pre.data) store_pre(pre, row, runs, values);
      apply_gate(gate, values, cols.count, values.runs[0]);
      cpu::store_row(at(act, row, cols.first), act.dtype, values.runs[0], cols.count);
    }
  });
}

void down_backward(Context& context, const Matrix& grad_out, const Weights& weights, const Matrix& pre,
                   const Routing& routing, const Scores& scores, const Gate& gate, const Matrix& grad_pre,
                   const Matrix& scaled_act, float* grad_scores) {
  check_dtype(grad_out);
  prefer_huge_pages(grad_pre);
  prefer_huge_pages(scaled_act);
  const std::vector<int32_t> tokens = row_tokens(routing);
  // A row's dot product is kept in parts of a fixed width, so that its bits don't depend on the width of the tiles.
  const int64_t width = weights.out, dots_per_row = ceil_div(width, kDotCols);
  float* const dots = context.scratch<float>(routing.rows() * dots_per_row);

  const Expansion expansion = expansion_of(context, grad_out, true, weights, routing);
  Tiling(routing, weights, width, max_cols(gate), kDotCols).run([&](const Block& block, Span cols) {
    Tile &grads = cpu::thread_tile(0), &spare = cpu::thread_tile(1);
    project(grad_out, tokens.data(), weights, expansion, routing, block, cols, grads);
    const PreRuns runs(gate, width, cols.first, cols.count);
    const PreRow values{{spare.rows[0], spare.rows[1]}};
    for (int64_t i = 0; i < block.rows.count; ++i) {
      const int64_t row = block.rows.first + i;
      load_pre(values, pre, row, runs);
      gate_backward(gate, values, cols.count, score_of(scores, routing.row_slot[row]), grads.rows[i],
                    dots + row * dots_per_row + cols.first / kDotCols);
      store_pre(grad_pre, row, runs, values);
      cpu::store_row(at(scaled_act, row, cols.first), scaled_act.dtype, grads.rows[i], cols.count);
    }
  });

  for (int64_t slot = 0; slot < routing.slots(); ++slot) {
    const int64_t row = routing.slot_row[slot];
    grad_scores[slot] = row < 0 ? 0 : std::accumulate(dots + row * dots_per_row, dots + (row + 1) * dots_per_row, 0.f);
  }
}

}  // namespace hk::moe
