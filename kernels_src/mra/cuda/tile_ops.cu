// The five ops of tile_ops.h. A block of results belongs to one thread block, which looks up its tiles, so there are
// no atomics. A lane is always a query position.
#include "kernels.cuh"
#include "tile_ops.h"

namespace hk::mra {
namespace {

constexpr int kTileSize = kBlock * kBlock;
constexpr int kWarps = 4, kRowsPerWarp = kBlock / kWarps;

__device__ __forceinline__ int first_row() { return threadIdx.x / kWarpSize * kRowsPerWarp; }

// A tile's two blocks, numbered over all heads, or -1 if its index is out of range.
struct Pair {
  int64_t query = -1, key = -1;

  __device__ __forceinline__ Pair(const TileList& list, int64_t head, int64_t tile) {
    const int64_t index = list.indices[head * list.tiles + tile];
    if (index < 0 || index / list.key_blocks >= list.query_blocks) return;
    query = head * list.query_blocks + index / list.key_blocks;
    key = head * list.key_blocks + index % list.key_blocks;
  }
};

// Calls function(head, tile) for the tiles of a query block, in their order and in whole warps.
template <class Function>
__device__ __forceinline__ void for_each_tile_of(const TileList& list, int64_t query, Function function) {
  const int64_t head = query / list.query_blocks, least = query % list.query_blocks * list.key_blocks;
  const int32_t* indices = list.indices + head * list.tiles;
  for (int64_t first = 0; first < list.tiles; first += kWarpSize) {
    const bool ours =
        first + own_lane() < list.tiles && uint64_t(indices[first + own_lane()] - least) < list.key_blocks;
    for (unsigned lanes = __ballot_sync(kAllLanes, ours); lanes; lanes &= lanes - 1) {
      function(head, first + __ffs(lanes) - 1);
    }
  }
}

// sums[r] += the sum over k of left[k, lane] * right[k, first_row() + r], or right[first_row() + r, k] if transposed.
// Rows have 32 values, and `right` has `rows` of them.
template <bool kTransposed>
__device__ __forceinline__ void add_product(float (&sums)[kRowsPerWarp], const float* left, const float* right,
                                            int rows) {
  __shared__ __align__(16) float staged[kBlock][kBlock + 4];
  __syncthreads();
#pragma unroll
  for (int row = first_row(), i = 0; i < kRowsPerWarp; ++row, ++i) {
    (kTransposed ? staged[own_lane()][row] : staged[row][own_lane()]) =
        row < rows ? right[row * kBlock + own_lane()] : 0;
  }
  __syncthreads();
#pragma unroll
  for (int k = 0; k < kBlock; ++k) {
    const float value = kTransposed || k < rows ? left[k * kBlock + own_lane()] : 0;
#pragma unroll
    for (int r = 0; r < kRowsPerWarp; ++r) sums[r] = fmaf(value, staged[k][first_row() + r], sums[r]);
  }
}

__global__ void tile_products(const TileList list, const float* queries, const float* keys, int64_t dim, float* out) {
  follow_previous_kernel();
  const Pair pair(list, blockIdx.x / list.tiles, blockIdx.x % list.tiles);
  float sums[kRowsPerWarp] = {};
  for (int64_t d = 0; pair.query >= 0 && d < dim; d += kBlock) {
    add_product<false>(sums, queries + (pair.query * dim + d) * kBlock, keys + (pair.key * dim + d) * kBlock,
                       min(dim - d, int64_t(kBlock)));
  }
#pragma unroll
  for (int r = 0; r < kRowsPerWarp; ++r) {
    out[int64_t(blockIdx.x) * kTileSize + (first_row() + r) * kBlock + own_lane()] = sums[r];
  }
}

// A thread block makes 32 features of a query block.
__global__ void row_products(const TileList list, const float* sparse, const float* dense, int64_t dim, float* out) {
  follow_previous_kernel();
  const int64_t parts = ceil_div(dim, kBlock), query = blockIdx.x / parts, d = blockIdx.x % parts * kBlock;
  const int rows = min(dim - d, int64_t(kBlock));
  float sums[kRowsPerWarp] = {};
  for_each_tile_of(list, query, [&](int64_t head, int64_t tile) {
    const float* values = dense + (Pair(list, head, tile).key * dim + d) * kBlock;
    add_product<true>(sums, sparse + (head * list.tiles + tile) * kTileSize, values, rows);
  });
#pragma unroll
  for (int r = 0; r < kRowsPerWarp; ++r) {
    if (first_row() + r < rows) out[(query * dim + d + first_row() + r) * kBlock + own_lane()] = sums[r];
  }
}

__global__ void row_sums(const TileList list, const float* sparse, float* out) {
  follow_previous_kernel();
  float sum = 0;
  for_each_tile_of(list, blockIdx.x, [&](int64_t head, int64_t tile) {
    float tile_sum = 0;
#pragma unroll
    for (int j = 0; j < kBlock; ++j) {
      tile_sum += sparse[(head * list.tiles + tile) * kTileSize + j * kBlock + own_lane()];
    }
    sum += tile_sum;
  });
  out[int64_t(blockIdx.x) * kBlock + own_lane()] = sum;
}

__global__ void row_maxima(const TileList list, const float* values, float* maxima) {
  follow_previous_kernel();
  float max = -INFINITY;
  bool any = false;
  for_each_tile_of(list, blockIdx.x, [&](int64_t head, int64_t tile) {
    max = at_least(max, values[(head * kBlock + own_lane()) * list.tiles + tile]);
    any = true;
  });
  maxima[int64_t(blockIdx.x) * kBlock + own_lane()] = any ? max : kMaxOfNothing;
}

// Here a thread is a tile, since those are adjacent in the result.
__global__ void maxima_by_tile(const TileList list, const float* maxima, float* by_tile) {
  follow_previous_kernel();
  const int64_t number = int64_t(blockIdx.x) * blockDim.x + threadIdx.x, head = number / list.tiles,
                tile = number % list.tiles;
  if (head >= list.heads) return;
  const int64_t query = Pair(list, head, tile).query;
  for (int i = 0; i < kBlock; ++i) {
    by_tile[(head * kBlock + i) * list.tiles + tile] = query < 0 ? 0 : maxima[query * kBlock + i];
  }
}

__global__ void fill_tiles(const TileList list, const float* dense, float* out) {
  follow_previous_kernel();
  const int64_t query = Pair(list, blockIdx.x / list.tiles, blockIdx.x % list.tiles).query;
  const float value = query < 0 ? 0 : dense[query * kBlock + own_lane()];
  for (int i = threadIdx.x; i < kTileSize; i += blockDim.x) out[int64_t(blockIdx.x) * kTileSize + i] = value;
}

}  // namespace

void index_max(Context& context, const TileList& list, const float* values, float* maxima, float* by_tile) {
  const Launcher launch(context);
  launch(row_maxima, {list.heads * list.query_blocks, kWarpSize}, list, values, maxima);
  launch(maxima_by_tile, {ceil_div(list.heads * list.tiles, kWarps * kWarpSize), kWarps * kWarpSize}, list, maxima,
         by_tile);
}

void mm_to_sparse(Context& context, const TileList& list, const float* queries, const float* keys, int64_t dim,
                  float* out) {
  const Launcher launch(context);
  launch(tile_products, {list.heads * list.tiles, kWarps * kWarpSize}, list, queries, keys, dim, out);
}

void sparse_dense_mm(Context& context, const TileList& list, const float* sparse, const float* dense, int64_t dim,
                     float* out) {
  const Launcher launch(context);
  launch(row_products, {list.heads * list.query_blocks * ceil_div(dim, kBlock), kWarps * kWarpSize}, list, sparse,
         dense, dim, out);
}

void reduce_sum(Context& context, const TileList& list, const float* sparse, float* out) {
  const Launcher launch(context);
  launch(row_sums, {list.heads * list.query_blocks, kWarpSize}, list, sparse, out);
}

void scatter(Context& context, const TileList& list, const float* dense, float* out) {
  const Launcher launch(context);
  launch(fill_tiles, {list.heads * list.tiles, kWarps * kWarpSize}, list, dense, out);
}

}  // namespace hk::mra
