// How much each row of a chunk, and each pair of rows, counts.
#pragma once

#include "columns.cuh"

namespace hk::ssm::mimo {

// Which side of a pair a thread block's own rows are. A sweep whose own rows are keys runs in reverse.
enum class Side { kQueries, kKeys };

// The scalars of two rows, in the lanes of the first warp. Loads start at construction.
struct TokenScalars {
  float log_decay[2] = {}, now[2] = {}, later[2] = {};

  __device__ __forceinline__ explicit TokenScalars(const Chunk& chunk) {
    if (threadIdx.x >= kWarpSize) return;
    const PerToken<const float>& all = chunk.problem.per_token;
    repeat<2>([&](int i) {
      const int row = 2 * threadIdx.x + i, token = chunk.first_token() + chunk.token(row);
      if (token >= chunk.problem.length) return;
      const int64_t at = chunk.dense_start() + int64_t(token) * chunk.problem.heads;
      const bool again = i == 1 && chunk.paired;
      now[i] = again ? now[0] : all.now[at], later[i] = again ? later[0] : all.later[at];
      if (chunk.rank(row) == 0) log_decay[i] = all.log_decay[at];
    });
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
    constexpr float kLeast = -128;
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

  // Calls function(half, i, Pair) for sums whose rows are the own side's and whose columns are the other's. In a
  // paired form it skips the odd columns, which are like the even ones.
  template <Side kSide, class Function>
  __device__ __forceinline__ void for_each_pair(const Form& form, Function function) const {
    repeat<2>([&](int half) {
      const int row = opaque(Columns::row(half)), first_col = opaque(Columns::col(0));
      const int begin = (row & ~form.rank_mask()) - first_col, end = begin + form.rank_mask() + 1;
      const float own_log_sum = log_sum[row], own_now = now[row], own_later = later[row];
      repeat<kRows / 4>([&](int i) {
        if (form.paired && i % 2) return;
        const int col = i / 2 * 8 + i % 2;  // counted from the thread's first, like `begin` and `end`
        constexpr bool kQueries = kSide == Side::kQueries;
        const bool across = kQueries ? col < begin : col >= end, counts = kQueries ? col < end : col >= begin;
        const float difference = own_log_sum - of_col(log_sum, i),
                    decay = fast_exp2(kQueries ? difference : -difference);
        const float weight = decay * (kQueries ? of_col(later, i) : own_later), within = counts ? own_now : 0;
        function(half, i, Pair{counts && !across, across ? decay : 0, across ? weight : within});
      });
    });
  }

  // Multiplies by M. watch(half, i, Pair) sees the sums before that.
  template <Side kSide, class Watch>
  __device__ __forceinline__ void weigh(Sums<kRows>& sums, const Form& form, Watch watch) const {
    for_each_pair<kSide>(form, [&](int half, int i, Pair pair) {
      watch(half, i, pair);
      sums.at(half, i) *= pair.weight;
      if (form.paired) sums.at(half, i | 1) *= pair.weight;
    });
  }

  template <Side kSide>
  __device__ __forceinline__ void weigh(Sums<kRows>& sums, const Form& form) const {
    weigh<kSide>(sums, form, [](int, int, Pair) {});
  }

  // by_row[Columns::col(i)], read two at a time.
  static __device__ __forceinline__ float of_col(const float* by_row, int i) {
    const float2 both = *reinterpret_cast<const float2*>(by_row + Columns::col(i / 2 * 2));
    return i % 2 ? both.y : both.x;
  }
};

}  // namespace hk::ssm::mimo
