// What the two GEMMs on wgmma share: their tiles, and loading the factors.
#pragma once

#include "common/cuda/sm90/gemm.cuh"
#include "cuda/kernels.cuh"

namespace hk::gemm::sm90 {

using namespace hk::sm90;

constexpr int kTileWidth = 128;

// A consumer's sums: two blocks of 64 rows.
using Sums = float[2][kTileWidth / 2];

struct alignas(16) Tile {
  int row, first_col;  // `first_col` is that of the cluster's first block
  int16_t split, splits;
  int steps;

  __device__ __forceinline__ bool valid() const { return steps > 0; }
  __device__ __forceinline__ int col() const { return first_col + cluster_rank() * kTileWidth; }
};

using TileRing = Ring<Tile, kTileWidth>;

// A thread's place among its consumer's sums.
__device__ __forceinline__ int first_row(const Tile& tile, int consumer, int block) {
  return tile.row + (2 * consumer + block) * 64;
}
__device__ __forceinline__ int own_row(int half) { return 16 * warp_in_group() + 8 * half + own_lane() / 4; }

inline CUtensorMap map_of(const void* data, int64_t lines, int64_t length, int64_t stride) {
  return tensor_map(data, {1, lines, length, lines * stride, stride}, 64);
}

inline CUtensorMap map_of(const Factor& factor) {
  return map_of(factor.data, factor.lines, factor.length, factor.stride);
}

inline int cluster_for(int64_t cols) { return cols > kTileWidth ? 2 : 1; }

// The part of a problem for common/cuda/sm90/gemm.cuh that doesn't depend on what becomes of the sums.
struct Factors {
  using Tile = sm90::Tile;
  static constexpr int kMaxWidth = kTileWidth;
  static constexpr std::nullptr_t tile_counter = nullptr;

  CUtensorMap a, b;
  Major major_a, major_b;
  int cluster, col_tiles;
  Extent bounds;
  const Extent* live;

  Factors(const Factor& a, const Factor& b, int cols, const Extent& bounds, const Extent* live = nullptr)
      : a(map_of(a)),
        b(map_of(b)),
        major_a(a.major),
        major_b(b.major),
        cluster(cluster_for(cols)),
        col_tiles(ceil_div(cols, cluster * kTileWidth)),
        bounds(bounds),
        live(live) {}

  __device__ __forceinline__ bool gathers() const { return false; }
  __device__ __forceinline__ void gather(Gatherer<TileRing>&, const Tile&) const {}
  __device__ __forceinline__ int steps(const Tile& tile) const { return tile.steps; }

  __device__ __forceinline__ auto tile_order() const {
    return [this, extent = live ? *live : bounds](int index, int) -> Tile {
      const int row_tiles = ceil_div(extent.rows, kTileHeight), tiles = row_tiles * col_tiles;
      if (index >= extent.splits * tiles) return {};
      const int split = index / tiles;
      const TilePlace place = place_of(index % tiles, row_tiles, col_tiles);
      return {place.row * kTileHeight, place.col * cluster * kTileWidth, int16_t(split), int16_t(extent.splits),
              ceil_div(extent.steps - split, extent.splits)};
    };
  }

  __device__ __forceinline__ void load(Loader<TileRing>& loader, const Tile& tile, int step) const {
    const int depth = (step * tile.splits + tile.split) * kStepDepth;
    const auto corner = [&](Major major, int row) {
      return major == Major::kDepth ? Corner{0, row, depth} : Corner{0, depth, row};
    };
    loader.load_a(a, kTileWidth * kSwizzleBytes, [&](int block) { return corner(major_a, tile.row + 64 * block); });
    for (int block : {0, 1}) loader.load_b(block * kBlockBytes, b, corner(major_b, tile.col() + 64 * block));
  }
};

}  // namespace hk::gemm::sm90
