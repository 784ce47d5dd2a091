// The results of tensor-core products, as they lie in registers.
#pragma once

#include "common/cuda/numeric.cuh"

namespace hk {

constexpr int kLanesPerRow = 4;

// A thread's share of a warp's sums[16, kCols]: two rows, and in them two adjacent columns of every eight.
template <int kCols>
struct Sums {
  float values[kCols / 8][4] = {};

  static __device__ __forceinline__ int row(int half) {
    return threadIdx.x / kWarpSize * 16 + half * 8 + own_lane() / 4;
  }
  static __device__ __forceinline__ int col(int i) { return i / 2 * 8 + threadIdx.x % 4 * 2 + i % 2; }
  static __device__ __forceinline__ bool has_col(uint32_t bits, int i) {
    return bits >> col(0) & 1u << (i / 2 * 8 + i % 2);
  }
  __device__ __forceinline__ float& at(int half, int i) { return values[i / 2][2 * half + i % 2]; }

  // Calls function(value, half, i) for the value in row(half) and col(i).
  template <class Function>
  __device__ __forceinline__ void for_each(Function function) {
#pragma unroll
    for (int i = 0; i < kCols / 4; ++i) {
      function(at(0, i), 0, i);
      function(at(1, i), 1, i);
    }
  }
};

}  // namespace hk
