// A chunk's operands on their way into shared memory.
//
// Outside the products, a thread has eight columns of four consecutive rows, so that the ranks of a token meet in
// it. It rewrites only what it has copied itself, which needs no barrier. In q, k and U, the two columns that an
// angle turns are j and 64 + j, whatever the pairing.
#pragma once

#include "common/cuda/warpgroup.cuh"
#include "kernels.cuh"

namespace hk::ssm::mimo {

using warpgroup::kThreads;
using warpgroup::Operand;
using warpgroup::Staging;
using warpgroup::Tile;

constexpr int kOwnRows = 4, kLanesPerTileRow = 8;

__device__ __forceinline__ int own_row(int i) { return threadIdx.x / kLanesPerTileRow * kOwnRows + i; }
__device__ __forceinline__ int own_col() { return threadIdx.x % kLanesPerTileRow * kVectorSize; }

// Keeps what is computed from the value inside its loop. Hoisted, it would take more registers than there are.
__device__ __forceinline__ int opaque(int value) {
  asm volatile("" : "+r"(value));
  return value;
}

template <class Function>
__device__ __forceinline__ void for_own_rows(Function function) {
#pragma unroll
  for (int i = 0; i < kOwnRows; ++i) function(i);
}

__device__ __forceinline__ Floats load_floats(const float* source) {
  const float4 low = reinterpret_cast<const float4*>(source)[0], high = reinterpret_cast<const float4*>(source)[1];
  return {{low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w}};
}

__device__ __forceinline__ void store_floats(float* target, const Floats& f) {
  reinterpret_cast<float4*>(target)[0] = {f[0], f[1], f[2], f[3]};
  reinterpret_cast<float4*>(target)[1] = {f[4], f[5], f[6], f[7]};
}

__device__ __forceinline__ void prefetch(const void* address) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
}

// Calls function(j) for each of eight columns, and collects the results.
template <class Function>
__device__ __forceinline__ Floats each(Function function) {
  Floats result;
#pragma unroll
  for (int j = 0; j < kVectorSize; ++j) result[j] = function(j);
  return result;
}

// How rows map to tokens and columns to angles. Each kernel is compiled a second time for Mamba-3's MIMO models,
// where knowing these saves about a third of its instructions.
struct Form {
  int rank_shift;
  bool adjacent;

  static bool is_usual(const Problem& problem) { return problem.rank_shift == 2 && !problem.adjacent; }

  template <bool kUsual>
  static __device__ __forceinline__ Form of(const Problem& problem) {
    return kUsual ? Form{2, false} : Form{problem.rank_shift, problem.adjacent};
  }
};

// One chunk of one head.
struct Chunk : Form {
  const Problem& problem;
  int sample, head, index;

  __device__ __forceinline__ int rank_mask() const { return (1 << rank_shift) - 1; }
  __device__ __forceinline__ int token_of_row(int row) const { return (index * kRows + row) >> rank_shift; }
  __device__ __forceinline__ int token(int i) const { return token_of_row(own_row(0)) + (i >> rank_shift); }
  __device__ __forceinline__ int rank(int i) const { return (own_row(0) & rank_mask()) + (i & rank_mask()); }
  __device__ __forceinline__ bool has_token(int i) const { return token(i) < problem.length; }
  __device__ __forceinline__ bool has_row(int i) const { return has_token(i) && rank(i) < problem.rank; }
  __device__ __forceinline__ bool has_width() const { return own_col() < problem.width; }
  __device__ __forceinline__ bool has_states() const { return 2 * own_col() < problem.states; }
  __device__ __forceinline__ bool has_angles() const { return own_col() < problem.angles; }

  // Whether this is the thread's first row of a token, and whether its last.
  __device__ __forceinline__ bool begins_token(int i) const { return (i & rank_mask()) == 0; }
  __device__ __forceinline__ bool ends_token(int i) const { return i == kOwnRows - 1 || begins_token(i + 1); }

  // A token's place in a dense [batch, length, heads].
  __device__ __forceinline__ int64_t dense(int token) const {
    return (int64_t(sample) * problem.length + token) * problem.heads + head;
  }

  template <class T>
  __device__ __forceinline__ const T* row(const Rows& rows, int i, int head_or_group) const {
    return static_cast<const T*>(rows.data) + (sample * rows.batch_stride + head_or_group * rows.head_stride) +
           token(i) * rows.token_stride + rank(i) * rows.rank_stride;
  }

