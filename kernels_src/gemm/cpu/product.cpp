// A task is one tile of the result. Where a small result has long sums, it is one part of the depth of one tile.
#include <cstring>

#include "common/cpu/parallel.h"
#include "common/cpu/rows.h"
#include "lines.h"
#include "tiles.h"

namespace hk::gemm {
namespace {

// Only the shapes decide this, so that the bits don't depend on the number of threads.
Cut cut_depth(int64_t rows, int64_t cols, int64_t depth) {
  constexpr int64_t kTasksWanted = 64, kLeastDepth = 2048, kDepthStep = 256;
  const int64_t tiles = ceil_div(rows, Tile::kMaxRows) * ceil_div(cols, Tile::kMaxCols);
  const int64_t parts = std::max<int64_t>(1, std::min(kTasksWanted / tiles, depth / kLeastDepth));
  return {depth, ceil_div(depth, parts), kDepthStep};
}

struct Tiling {
  Cut rows, cols;

  int64_t tiles() const { return rows.parts * cols.parts; }
};

// Each tile packs its factors anew, so tiles are only as small as balance requires.
Tiling tiling_of(const Matrix& out, int64_t tiles_wanted) {
  constexpr int64_t kLeastSide = 2 * Tile::kColStep;
  int64_t height = Tile::kMaxRows, width = Tile::kMaxCols;
  for (;;) {
    const Tiling tiling{{out.rows, height}, {out.cols, width, Tile::kColStep}};
    if (tiling.tiles() >= tiles_wanted || std::max(height, width) <= kLeastSide) return tiling;
    (height > width ? height : width) /= 2;
  }
}

// `partial` is dense [parts, out.rows, out.cols].
void finish_parts(const float* partial, int64_t parts, const Matrix& out, const Epilogue& epilogue) {
  const Cut cols(out.cols, Tile::kMaxCols);
  const int64_t elements = out.rows * out.cols;
  cpu::parallel_tasks(out.rows * cols.parts, cpu::threads_for(parts * elements), [&](int64_t task, int) {
    const int64_t row = task / cols.parts, first = cols.first(task % cols.parts), count = cols.count(task % cols.parts);
    float sums[Tile::kMaxCols] = {};
    for (int64_t part = 0; part < parts; ++part) {
      cpu::add_row(sums, partial + part * elements + row * out.cols + first, Dtype::kFloat32, count);
    }
    finish(sums, {out.at(row, first), out.dtype, row, first, count}, epilogue);
  });
}

}  // namespace

void product(Context& context, const Matrix& a, const Matrix& b, const Matrix& out, const Epilogue& epilogue) {
  const int threads = threads_for_product(out.rows, out.cols, a.cols);
  const Cut depth = cut_depth(out.rows, out.cols, a.cols);
  const Tiling tiling = tiling_of(out, threads == 1 ? 1 : ceil_div(cpu::kTasksPerThread * threads, depth.parts));
  float* const partial = depth.parts > 1 ? context.scratch<float>(depth.parts * out.rows * out.cols) : nullptr;
  // Streaming sums in another order, and a weight's update must not depend on the number of labels in its run.
  const bool streamed = a.rows <= cpu::kFewRows && a.row_major() && !epilogue.rounding.seed;

  cpu::parallel_tasks(depth.parts * tiling.tiles(), threads, [&](int64_t task, int) {
    const auto& [rows, cols] = tiling;
    const int64_t part = task / tiling.tiles(), down = task % tiling.tiles() / cols.parts, across = task % cols.parts;
    const int64_t first_col = cols.first(across), width = cols.count(across);
    const Matrix left =
        col_range(a.row_range(rows.first(down), rows.count(down)), depth.first(part), depth.count(part));
    const Matrix right = col_range(b.row_range(depth.first(part), depth.count(part)), first_col, width);
    Tile& tile = multiply(left, right, streamed);
    for (int64_t i = 0; i < left.rows; ++i) {
      const int64_t row = rows.first(down) + i;
      if (partial) {
        std::memcpy(partial + (part * out.rows + row) * out.cols + first_col, tile.rows[i], width * sizeof(float));
      } else {
        finish(tile.rows[i], {out.at(row, first_col), out.dtype, row, first_col, width}, epilogue);
      }
    }
  });
  if (partial) finish_parts(partial, depth.parts, out, epilogue);
}

}  // namespace hk::gemm
