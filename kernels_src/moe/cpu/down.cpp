// The down-projection, and the whole layer.
//
// A task owns a rectangle of the output and visits the experts in order. So no row's result is stored, no sum is
// shared between threads, and the load is even however skewed the routing is.
#include <limits>

#include "tiles.h"

namespace hk::moe {
namespace {

struct Rectangle {
  int64_t tokens, cols;
};

int64_t count_active(const Routing& routing) {
  int64_t active = 0;
  for (int64_t expert = 0; expert < routing.experts; ++expert) active += rows_of(routing, expert).count > 0;
  return active;
}

// Narrow rectangles read the rows more often, and short ones the weights. This takes the size that ends soonest.
Rectangle choose_rectangle(const Routing& routing, int64_t width, int threads) {
  constexpr int64_t kMaxSums = 1 << 19;  // 2 MiB a thread
  constexpr int64_t kReadCost = 32;      // of fetching and packing a value, in multiplications
  const int64_t active = count_active(routing);
  Rectangle best{};
  int64_t least_cost = std::numeric_limits<int64_t>::max();
  for (int64_t cols = Tile::kColStep; cols <= Tile::kMaxCols; cols += Tile::kColStep) {
    const int64_t fewest_parts = ceil_div(routing.tokens * cols, kMaxSums);
    for (int64_t parts = fewest_parts; parts <= std::min(fewest_parts + threads, routing.tokens); ++parts) {
      const int64_t rows = ceil_div(used_rows(routing), parts);
      const int64_t waves = ceil_div(parts * ceil_div(width, cols), threads);
      const int64_t cost = waves * (rows * cols + kReadCost * (rows + std::min(active, rows) * cols));
      if (cost < least_cost) least_cost = cost, best = {ceil_div(routing.tokens, parts), cols};
    }
  }
  return best;
}

// An expert's rows are in the order of their tokens.
Span rows_for_tokens(const Routing& routing, int64_t expert, Span tokens) {
  const int32_t* const slots = routing.row_slot;
  const int32_t* const end = slots + routing.offsets[expert + 1];
  const int32_t* const first = std::lower_bound(slots + routing.offsets[expert], end, tokens.first * routing.top_k);
  return {first - slots, std::lower_bound(first, end, tokens.end() * routing.top_k) - first};
}

// sums is dense [tokens, cols].
void sum_experts(const Matrix& act, const Weights& weights, const Expansion& expansion, const Routing& routing,
                 const Scores& scores, Span tokens, Span cols, float* sums) {
  Tile& tile = cpu::thread_tile();
  std::fill_n(sums, tokens.count * cols.count, 0.f);
  for (int64_t expert = 0; expert < routing.experts; ++expert) {
    const Span rows = rows_for_tokens(routing, expert, tokens);
    if (rows.count == 0) continue;
    const int64_t size = even_size(rows.count, Tile::kMaxRows);
    for (int64_t first = rows.first; first < rows.end(); first += size) {
      const Block block{expert, {first, std::min(size, rows.end() - first)}};
      project(act, nullptr, weights, expansion, routing, block, cols, tile);
      for (int64_t i = 0; i < block.rows.count; ++i) {
        const int64_t slot = routing.row_slot[first + i], token = slot / routing.top_k;
        cpu::add_row(sums + (token - tokens.first) * cols.count, tile.rows[i], Dtype::kFloat32, cols.count,
                     score_of(scores, slot));
      }
    }
  }
}

}  // namespace

void down(Context& context, const Matrix& act, const Weights& weights, const Routing& routing, const Scores& scores,
          const Matrix& out) {
  check_dtype(act);
  prefer_huge_pages(out);
  const Expansion expansion = expansion_of(context, act, false, weights, routing);
  const int threads = cpu::threads_for((used_rows(routing) * weights.in + out.rows) * out.cols);
  const Rectangle size = choose_rectangle(routing, out.cols, threads);
  const int64_t col_parts = ceil_div(out.cols, size.cols), tasks = ceil_div(out.rows, size.tokens) * col_parts;
  float* const scratch = context.scratch<float>(std::min<int64_t>(threads, tasks) * size.tokens * size.cols);

  cpu::parallel_tasks(tasks, threads, [&](int64_t task, int thread) {
    const Span tokens = part_of(out.rows, size.tokens, task / col_parts);
    const Span cols = part_of(out.cols, size.cols, task % col_parts);
    float* const sums = scratch + thread * size.tokens * size.cols;
    sum_experts(act, weights, expansion, routing, scores, tokens, cols, sums);
    for (int64_t i = 0; i < tokens.count; ++i) {
      cpu::store_row(at(out, tokens.first + i, cols.first), out.dtype, sums + i * cols.count, cols.count);
    }
  });
}

void experts(Context& context, const Matrix& hidden, const Weights& up_weights, const Weights& down_weights,
             const Choices& choices, const Scores& scores, const Gate& gate, const Matrix& out) {
  const int64_t slots = choices.tokens * choices.top_k, count = up_weights.experts;
  int32_t* const indices = context.scratch<int32_t>(2 * slots + count + 1);
  const Routing routing{indices + 2 * slots, indices, indices + slots, choices.tokens, choices.top_k, count};
  const Matrix act{context.scratch_bytes(slots * down_weights.in * size_of(hidden.dtype)), slots, down_weights.in,
                   hidden.dtype};
  experts_with_pre(context, hidden, up_weights, down_weights, choices, scores, gate, routing, act, Matrix{}, out);
}

void experts_with_pre(Context& context, const Matrix& hidden, const Weights& up_weights, const Weights& down_weights,
                      const Choices& choices, const Scores& scores, const Gate& gate, const Routing& routing,
                      const Matrix& act, const Matrix& pre, const Matrix& out) {
  route(context, choices, routing);
  up(context, hidden, up_weights, routing, gate, act, pre);
  down(context, act, down_weights, routing, scores, out);
}

}  // namespace hk::moe
