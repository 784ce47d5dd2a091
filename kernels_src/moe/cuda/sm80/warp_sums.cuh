// A warp's part of a tile, and how it leaves the registers.
#pragma once

#include "stage.cuh"

namespace hk::moe::sm80 {

// A warp has kWarpCols columns, in groups of 16 rows. Where that makes two rows of warps, they take the tile's groups
// in turn. A scheduler has a warp of each, so a short tile is still shared evenly.
template <int kWarpCols>
struct WarpSums {
  static constexpr int kCols = kWarpCols, kWarpsAcross = kTileCols / kCols, kWarpsDown = kWarps / kWarpsAcross;
  static constexpr int kGroups = kTileRows / 16 / kWarpsDown;
  float values[kGroups][kCols / 8][4];

  static __device__ __forceinline__ int groups_of(int tile_groups) {
    return (tile_groups + kWarpsDown - 1 - warp_index() / kWarpsAcross % kWarpsDown) / kWarpsDown;
  }
  static __device__ __forceinline__ int first_row(int group) {
    return (kWarpsDown * group + warp_index() / kWarpsAcross) * 16;
  }
  static __device__ __forceinline__ int first_col() { return warp_index() % kWarpsAcross * kCols; }

  // Rounds the sums and writes them to the `rows` by `cols` values from `tile` on. They pass through `scratch`.
  template <class T>
  __device__ __forceinline__ void store(char* scratch, T* tile, int rows, int cols, int64_t stride) const {
    constexpr int kVectors = kCols / kVectorSize, kRowsAtOnce = kWarpSize / kVectors;
    const unsigned lane = lane_index();
    const int col = first_col() + lane % kVectors * kVectorSize;
    repeat<kGroups>([&](int group) {
      if (first_row(group) >= rows) return;
      char* lines = scratch + group % 2 * 16 * kSwizzleBytes;
      repeat<kCols / 4>([&](int i) {
        const float* pair = values[group][i / 2] + i % 2 * 2;
        *reinterpret_cast<uint32_t*>(lines + swizzled(i % 2 * 8 + lane / 4, i / 2) + lane % 4 * 4) =
            pack<T>(pair[0], pair[1]);
      });
      __syncwarp();
      repeat<16 / kRowsAtOnce>([&](int i) {
        const int line = kRowsAtOnce * i + lane / kVectors, row = first_row(group) + line;
        const uint4 vector = load_vector(lines + swizzled(line, lane % kVectors));
        if (row < rows && col < cols) store_vector(tile + row * stride + col, vector);
      });
    });
  }

  // Puts one group in `scratch`, where any lane can read any of its sums.
  __device__ __forceinline__ void share(char* scratch, int group) const {
    const unsigned lane = lane_index();
    __syncwarp();
    repeat<kGroups>([&](int known) {
      if (known != group) return;
      repeat<kCols / 4>([&](int i) {
        const float* pair = values[known][i / 2] + i % 2 * 2;
        *reinterpret_cast<float2*>(address(scratch, i % 2 * 8 + lane / 4, i / 2 * 8 + lane % 4 * 2)) = {pair[0],
                                                                                                        pair[1]};
      });
    });
    __syncwarp();
  }

  // Eight of those, from a column that is a multiple of 8.
  static __device__ __forceinline__ Floats shared_at(char* scratch, int row, int col) {
    const float4 low = *reinterpret_cast<const float4*>(address(scratch, row, col));
    const float4 high = *reinterpret_cast<const float4*>(address(scratch, row, col + 4));
    return {{low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w}};
  }

 private:
  // Permuted against bank conflicts.
  static __device__ __forceinline__ float* address(char* scratch, int row, int col) {
    return reinterpret_cast<float*>(scratch) + row * kCols + (col ^ row % 4 * 8 ^ row % 2 * 4);
  }
};

}  // namespace hk::moe::sm80
