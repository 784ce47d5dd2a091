// How much each row of a chunk, and each pair of rows, counts.
#pragma once

#include "columns.cuh"

namespace hk::ssm::mimo {

// The scalars of two rows, in the lanes of the first warp.
class TokenScalars {
 public:
  struct Row {
    float log_decay, now, later;
  };

  // Nothing here may use what is loaded: all warps would wait for it at the next product.
  __device__ __forceinline__ void load(const Chunk& chunk) {
    if (threadIdx.x >= kWarpSize) return;
    const PerToken<const float>& all = chunk.problem.per_token;
    repeat<2>([&](int i) {
      if (i == 1 && chunk.usual) return;
      const int64_t at =
          chunk.dense_start() + int64_t(min(token(chunk, i), chunk.problem.length - 1)) * chunk.problem.heads;
      rows_[i] = {all.log_decay[at], all.now[at], all.later[at]};
    });
  }

  // Only a token's first row decays.
  __device__ __forceinline__ Row row(const Chunk& chunk, int i) const {
    Row loaded = rows_[0];
    if (i == 1 && !chunk.usual) loaded = rows_[1];
    const bool exists = token(chunk, i) < chunk.problem.length, first = chunk.rank(2 * threadIdx.x + i) == 0;
    return {exists && first ? loaded.log_decay : 0, exists ? loaded.now : 0, exists ? loaded.later : 0};
  }

 private:
  static __device__ __forceinline__ int token(const Chunk& chunk, int i) {
    return chunk.first_token() + chunk.token(2 * threadIdx.x + i);
  }

  Row rows_[2] = {};
};

// In shared memory.
struct alignas(16) Decays {
  float log_sum[kRows];  // in base 2, from the chunk's start through the row's token
  float now[kRows], later[kRows];
  float from_start[kRows], to_end[kRows];
  float write[kRows];  // later * to_end

  __device__ __forceinline__ void set(const TokenScalars& scalars, const Chunk& chunk) {
    if (threadIdx.x >= kWarpSize) return;
    const TokenScalars::Row first = scalars.row(chunk, 0), second = scalars.row(chunk, 1);
    // A decay of 2^-128 comes out as zero, and unlike -infinity it leaves the differences of the sums precise.
    const auto step = [](float log_decay) { return at_least(log_decay * kLog2E, -128); };
    const float through = warp_prefix_sum(step(first.log_decay) + (chunk.usual ? 0 : step(second.log_decay)));
    const float all = __shfl_sync(kAllLanes, through, kWarpSize - 1);
    float within = through;
    if (chunk.rank_shift == 0) {
      const float before = __shfl_up_sync(kAllLanes, through, 1);
      within = (threadIdx.x ? before : 0) + step(first.log_decay);
    }
    const auto put = [](float* by_row, float even, float odd) {
      reinterpret_cast<float2*>(by_row)[threadIdx.x] = {even, odd};
    };
    const float rest[2] = {fast_exp2(all - within), fast_exp2(all - through)};
    put(log_sum, within, through), put(now, first.now, second.now), put(later, first.later, second.later);
    put(from_start, fast_exp2(within), fast_exp2(through));
    put(to_end, rest[0], rest[1]), put(write, first.later * rest[0], second.later * rest[1]);
  }

  __device__ __forceinline__ float log_total() const { return log_sum[kRows - 1]; }
  __device__ __forceinline__ float total() const { return from_start[kRows - 1]; }

  // The factor of Columns::col(i) when it meets the state as a row of that side.
  __device__ __forceinline__ float factor(Side side, const Form& form, int i) const {
    return of_col(side == Side::kQueries ? from_start : write, form.usual ? i / 2 * 2 : i);
  }

  // by_row[Columns::col(i)], read two at a time.
  static __device__ __forceinline__ float of_col(const float* by_row, int i) {
    const float2 both = *reinterpret_cast<const float2*>(by_row + Columns::col(i / 2 * 2));
    return i % 2 ? both.y : both.x;
  }
};

// In the usual form, a warp's 4 x 16 pairs of tokens: by own token, first the even others and then the odd ones.
struct alignas(16) PairTable {
  float by_warp[kWarps][4][2][kUsualTokens / 2];
};

// M, for sums whose rows are the own side's and whose columns are the other's.
template <Side kSide>
class PairWeights {
  static constexpr bool kQueries = kSide == Side::kQueries;

