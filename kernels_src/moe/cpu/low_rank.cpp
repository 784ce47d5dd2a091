#include "restride.h"
#include "tiles.h"

namespace hk::moe {
namespace {

constexpr int64_t kSide = 32;

void* at(const Array& array, int64_t plane, int64_t line, int64_t place) {
  const auto& strides = array.strides;
  return cpu::element(array.data, array.dtype, plane * strides[0] + line * strides[1] + place * strides[2]);
}

void load_run(float* to, const void* from, Dtype dtype, int64_t stride, int64_t count) {
  if (stride == 1) return cpu::load_row(to, from, dtype, count);
  for (int64_t i = 0; i < count; ++i) cpu::load_row(to + i, cpu::element(from, dtype, i * stride), dtype, 1);
}

void restride_tile(const Restriding& walk, int64_t plane, Span lines, Span places) {
  const Array &from = walk.from, &to = walk.to;
  float tile[kSide][kSide], line[kSide];
  const Span outer = walk.turns ? places : lines, inner = walk.turns ? lines : places;
  for (int64_t i = 0; i < outer.count; ++i) {
    const void* start = at(from, plane, lines.first + (walk.turns ? 0 : i), places.first + (walk.turns ? i : 0));
    load_run(tile[i], start, from.dtype, from.strides[walk.turns ? 1 : 2], inner.count);
  }
  for (int64_t i = 0; i < lines.count; ++i) {
    for (int64_t j = 0; walk.turns && j < places.count; ++j) line[j] = tile[j][i];
    cpu::store_row(at(to, plane, lines.first + i, places.first), to.dtype, walk.turns ? line : tile[i], places.count);
  }
}

}  // namespace

// Nothing is padded on the CPU, so the sizes are equal.
void restride(Context&, const Array& from, const Array& to) {
  const Restriding walk(from, to);
  const int64_t planes = walk.to.sizes[0], lines = walk.to.sizes[1], places = walk.to.sizes[2];
  cpu::parallel_tasks(planes, cpu::threads_for(kSide * planes * lines * places), [&](int64_t plane, int) {
    for (int64_t i = 0; i < ceil_div(lines, kSide); ++i) {
      for (int64_t j = 0; j < ceil_div(places, kSide); ++j) {
        restride_tile(walk, plane, part_of(lines, kSide, i), part_of(places, kSide, j));
      }
    }
  });
}

void shrink(Context&, const Matrix& input, bool gathers, const Weights& a, float scale, const Routing& routing,
            const Matrix& low) {
  const std::vector<int32_t> tokens = gathers ? row_tokens(routing) : std::vector<int32_t>();
  Tiling(routing, a, a.out, Tile::kMaxCols, Tile::kColStep).run([&](const Block& block, Span cols) {
    Tile& tile = cpu::thread_tile();
    project(input, gathers ? tokens.data() : nullptr, a, {}, routing, block, cols, tile);
    for (int64_t i = 0; i < block.rows.count; ++i) {
      for (int64_t j = 0; j < cols.count; ++j) tile.rows[i][j] *= scale;
      cpu::store_row(at(low, block.rows.first + i, cols.first), low.dtype, tile.rows[i], cols.count);
    }
  });
}

}  // namespace hk::moe
