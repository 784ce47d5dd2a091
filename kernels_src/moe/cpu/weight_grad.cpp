// The gradient of the weights. An expert's rows are the depth of its product, and a task is a run of tiles of the
// result.
#include <cstring>
#include <numeric>

#include "tiles.h"

namespace hk::moe {
namespace {

// The longest tasks must start first.
std::vector<int32_t> busiest_first(const Routing& routing) {
  std::vector<int32_t> experts(routing.experts);
  std::iota(experts.begin(), experts.end(), 0);
  std::sort(experts.begin(), experts.end(),
            [&](int32_t a, int32_t b) { return rows_of(routing, a).count > rows_of(routing, b).count; });
  return experts;
}

struct TileSize {
  int64_t rows, cols;
};

// The largest tiles of which a matrix has at least `count`.
TileSize choose_size(int64_t height, int64_t width, int64_t count) {
  constexpr int64_t kStep = Tile::kColStep;
  TileSize size{even_size(height, Tile::kMaxRows, kStep), even_size(width, Tile::kMaxCols, kStep)};
  while (ceil_div(height, size.rows) * ceil_div(width, size.cols) < count && std::max(size.rows, size.cols) > kStep) {
    int64_t& longer = size.rows > size.cols ? size.rows : size.cols;
    longer = round_up(longer / 2, kStep);
  }
  return size;
}

struct Gradient {
  const Matrix &by_row, &by_token;
  const int32_t* tokens;  // null if by_token has a row for each row
  bool token_side_first;

  // Writes one tile of an expert's matrix `out`. `depth` is the expert's rows.
  void write(const Matrix& out, Span rows, Span cols, Span depth) const {
    const auto row_side = [&](Span part) { return Factor{at(by_row, depth.first, part.first), by_row.cols, true}; };
    const auto token_side = [&](Span part) {
      if (!tokens) return Factor{at(by_token, depth.first, part.first), by_token.cols, true};
      return Factor{at(by_token, 0, part.first), by_token.cols, true, tokens + depth.first};
    };
    Tile& tile = cpu::thread_tile();
    if (depth.count > 0) {
      const Factor left = token_side_first ? token_side(rows) : row_side(rows);
      const Factor right = token_side_first ? row_side(cols) : token_side(cols);
      cpu::multiply({left, right, rows.count, cols.count, depth.count, by_row.dtype}, tile);
    }
    for (int64_t i = 0; i < rows.count; ++i) {
      void* const to = at(out, rows.first + i, cols.first);
      if (depth.count > 0) {
        cpu::store_row(to, out.dtype, tile.rows[i], cols.count);
      } else {
        std::memset(to, 0, cols.count * size_of(out.dtype));
      }
    }
  }
};

void sum_outer_products(const Matrix& by_row, const Matrix& by_token, bool gathers, const Routing& routing,
                        bool token_side_first, void* out, Dtype dtype) {
  check_dtype(by_row);
  const int64_t height = token_side_first ? by_token.cols : by_row.cols;
  const int64_t width = token_side_first ? by_row.cols : by_token.cols;
  const Matrix all{out, routing.experts * height, width, dtype};
  prefer_huge_pages(all);
  const std::vector<int32_t> tokens = row_tokens(routing), experts = busiest_first(routing);
  const Gradient gradient{by_row, by_token, gathers ? tokens.data() : nullptr, token_side_first};

  // Tasks are as long as balance allows, so that threads seldom wait for the same new page.
  const int threads = cpu::threads_for((used_rows(routing) + routing.experts) * height * width);
  const int64_t parts = parts_for_balance(routing, rows_of(routing, experts[0]).count, kTasksPerThread * threads);
  const TileSize size = choose_size(height, width, parts);
  const int64_t across = ceil_div(width, size.cols), tiles = ceil_div(height, size.rows) * across;

  cpu::parallel_tasks(routing.experts * parts, threads, [&](int64_t task, int) {
    const int64_t expert = experts[task / parts], part = task % parts;
    const Matrix matrix{at(all, expert * height, 0), height, width, all.dtype};
    for (int64_t tile = tiles * part / parts; tile < tiles * (part + 1) / parts; ++tile) {
      gradient.write(matrix, part_of(height, size.rows, tile / across), part_of(width, size.cols, tile % across),
                     rows_of(routing, expert));
    }
  });
}

}  // namespace

void weight_grad(Context&, const Matrix& by_row, const Matrix& by_token, const Routing& routing, bool token_side_first,
                 void* out) {
  sum_outer_products(by_row, by_token, true, routing, token_side_first, out, by_row.dtype);
}

void dense_factor_grad(Context& context, const Matrix& low, const Scores& scores, const Matrix& wide, bool gathers,
                       const Routing& routing, const Array& out) {
  Matrix scored = low;
  if (scores.data) {
    scored.data = context.scratch_bytes(low.rows * low.cols * size_of(low.dtype));
    for (int64_t row = 0; row < used_rows(routing); ++row) {
      float values[kMaxRank];
      std::fill_n(values, low.cols, 0.f);
      cpu::add_row(values, at(low, row, 0), low.dtype, low.cols, score_of(scores, routing.row_slot[row]));
      cpu::store_row(at(scored, row, 0), low.dtype, values, low.cols);
    }
  }
  sum_outer_products(scored, wide, gathers, routing, false, out.data, out.dtype);
}

}  // namespace hk::moe
