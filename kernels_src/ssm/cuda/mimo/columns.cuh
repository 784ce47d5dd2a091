// Transposed results, [64, the chunk's rows]: their weights and their sums.
#pragma once

#include "chunk.cuh"

namespace hk::ssm::mimo {

using Columns = Sums<kRows>;

// A number for each of the thread's two rows and two ranks.
struct ByRank {
  float values[2][2] = {};

  __device__ __forceinline__ float& at(int half, int i) { return values[half][i % 2]; }

  template <class Function>
  __device__ __forceinline__ void for_each(Function function) {
    repeat<4>([&](int n) { function(values[n / 2][n % 2], n / 2, n % 2); });
  }

  // From [heads, rank, width], or without `has_ranks` from [heads, width]. Absent weights are 1, but 0 for the ranks
  // and the width that don't exist.
  static __device__ __forceinline__ ByRank weights(const float* all, const Chunk& chunk, bool has_ranks = true) {
    ByRank own;
    own.for_each([&](float& weight, int half, int i) {
      const int rank = chunk.rank(Columns::col(i)), col = Columns::row(half);
      const int64_t row = has_ranks ? chunk.head * chunk.ranks + rank : chunk.head;
      if (chunk.known || (rank < chunk.ranks && col < chunk.width))
        weight = chunk.weighted && all ? all[row * chunk.width + col] : 1;
    });
    return own;
  }

  // Sums over the lanes that have the same row and rank. One lane calls use(half, rank, sum) for each.
  template <class Use>
  __device__ __forceinline__ void reduce(const Chunk& chunk, Use use) {
    if (chunk.paired) {
      return repeat<2>([&](int odd) {
        float halves[2] = {values[0][odd], values[1][odd]};
        use(own_lane() / 2 % 2, chunk.rank(Columns::col(odd)), scattered_sum<2>(halves));
      });
    }
    if (chunk.rank_shift == 0) repeat<2>([&](int half) { values[half][0] += values[half][1]; });
    for_each([&](float& sum, int, int) {
      if (chunk.rank_shift <= 1) sum += __shfl_xor_sync(kAllLanes, sum, 1);
      if (chunk.rank_shift <= 2) sum += __shfl_xor_sync(kAllLanes, sum, 2);
    });
    for_each([&](float sum, int half, int i) {
      if (Columns::col(i) < chunk.ranks) use(half, Columns::col(i), sum);
    });
  }
};

// The sums down all 64 columns. They pass through shared memory, with a barrier between put() and at().
struct alignas(16) ColumnSums {
  float by_warp[kWarps][kRows];

  // A warp's sums, of which lane l gets those of the columns 2l and 2l + 1. terms[i] is for Columns::col(i), and with
  // `paired`, the odd ones are zero.
  static __device__ __forceinline__ float2 within_warp(const float (&terms)[kRows / 4], bool paired) {
    const auto sum = [&](int odd) {
      float own[kRows / 8];
      repeat<kRows / 8>([&](int n) { own[n] = terms[2 * n + odd]; });
      return scattered_sum<kLanesPerRow>(own);
    };
    return {sum(0), paired ? 0 : sum(1)};
  }

  __device__ __forceinline__ void put(float2 sums) {
    reinterpret_cast<float2*>(by_warp[warp_in_group()])[own_lane()] = sums;
  }

  __device__ __forceinline__ float at(int col) const {
    return (by_warp[0][col] + by_warp[1][col]) + (by_warp[2][col] + by_warp[3][col]);
  }

  // Left to the last two warps, because the first one may be alone in making the decays.
  __device__ __forceinline__ void store(float* by_row) const {
    if (threadIdx.x >= kThreads - kRows) by_row[threadIdx.x % kRows] = at(threadIdx.x % kRows);
  }
};

}  // namespace hk::ssm::mimo
