// How much each row of a chunk, and each pair of rows, counts.
#pragma once

#include "rows.cuh"

namespace hk::ssm::mimo {

// Which side of a pair a thread block's own rows are. A sweep whose own rows are keys runs in reverse.
enum class Side { kQueries, kKeys };

// The scalars of two rows, in the lanes of the first warp. Loads start at construction.
struct TokenScalars {
  float log_decay[2] = {}, now[2] = {}, later[2] = {};

  __device__ __forceinline__ explicit TokenScalars(const Chunk& chunk) {
    if (threadIdx.x >= kWarpSize) return;
    const PerToken<const float>& all = chunk.problem.per_token;
    for (int i : {0, 1}) {
      const int row = 2 * threadIdx.x + i, token = chunk.token_of_row(row);
      if (token >= chunk.problem.length) continue;
      const int64_t at = chunk.dense(token);
      now[i] = all.now[at], later[i] = all.later[at];
      if ((row & chunk.rank_mask()) == 0) log_decay[i] = all.log_decay[at];
    }
  }
};

// In shared memory.
struct alignas(16) Decays {
  float log_sum[kRows];  // in base 2, from the chunk's start through the row's token
  float now[kRows], later[kRows];
  float from_start[kRows], to_end[kRows];
  float write[kRows];  // later * to_end

  __device__ __forceinline__ void set(const TokenScalars& scalars) {
    if (threadIdx.x >= kWarpSize) return;
    // A decay of 2^-128 comes out as zero, and unlike -infinity it leaves the differences of the sums precise.
    constexpr float kLog2E = 1.44269504f, kLeast = -128;
    const float steps[2] = {at_least(scalars.log_decay[0] * kLog2E, kLeast),
                            at_least(scalars.log_decay[1] * kLog2E, kLeast)};
    const float through = warp_prefix_sum(steps[0] + steps[1]), before = __shfl_up_sync(kAllLanes, through, 1);
    const float sums[2] = {(threadIdx.x ? before : 0) + steps[0], through},
                all = __shfl_sync(kAllLanes, through, kWarpSize - 1);
    for (int i : {0, 1}) {
      const int row = 2 * threadIdx.x + i;
      log_sum[row] = sums[i], now[row] = scalars.now[i], later[row] = scalars.later[i];
      from_start[row] = fast_exp2(sums[i]);
      to_end[row] = fast_exp2(all - sums[i]);
      write[row] = scalars.later[i] * to_end[row];
    }
  }

  __device__ __forceinline__ float log_total() const { return log_sum[kRows - 1]; }
  __device__ __forceinline__ float total() const { return from_start[kRows - 1]; }

  // The factors of a side's rows when they meet the state.
  __device__ __forceinline__ const float* factors(Side side) const {
    return side == Side::kQueries ? from_start : write;
  }

  struct Pair {
    bool same_token;
    float decay;   // from the key to the query; 0 unless the key's token is earlier
    float weight;  // its entry of M
  };

  // Calls function(value, half, i, Pair) for sums whose rows are the own side's and whose columns are the other's.
  template <Side kSide, class Function>
  __device__ __forceinline__ void for_each_pair(Sums<kRows>& sums, int rank_shift, Function function) const {
    struct {
      float log_sum, now, later;
      int token_begin, token_end;
    } own[2];
    for (int half : {0, 1}) {
      const int row = opaque(sums.row(half)), begin = row >> rank_shift << rank_shift;
      own[half] = {log_sum[row], now[row], later[row], begin, begin + (1 << rank_shift)};
    }
    sums.for_each([&](float& value, int half, int i) {
      const int col = sums.col(i);
      const bool before = col < own[half].token_begin, after = col >= own[half].token_end;
      const float other_log_sum = of_col(log_sum, i);
      Pair pair{!before && !after};
      if constexpr (kSide == Side::kQueries) {
        pair.decay = fast_exp2(before ? own[half].log_sum - other_log_sum : -INFINITY);
        pair.weight = pair.decay * of_col(later, i);
      } else {
        pair.decay = fast_exp2(after ? other_log_sum - own[half].log_sum : -INFINITY);
        pair.weight = pair.decay * own[half].later;
      }
      if (pair.same_token) pair.weight = own[half].now;
      function(value, half, i, pair);
    });
  }

  // by_row[Sums::col(i)], read two at a time.
  static __device__ __forceinline__ float of_col(const float* by_row, int i) {
    const float2 both = *reinterpret_cast<const float2*>(by_row + Sums<kRows>::col(i / 2 * 2));
    return i % 2 ? both.y : both.x;
  }
};

}  // namespace hk::ssm::mimo