 public:
  struct Pair {
    bool same_token;
    float decay;  // from the key to the query; 0 unless the key's token is earlier
    float later;  // the key's
  };

  // This needs no sums yet, so it can run during their product.
  __device__ __forceinline__ PairWeights(const Decays& decays, PairTable& table, const Form& form)
      : decays_(decays), form_(form) {
    if (!form.usual) return;
    auto& own_table = table.by_warp[warp_in_group()];
    const int own = opaque(16 * warp_in_group() + own_lane() / 8 * 4), other = 16 * (own_lane() % 4) + (own_lane() & 4);
    reinterpret_cast<float2*>(own_table)[own_lane()] = {entry(own, other), entry(own, other + 8)};
    __syncwarp();
    repeat<4>([&](int n) {
      const auto [a, b, c, d] =
          reinterpret_cast<const float4*>(own_table[n / 2 * 2 + own_lane() / 16][own_lane() / 2 % 2])[n % 2];
      float* four = entries_[n / 2] + n % 2 * 4;
      four[0] = a, four[1] = b, four[2] = c, four[3] = d;
    });
  }

  // sums = M * sums + diagonal * I. For the keys, watch(half, i, Pair) sees the sums before that. In the usual form
  // it skips the odd columns, which are like the even ones.
  template <class Watch>
  __device__ __forceinline__ void weigh(Sums<kRows>& sums, float diagonal, Watch watch) const {
    const int warp = opaque(warp_in_group());
    const float ones[2] = {lane_col() == lane_row() ? diagonal : 0, lane_col() + 1 == lane_row() ? diagonal : 0};
    repeat<2>([&](int half) {
      const int row = opaque(Columns::row(half));
      // Counted from the thread's first column.
      const int begin = (row & ~form_.rank_mask()) - Columns::col(0), end = begin + form_.rank_mask() + 1;
      const float own_log_sum = decays_.log_sum[row], own_now = decays_.now[row], own_later = decays_.later[row];
      float weight;
      repeat<kRows / 4>([&](int i) {
        const bool near_diagonal = i / 2 % 2 == half && i / 4 == warp;
        if (!form_.usual) {
          const int col = i / 2 * 8 + i % 2;
          const bool across = kQueries ? col < begin : col >= end, counts = kQueries ? col < end : col >= begin;
          const float decay = decay_between(own_log_sum, Decays::of_col(decays_.log_sum, i));
          const float later = kQueries ? Decays::of_col(decays_.later, i) : own_later;
          watch(half, i, Pair{counts && !across, across ? decay : 0, later});
          weight = across ? decay * later : counts ? own_now : 0;
        } else if (i % 2 == 0) {
          weight = entries_[half][i / 2];
          if constexpr (!kQueries) {
            const bool same_token = near_diagonal && lane_col() / 4 == lane_row() / 4;
            watch(half, i, Pair{same_token, weight, own_later});
            weight = same_token ? own_now : weight * own_later;
          }
        }
        sums.at(half, i) = fmaf(sums.at(half, i), weight, near_diagonal ? ones[i % 2] : 0);
      });
    });
  }

  __device__ __forceinline__ void weigh(Sums<kRows>& sums, float diagonal = 0) const {
    weigh(sums, diagonal, [](int, int, Pair) {});
  }

 private:
  static __device__ __forceinline__ float decay_between(float own_log_sum, float other_log_sum) {
    return fast_exp2(kQueries ? own_log_sum - other_log_sum : other_log_sum - own_log_sum);
  }

  // For the queries the weight, and for the keys Pair::decay. The arguments are the tokens' first rows.
  __device__ __forceinline__ float entry(int own, int other) const {
    const float decay = decay_between(decays_.log_sum[own], decays_.log_sum[other]);
    if (!kQueries) return other > own ? decay : 0;
    const float across = decay * decays_.later[other], within = decays_.now[own];
    return other < own ? across : other == own ? within : 0;
  }

  const Decays& decays_;
  const Form form_;
  float entries_[2][kUsualTokens / 2];  // by half
};

}  // namespace hk::ssm::mimo
