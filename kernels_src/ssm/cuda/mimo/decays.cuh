// How much each row of a chunk, and each pair of rows, counts.
#pragma once

#include "columns.cuh"

namespace hk::ssm::mimo {

// A warp makes the decays of a chunk, in a long chain of dependent steps for which the others wait. Where there is room
// for their tables, each warp of a team makes those of another chunk, and so they wait a quarter as often.
HK_HOST_DEVICE constexpr int decays_at_once(bool has_room) { return has_room ? kWarps : 1; }

// The scalars of two rows, in each lane of a warp.
class TokenScalars {
 public:
  struct Row {
    float log_decay, now, later;
  };

  // Nothing here may use what is loaded: all warps would wait for it at the next product.
  __device__ __forceinline__ void load(const Chunk& chunk) {
    const PerToken<const float>& all = chunk.problem.per_token;
    repeat<2>([&](int i) {
      if (i == 1 && chunk.paired) return;
      const int64_t at =
          chunk.dense_start() + int64_t(min(token(chunk, i), chunk.problem.length - 1)) * chunk.problem.heads;
      rows_[i] = {all.log_decay[at], all.now[at], all.later[at]};
    });
  }

  // Only a token's first row decays.
  __device__ __forceinline__ Row row(const Chunk& chunk, int i) const {
    Row loaded = rows_[0];
    if (i == 1 && !chunk.paired) loaded = rows_[1];
    const bool exists = token(chunk, i) < chunk.problem.length, first = chunk.rank(2 * own_lane() + i) == 0;
    return {exists && first ? loaded.log_decay : 0, exists ? loaded.now : 0, exists ? loaded.later : 0};
  }

 private:
  static __device__ __forceinline__ int token(const Chunk& chunk, int i) {
    return chunk.first_token() + chunk.token(2 * own_lane() + i);
  }

  Row rows_[2] = {};
};

// In shared memory.
struct alignas(16) Decays {
  float log_sum[kRows];  // in base 2, from the chunk's start through the row's token
  float now[kRows], later[kRows];
  float from_start[kRows], to_end[kRows];
  float write[kRows];  // later * to_end
  // For a row of the other side: the decay between it and the edge of its slice of 16 rows that faces the own row. A
  // key's has its `later` in it.
  float to_edge[kRows];

  template <Side kOwnSide>
  __device__ __forceinline__ void set(const TokenScalars& scalars, const Chunk& chunk) {
    const TokenScalars::Row first = scalars.row(chunk, 0), second = scalars.row(chunk, 1);
    // A decay of 2^-128 comes out as zero, and unlike -infinity it leaves the differences of the sums precise.
    const auto step = [](float log_decay) { return at_least(log_decay * kLog2E, -128); };
    const float through = warp_prefix_sum(step(first.log_decay) + (chunk.paired ? 0 : step(second.log_decay)));
    const float all = __shfl_sync(kAllLanes, through, kWarpSize - 1);
    float within = through;
    if (chunk.rank_shift == 0) {
      const float before = __shfl_up_sync(kAllLanes, through, 1);
      within = (own_lane() ? before : 0) + step(first.log_decay);
    }
    const auto put = [](float* by_row, float even, float odd) {
      reinterpret_cast<float2*>(by_row)[own_lane()] = {even, odd};
    };
    const float rest[2] = {fast_exp2(all - within), fast_exp2(all - through)};
    put(log_sum, within, through), put(now, first.now, second.now), put(later, first.later, second.later);
    put(from_start, fast_exp2(within), fast_exp2(through));
    put(to_end, rest[0], rest[1]), put(write, first.later * rest[0], second.later * rest[1]);
    if (chunk.paired) return;
    constexpr int kLanes = kSliceDepth / 2;
    if (kOwnSide == Side::kQueries) {
      const float edge = __shfl_sync(kAllLanes, through, kLanes - 1, kLanes);
      put(to_edge, first.later * fast_exp2(edge - within), second.later * fast_exp2(edge - through));
    } else {
      const float edge = __shfl_sync(kAllLanes, within, 0, kLanes);
      put(to_edge, fast_exp2(within - edge), fast_exp2(through - edge));
    }
  }

  __device__ __forceinline__ float log_total() const { return log_sum[kRows - 1]; }
  __device__ __forceinline__ float total() const { return from_start[kRows - 1]; }

  // The factor of Columns::col(i) when it meets the state as a row of that side.
  __device__ __forceinline__ float factor(Side side, const Form& form, int i) const {
    return of_col(side == Side::kQueries ? from_start : write, form.paired ? i / 2 * 2 : i);
  }

  // by_row[Columns::col(i)], read two at a time.
  static __device__ __forceinline__ float of_col(const float* by_row, int i) {
    const float2 both = *reinterpret_cast<const float2*>(by_row + Columns::col(i / 2 * 2));
    return i % 2 ? both.y : both.x;
  }
};

// In a paired form, a warp's 4 x 16 pairs of tokens: by own token, first the even others and then the odd ones.
struct alignas(16) PairTable {
  float by_warp[kWarps][4][2][kMimoTokens / 2];
};

// What the reverse sweep needs to know of a pair of rows.
struct Pair {
  bool same_token;
  float decay;  // from the key to the query; 0 unless the key's token is earlier
  float later;  // the key's
};

// The two classes below hold M, for sums whose rows are the own side's and whose columns are the other's. They need no
// sums at construction, so that can run during their product. Then
//
//   weigh(sums, diagonal, watch)    makes sums = M * sums + diagonal * I
//
// For the keys, watch(half, i, Pair) sees each sum that counts before that.

template <Side kSide>
__device__ __forceinline__ float decay_between(float own_log_sum, float other_log_sum) {
  return fast_exp2(kSide == Side::kQueries ? own_log_sum - other_log_sum : other_log_sum - own_log_sum);
}

// The thread's share of diagonal * I, in its warp's own slice of the columns.
__device__ __forceinline__ float on_diagonal(float diagonal, int half, int i) {
  return i / 2 % 2 == half && lane_col() + i % 2 == lane_row() ? diagonal : 0;
}

// For a paired form. Its odd columns are like the even ones, and are not watched.
template <Side kSide>
class WeightsByToken {
  static constexpr bool kQueries = kSide == Side::kQueries;

