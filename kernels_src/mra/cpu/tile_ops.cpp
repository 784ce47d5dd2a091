// The binding has refused any index out of range.
#include "tile_ops.h"

#include <algorithm>
#include <numeric>
#include <span>

#include "common/cpu/matmul.h"
#include "common/cpu/memory.h"
#include "common/cpu/parallel.h"
#include "mra.h"

namespace hk::mra {
namespace {

using hk::cpu::Factor;

constexpr int64_t kTileSize = kBlock * kBlock;

// Tiles and blocks are counted over all heads.
int64_t query_block(const TileList& list, int64_t tile) {
  return tile / list.tiles * list.query_blocks + list.indices[tile] / list.key_blocks;
}

int64_t key_block(const TileList& list, int64_t tile) {
  return tile / list.tiles * list.key_blocks + list.indices[tile] % list.key_blocks;
}

// The features of a block that is stored as [dim][position].
Factor by_feature(const float* blocks, int64_t block, int64_t dim) { return {blocks + block * dim * kBlock, kBlock}; }

// Calls body(tile, its place in out), where out holds all tiles.
template <class Body>
void write_tiles(const TileList& list, float* out, const Body& body) {
  constexpr int64_t kTilesPerTask = 16;
  const int64_t tiles = list.heads * list.tiles;
  hk::cpu::prefer_huge_pages(out, tiles * kTileSize * sizeof(float));
  const int threads = hk::cpu::threads_for(tiles * kTileSize);
  hk::cpu::parallel_tasks(ceil_div(tiles, kTilesPerTask), threads, [&](int64_t task, int) {
    for (int64_t tile = task * kTilesPerTask; tile < std::min((task + 1) * kTilesPerTask, tiles); ++tile) {
      body(tile, out + tile * kTileSize);
    }
  });
}

// Calls body(query block, its tiles in their order).
template <class Body>
void for_each_query_block(Context& context, const TileList& list, const Body& body) {
  const int64_t rows = list.heads * list.query_blocks, tiles = list.heads * list.tiles;
  int64_t *starts = context.scratch<int64_t>(rows + 1), *sorted = context.scratch<int64_t>(tiles);
  std::fill_n(starts, rows + 1, 0);
  for (int64_t tile = 0; tile < tiles; ++tile) ++starts[query_block(list, tile)];
  std::partial_sum(starts, starts + rows + 1, starts);
  for (int64_t tile = tiles - 1; tile >= 0; --tile) sorted[--starts[query_block(list, tile)]] = tile;
  hk::cpu::parallel_tasks(rows, hk::cpu::threads_for(tiles * kTileSize), [&](int64_t row, int) {
    body(row, std::span<const int64_t>(sorted + starts[row], sorted + starts[row + 1]));
  });
}

}  // namespace

void index_max(Context& context, const TileList& list, const float* values, float* maxima, float* by_tile) {
  for_each_query_block(context, list, [&](int64_t row, std::span<const int64_t> tiles) {
    const int64_t head = row / list.query_blocks;
    for (int i = 0; i < kBlock; ++i) {
      const int64_t offset = (head * kBlock + i - head) * list.tiles;
      float most = tiles.empty() ? kMaxOfNothing : values[offset + tiles[0]];
      for (const int64_t tile : tiles) {
        const float value = values[offset + tile];
        most = value > most || value != value ? value : most;
      }
      maxima[row * kBlock + i] = most;
    }
  });
  // Apart from the above, where threads would share the cache lines of this result.
  hk::cpu::parallel_tasks(list.heads, hk::cpu::threads_for(list.heads * list.tiles * kBlock), [&](int64_t head, int) {
    for (int64_t t = 0; t < list.tiles; ++t) {
      const float* most = maxima + query_block(list, head * list.tiles + t) * kBlock;
      for (int i = 0; i < kBlock; ++i) by_tile[(head * kBlock + i) * list.tiles + t] = most[i];
    }
  });
}

void mm_to_sparse(Context&, const TileList& list, const float* queries, const float* keys, int64_t dim, float* out) {
  write_tiles(list, out, [&](int64_t tile, float* to) {
    const Factor left = by_feature(keys, key_block(list, tile), dim).transposed();
    const Factor right = by_feature(queries, query_block(list, tile), dim).transposed();
    hk::cpu::multiply({left, right, kBlock, kBlock, dim, Dtype::kFloat32}, {to, kBlock});
  });
}

void sparse_dense_mm(Context& context, const TileList& list, const float* sparse, const float* dense, int64_t dim,
                     float* out) {
  for_each_query_block(context, list, [&](int64_t row, std::span<const int64_t> tiles) {
    float* sums = out + row * dim * kBlock;
    std::fill_n(sums, dim * kBlock, 0.f);
    for (const int64_t tile : tiles) {
      const Factor left = by_feature(dense, key_block(list, tile), dim), right{sparse + tile * kTileSize, kBlock, true};
      hk::cpu::multiply({left, right, dim, kBlock, kBlock, Dtype::kFloat32}, {sums, kBlock, true});
    }
  });
}

void reduce_sum(Context& context, const TileList& list, const float* sparse, float* out) {
  for_each_query_block(context, list, [&](int64_t row, std::span<const int64_t> tiles) {
    float sums[kBlock] = {};
    for (const int64_t tile : tiles) {
      float parts[kBlock] = {};
      for (int j = 0; j < kBlock; ++j) {
        for (int i = 0; i < kBlock; ++i) parts[i] += sparse[tile * kTileSize + j * kBlock + i];
      }
      for (int i = 0; i < kBlock; ++i) sums[i] += parts[i];
    }
    std::copy_n(sums, kBlock, out + row * kBlock);
  });
}

void scatter(Context&, const TileList& list, const float* dense, float* out) {
  write_tiles(list, out, [&](int64_t tile, float* to) {
    const float* from = dense + query_block(list, tile) * kBlock;
    for (int j = 0; j < kBlock; ++j) std::copy_n(from, kBlock, to + j * kBlock);
  });
}

}  // namespace hk::mra
