// Transposed results, [64, the chunk's rows]: their weights, their sums, and their way to global memory.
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
      const int col = 2 * lane() + odd;
      by_warp[col][warp()] = odd && paired ? 0 : scattered_sum<kLanesPerRow>(own) * factor(col);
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

// Writes a head's transposed results to global memory.
template <class T>
class RowWriter {
 public:
  // Each column goes to the row of its token and rank.
  static __device__ __forceinline__ RowWriter by_row(const Rows& rows, const Chunk& chunk) {
    const int rank = chunk.rank(lane_row());
    return {rows, chunk, false, chunk.token(lane_row()), rank, rank < chunk.ranks};
  }

  // The sum over each token's ranks goes to a dense [batch, length, heads, width].
  static __device__ __forceinline__ RowWriter by_token(void* out, const Chunk& chunk) {
    const Problem& problem = chunk.problem;
    const int64_t token_stride = problem.heads * chunk.width;
    const Rows rows{out, problem.length * token_stride, token_stride, 0, chunk.width};
    return {rows, chunk, chunk.rank_shift > 0, int(lane_row()), 0, lane_row() < chunk.token(16)};
  }

  __device__ __forceinline__ void write(Columns& sums, const Chunk& chunk) const {
    write(Operand<T, kRows>::rounded(sums), chunk);
  }

  __device__ __forceinline__ void write(Operand<T, kRows> columns, const Chunk& chunk) const {
    if (!sums_ranks_) {
      return repeat<kRows / 8>(
          [&](int n) { store(chunk, 8 * n, transposed(columns.pair(0, 2 * n)), transposed(columns.pair(1, 2 * n))); });
    }
    // A product with a matrix of ones and zeros both sums and transposes.
    const auto ones = [&](int first) { return chunk.token(first + lane_col()) == lane_row() ? pack<T>(1, 1) : 0; };
    const uint32_t selector[4] = {ones(0), 0, ones(8), 0};
    repeat<kRows / 16>([&](int slice) {
      float sums[2][4] = {};
      repeat<2>([&](int half) {
        sm80::mma<T>(sums[half], selector, columns.slices[slice][half], columns.slices[slice][half + 2]);
      });
      store(chunk, 16 * slice, pack<T>(sums[0][0], sums[0][1]), pack<T>(sums[1][0], sums[1][1]));
    });
  }

 private:
  __device__ __forceinline__ RowWriter(const Rows& rows, const Chunk& chunk, bool sums_ranks, int token, int rank,
                                       bool active)
      : sums_ranks_(sums_ranks), target_(chunk.cursor<T>(rows, chunk.head, token, rank, col())) {
    repeat<2>([&](int half) {
      ends_[half] = opaque(active && col() + 8 * half < chunk.width ? chunk.problem.length - token : 0);
    });
  }

  static __device__ __forceinline__ int col() { return 16 * warp() + lane_col(); }

  // The thread's share of the rows from `row` on: two values at col(), and two that are eight columns further.
  __device__ __forceinline__ void store(const Chunk& chunk, int row, uint32_t first, uint32_t second) const {
    const int token = chunk.first_token() + chunk.token(row);
    auto* target = reinterpret_cast<uint32_t*>(target_.at(token));
    store_if(token < ends_[0], target, first);
    store_if(token < ends_[1], target + 4, second);
  }

  bool sums_ranks_;
  int ends_[2];
  Cursor<T> target_;
};

}  // namespace hk::ssm::mimo