  // Where in a row of b or c the thread's first or second eight columns are.
  __device__ __forceinline__ int state_col(int part) const {
    return adjacent ? 2 * own_col() + part * kVectorSize : own_col() + part * problem.states / 2;
  }

  // The thread's columns of a weight [heads, rank, width]. Rows and columns that don't exist get another's.
  __device__ __forceinline__ Floats weight(const float* weights, int i) const {
    if (!weights) return each([](int) { return 1.0f; });
    const int row = head * problem.rank + min(rank(i), problem.rank - 1);
    return load_floats(weights + int64_t(row) * problem.width + (has_width() ? own_col() : 0));
  }
};

// Starts copying b or c. What doesn't exist becomes zero, here and below.
template <class T>
__device__ __forceinline__ void copy_vectors(Tile<kStates>& tile, const Rows& rows, const Chunk& chunk, int group) {
  for_own_rows([&](int i) {
    for (int part : {0, 1}) {
      copy_async(shared_address(&tile.vector(own_row(i), own_col() + 64 * part)),
                 chunk.row<T>(rows, i, group) + chunk.state_col(part), chunk.has_row(i) && chunk.has_states());
    }
  });
}

template <class T>
__device__ __forceinline__ void copy_values(Tile<kWidth>& tile, const Rows& rows, const Chunk& chunk) {
  for_own_rows([&](int i) {
    copy_async(shared_address(&tile.vector(own_row(i), own_col())), chunk.row<T>(rows, i, chunk.head) + own_col(),
               chunk.has_row(i) && chunk.has_width());
  });
}

// Turns copies of x into v.
template <class T>
__device__ __forceinline__ void project_values(Tile<kWidth>& tile, const Chunk& chunk) {
  if (!chunk.problem.per_head.w_x) return;
  for_own_rows([&](int i) {
    uint4& vector = tile.vector(own_row(i), own_col());
    const Floats x = widen<T>(vector), weight = chunk.weight(chunk.problem.per_head.w_x, i);
    vector = narrow<T>(each([&](int j) { return x[j] * weight[j]; }));
  });
}

// The thread's columns of x, z or y's gradient, which its rows of one token share. Loads start at construction.
template <class T>
class TokenVectors {
 public:
  __device__ __forceinline__ TokenVectors(const Rows& rows, const Chunk& chunk) : chunk_(chunk) {
    for_own_rows([&](int i) {
      const bool wanted = rows.data && chunk.begins_token(i) && chunk.has_token(i) && chunk.has_width();
      raw_[i] = wanted ? load_once(chunk.row<T>(rows, i, chunk.head) + own_col()) : uint4{};
    });
  }

  // Rows are asked for in order.
  __device__ __forceinline__ const Floats& operator[](int i) {
    if (chunk_.begins_token(i)) current_ = widen<T>(raw_[i]);
    return current_;
  }

 private:
  const Chunk& chunk_;
  uint4 raw_[kOwnRows];
  Floats current_;
};

// Sums the thread's rows over the ranks of each token. Rows are added in order, by whole warps.
class RankSum {
 public:
  // At the end of a token, one thread calls use(sum).
  template <class Use>
  __device__ __forceinline__ void add(const Chunk& chunk, int i, const Floats& row, Use use) {
    sum_ = chunk.begins_token(i) ? row : each([&](int j) { return sum_[j] + row[j]; });
    if (!chunk.ends_token(i)) return;
    if (i == kOwnRows - 1 && chunk.rank_mask() >= kOwnRows) {
      for (float& value : sum_.values) value += __shfl_xor_sync(kAllLanes, value, kLanesPerTileRow);
    }
    if (chunk.rank(0) == 0 && chunk.has_token(i)) use(sum_);
  }

 private:
  Floats sum_;
};

// Calls use(rank, sum) with the sums over a chunk's tokens of one column.
template <class Staged, class Use>
__device__ __forceinline__ void sum_over_tokens(Staged& staging, const Chunk& chunk, int col, Use use) {
  float sums[kMaxRank] = {};
#pragma unroll
  for (int row = 0; row < kRows; ++row) sums[row % kMaxRank] += staging.at(row, col);
#pragma unroll
  for (int shift = 2; shift >= 0; --shift) {
#pragma unroll
    for (int r = 0; r < 1 << shift; ++r) sums[r] += chunk.rank_shift <= shift ? sums[r + (1 << shift)] : 0;
  }
#pragma unroll
  for (int r = 0; r < kMaxRank; ++r) {
    if (r <= chunk.rank_mask() && r < chunk.problem.rank) use(r, sums[r]);
  }
}

}  // namespace hk::ssm::mimo
