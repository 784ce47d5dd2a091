// The gradient of the weights. An expert's rows are the depth of its product, and a task is one tile of the result.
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

// The largest tiles that keep the busiest expert's tasks well below one thread's share.
TileSize choose_size(int64_t height, int64_t width, int64_t busiest_rows, int64_t all_rows, int threads) {
  constexpr int64_t kTasksPerThread = 4, kStep = Tile::kColStep;
  const int64_t tasks = ceil_div(kTasksPerThread * threads * busiest_rows, std::max<int64_t>(all_rows, 1));
  TileSize size{even_size(height, Tile::kMaxRows, kStep), even_size(width, Tile::kMaxCols, kStep)};
  while (ceil_div(height, size.rows) * ceil_div(width, size.cols) < tasks && std::max(size.rows, size.cols) > kStep) {
    int64_t& longer = size.rows > size.cols ? size.rows : size.cols;
    longer = round_up(longer / 2, kStep);
  }
  return size;
}

}  // namespace

void weight_grad(Context&, const Matrix& by_row, const Matrix& by_token, const Routing& routing, bool token_side_first,
                 void* out) {
  check_dtype(by_row);
  const int64_t height = token_side_first ? by_token.cols : by_row.cols;
  const int64_t width = token_side_first ? by_row.cols : by_token.cols;
  const Matrix grads{out, routing.experts * height, width, by_row.dtype};
  prefer_huge_pages(grads);

  const std::vector<int32_t> tokens = row_tokens(routing), experts = busiest_first(routing);
  const int threads = cpu::threads_for((used_rows(routing) + routing.experts) * height * width);
  const TileSize size = choose_size(height, width, rows_of(routing, experts[0]).count, used_rows(routing), threads);
  const int64_t col_parts = ceil_div(width, size.cols), tiles = ceil_div(height, size.rows) * col_parts;

  cpu::parallel_tasks(routing.experts * tiles, threads, [&](int64_t task, int) {
    const int64_t expert = experts[task / tiles];
    const Span depth = rows_of(routing, expert);
    const Span rows = part_of(height, size.rows, task % tiles / col_parts);
    const Span cols = part_of(width, size.cols, task % col_parts);
    const auto row_side = [&](Span part) { return Factor{at(by_row, depth.first, part.first), by_row.cols, true}; };
    const auto token_side = [&](Span part) {
      return Factor{at(by_token, 0, part.first), by_token.cols, true, tokens.data() + depth.first};
    };
    Tile& tile = cpu::thread_tile();
    if (depth.count > 0) {
      const Factor left = token_side_first ? token_side(rows) : row_side(rows);
      const Factor right = token_side_first ? row_side(cols) : token_side(cols);
      cpu::multiply({left, right, rows.count, cols.count, depth.count, grads.dtype}, tile);
    }
    for (int64_t i = 0; i < rows.count; ++i) {
      void* const to = at(grads, expert * height + rows.first + i, cols.first);
      if (depth.count > 0) {
        cpu::store_row(to, grads.dtype, tile.rows[i], cols.count);
      } else {
        std::memset(to, 0, cols.count * size_of(grads.dtype));
      }
    }
  });
}

}  // namespace hk::moe
