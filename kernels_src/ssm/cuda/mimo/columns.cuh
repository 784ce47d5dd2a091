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
      if (rank < chunk.ranks && col < chunk.width) weight = all ? all[row * chunk.width + col] : 1;
    });
    return own;
  }

  // Sums over the lanes that have the same row and rank. One lane calls use(half, rank, sum) for each.
  template <class Use>
  __device__ __forceinline__ void reduce(const Chunk& chunk, Use use) {
    if (chunk.usual) {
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
  float by_warp[kRows][kWarps];

  // terms[i] is for Columns::col(i). With `paired`, the odd ones are zero. factor(col) scales a sum.
  template <class Factor>
  __device__ __forceinline__ void put(const float (&terms)[kRows / 4], bool paired, Factor factor) {
    repeat<2>([&](int odd) {
      float own[kRows / 8];
      repeat<kRows / 8>([&](int n) { own[n] = terms[2 * n + odd]; });
      const int col = 2 * own_lane() + odd;
      by_warp[col][warp_in_group()] = odd && paired ? 0 : scattered_sum<kLanesPerRow>(own) * factor(col);
    });
  }

  __device__ __forceinline__ void put(const float (&terms)[kRows / 4], bool paired = false) {
    put(terms, paired, [](int) { return 1.0f; });
  }

  __device__ __forceinline__ float at(int col) const {
    const float4 parts = *reinterpret_cast<const float4*>(by_warp[col]);
    return (parts.x + parts.y) + (parts.z + parts.w);
  }

  // Left to the last two warps, because the first one makes the decays.
  __device__ __forceinline__ void store(float* by_row) const {
    if (threadIdx.x >= kThreads - kRows) by_row[threadIdx.x % kRows] = at(threadIdx.x % kRows);
  }
};

}  // namespace hk::ssm::mimo