 public:
  __device__ __forceinline__ WeightsByToken(const Decays& decays, PairTable& table, const Chunk&) : decays_(decays) {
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

  template <class Watch>
  __device__ __forceinline__ void weigh(Sums<kRows>& sums, float diagonal, Watch watch) const {
    const int warp = opaque(warp_in_group());
    repeat<2>([&](int half) {
      const int row = opaque(Columns::row(half));
      const float own_now = decays_.now[row], own_later = decays_.later[row];
      float weight;
      repeat<kRows / 4>([&](int i) {
        const bool near_diagonal = i / 2 % 2 == half && i / 4 == warp;
        if (i % 2 == 0) {
          weight = entries_[half][i / 2];
          if constexpr (!kQueries) {
            const bool same_token = near_diagonal && lane_col() / 4 == lane_row() / 4;
            watch(half, i, Pair{same_token, weight, own_later});
            weight = same_token ? own_now : weight * own_later;
          }
        }
        sums.at(half, i) = fmaf(sums.at(half, i), weight, near_diagonal ? on_diagonal(diagonal, half, i) : 0);
      });
    });
  }

 private:
  // For the queries the weight, and for the keys Pair::decay. The arguments are the tokens' first rows.
  __device__ __forceinline__ float entry(int own, int other) const {
    const float decay = decay_between<kSide>(decays_.log_sum[own], decays_.log_sum[other]);
    if (!kQueries) return other > own ? decay : 0;
    const float across = decay * decays_.later[other], within = decays_.now[own];
    return other < own ? across : other == own ? within : 0;
  }

  const Decays& decays_;
  float entries_[2][kMimoTokens / 2];  // by half
};

// For any form. Only a warp's own slice of the columns takes an exponential for each pair. In the others, the decay is
// the product of a row's and a column's, which both reach to that slice's edge and so are at most 1.
template <Side kSide>
class WeightsBySlice {
  static constexpr bool kQueries = kSide == Side::kQueries;

 public:
  __device__ __forceinline__ WeightsBySlice(const Decays& decays, PairTable&, const Chunk& chunk)
      : decays_(decays), form_(chunk), warp_(chunk.warp) {
    const int first = opaque(kSliceDepth * warp_);
    repeat<2>([&](int half) {
      const int row = first + 8 * half + lane_row();
      log_sums_[half] = decays.log_sum[row], own_later_[half] = decays.later[row];
      const float now = decays.now[row];
      repeat<4>([&](int i) {
        const float decay = decay_between<kSide>(log_sums_[half], Decays::of_col(decays.log_sum + first, i));
        const float later = kQueries ? Decays::of_col(decays.later + first, i) : own_later_[half];
        const int distance = tokens_apart(half, i);
        own_decays_[half][i] = distance > 0 ? decay : 0;
        own_weights_[half][i] = distance > 0 ? decay * later : distance == 0 ? now : 0;
      });
    });
  }

  template <class Watch>
  __device__ __forceinline__ void weigh(Sums<kRows>& sums, float diagonal, Watch watch) const {
    const int own_slice = kept(1 << warp_);  // from `slice == warp_`, the compiler would index the sums by warp_
    repeat<kWarps>([&](int slice) {
      const auto for_each = [&](auto function) {
        repeat<8>([&](int n) { function(sums.at(n / 4, 4 * slice + n % 4), n / 4, 4 * slice + n % 4); });
      };
      if (own_slice >> slice & 1) {
        for_each([&](float& sum, int half, int i) {
          watch(half, i, Pair{tokens_apart(half, i % 4) == 0, own_decays_[half][i % 4], own_later_[half]});
          sum = fmaf(sum, own_weights_[half][i % 4], on_diagonal(diagonal, half, i));
        });
      } else if (kQueries ? slice < kWarps - 1 && slice < warp_ : slice > 0 && slice > warp_) {
        const float edge = decays_.log_sum[kSliceDepth * slice + (kQueries ? kSliceDepth - 1 : 0)];
        const float of_row[2] = {decay_between<kSide>(log_sums_[0], edge), decay_between<kSide>(log_sums_[1], edge)};
        for_each([&](float& sum, int half, int i) {
          const float decay = of_row[half] * Decays::of_col(decays_.to_edge, i);
          watch(half, i, Pair{false, decay, own_later_[half]});
          sum *= kQueries ? decay : decay * own_later_[half];
        });
      } else {
        for_each([](float& sum, int, int) { sum = 0; });
      }
    });
  }

 private:
  // The query's token less the key's, within the warp's own slice.
  __device__ __forceinline__ int tokens_apart(int half, int i) const {
    const int apart = int((8 * half + lane_row()) >> form_.rank_shift) - (Columns::col(i) >> form_.rank_shift);
    return kQueries ? apart : -apart;
  }

  const Decays& decays_;
  const Form form_;
  const int warp_;
  float log_sums_[2], own_later_[2];
  float own_decays_[2][4], own_weights_[2][4];
};

template <Side kSide, Model kModel>
using PairWeights = std::conditional_t<kModel == Model::kMimo, WeightsByToken<kSide>, WeightsBySlice<kSide>>;

struct Unwatched {
  __device__ __forceinline__ void operator()(int, int, Pair) const {}
};

}  // namespace hk::ssm::mimo
