// Which weight rows make the columns of a projection's tile.
#pragma once

#include "stage.cuh"

namespace hk::moe::sm80 {

// With Gating::kHalves, the first half of a warp's columns are gates and the second their up columns.
template <int kWarpCols>
struct Columns {
  static constexpr int kHalf = kWarpCols / 2;
  int first, width;  // within a half
  bool halves;

  __device__ __forceinline__ Columns(const Projection& projection, int column)
      : halves(projection.gate.gating == Gating::kHalves) {
    first = column * (halves ? kTileCols / 2 : kTileCols);
    width = halves ? projection.weights.out / 2 : projection.weights.out;
  }

  __device__ __forceinline__ int in_half(int col) const {
    return first + (halves ? col / kWarpCols * kHalf + col % kHalf : col);
  }
  __device__ __forceinline__ int weight_row(int col) const {
    return in_half(col) + (halves && col & kHalf ? width : 0);
  }

  // The weight rows from this column's to the end of its half.
  __device__ __forceinline__ int left(int col) const { return width - in_half(col); }
};

}  // namespace hk::moe::sm80
