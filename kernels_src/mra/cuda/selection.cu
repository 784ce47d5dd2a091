// Picks each head's best pairs by a radix select, one thread block a head. On Hopper, a cluster shares a long one.
#include <cooperative_groups.h>

#include "kernels.cuh"

namespace hk::mra {
namespace {

constexpr int kDigitBits = 11, kBins = 1 << kDigitBits;
constexpr int kIndexBits = 26;
static_assert(kMaxBlocks * kMaxBlocks <= 1 << kIndexBits);

// No two pairs of a head have the same rank, and the earlier of two equal keys has the higher one.
__device__ __forceinline__ uint64_t rank_of(uint32_t key, int index) {
  return uint64_t(key) << kIndexBits | ((1 << kIndexBits) - 1 - index);
}

// The thread blocks that work on one head.
struct Team {
  int size;

  __device__ __forceinline__ void sync() const {
#if __CUDA_ARCH__ >= 900
    if (size > 1) return cooperative_groups::this_cluster().sync();
#endif
    __syncthreads();
  }

  // The sum of every member's copy of a shared variable.
  __device__ __forceinline__ int sum(int& own) const {
#if __CUDA_ARCH__ >= 900
    if (size > 1) {
      int total = 0;
      for (int member = 0; member < size; ++member) {
        total += *cooperative_groups::this_cluster().map_shared_rank(&own, member);
      }
      return total;
    }
#endif
    return own;
  }
};

// Calls function(keys, index of the first) on four keys at a time, in whole warps; keys past the end are 0.
template <int kThreads, class Function>
__device__ __forceinline__ void for_each_four(const uint4* keys, int fours, Team team, Function function) {
  constexpr int kBatch = 4;
  const int start = blockIdx.x % team.size * kBatch * kThreads + threadIdx.x;
  for (int first = start; first - own_lane() < fours; first += team.size * kBatch * kThreads) {
    uint4 batch[kBatch];
#pragma unroll
    for (int i = 0; i < kBatch; ++i) batch[i] = first + i * kThreads < fours ? keys[first + i * kThreads] : uint4{};
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      const uint32_t four[] = {batch[i].x, batch[i].y, batch[i].z, batch[i].w};
      function(four, 4 * (first + i * kThreads));
    }
  }
}

template <int kThreads>
struct Histogram {
  int counts[kBins], warp_totals[kThreads / kWarpSize];
  // The bin that holds the last rank wanted, how many are wanted of it, and whether that is all it has.
  int bin, wanted;
  bool exact;
  int in_top_bin;

  // If there are too few in all, they are all wanted. This leaves the counts at zero.
  __device__ __forceinline__ void find_from_top(int count, Team team) {
    constexpr int kOwn = kBins / kThreads;
    const int lane = own_lane(), warp = threadIdx.x / kWarpSize, top = kBins - 1 - threadIdx.x * kOwn;
    team.sync();
    int own[kOwn], total = 0;
#pragma unroll
    for (int i = 0; i < kOwn; ++i) total += own[i] = team.sum(counts[top - i]);
    const int through = warp_prefix_sum(total);
    if (lane == kWarpSize - 1) warp_totals[warp] = through;
    if (threadIdx.x == 0) bin = 0, exact = true, in_top_bin = own[0];
    team.sync();
    int above = through - total + __reduce_add_sync(kAllLanes, lane < warp ? warp_totals[lane] : 0);
#pragma unroll
    for (int i = 0; i < kOwn; above += own[i++]) {
      counts[top - i] = 0;
      if (above < count && count <= above + own[i]) bin = top - i, wanted = count - above, exact = wanted == own[i];
    }
    __syncthreads();
  }
};

// The least rank within a budget, and how many keys are unknown.
struct Threshold {
  uint64_t least;
  int unknown;
};

template <int kThreads>
__device__ __forceinline__ Threshold find_threshold(const uint4* keys, int words, int budget, Team team,
                                                    Histogram<kThreads>& histogram) {
  // The least rank to keep lies in [least, least + 2^bits).
  uint64_t least = 0;
  int unknown = 0;
  for (int bits = 32 + kIndexBits, wanted = budget;; wanted = histogram.wanted) {
    const int shift = max(bits - kDigitBits, 0);
    for_each_four<kThreads>(keys, words * 8, team, [&](const uint32_t (&four)[4], int index) {
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const uint64_t offset = rank_of(four[i], index + i) - least;
        if (four[i] != 0 && offset < uint64_t(1) << bits) atomicAdd(&histogram.counts[offset >> shift], 1);
      }
    });
    histogram.find_from_top(wanted, team);
    if (bits == 32 + kIndexBits) unknown = histogram.in_top_bin;
    least += uint64_t(histogram.bin) << shift;
    bits = shift;
    if (histogram.exact) return {least, unknown};
  }
}

template <int kThreads>
__global__ void __launch_bounds__(kThreads)
    keep_best(const uint4* keys, int words, int row_words, int budget, Team team, uint32_t* selection) {
  __shared__ Histogram<kThreads> histogram;
  for (int bin = threadIdx.x; bin < kBins; bin += kThreads) histogram.counts[bin] = 0;
  __syncthreads();
  follow_previous_kernel();
  keys += int64_t(blockIdx.x / team.size) * words * 8;
  selection += int64_t(blockIdx.x / team.size) * words;

  const Threshold threshold = find_threshold(keys, words, budget, team, histogram);
  const uint64_t least = threshold.least;
  for_each_four<kThreads>(keys, words * 8, team, [&](const uint32_t (&four)[4], int index) {
    uint32_t word = 0;
#pragma unroll
    for (int i = 0; i < 4; ++i) word |= (four[i] != 0 && rank_of(four[i], index + i) >= least) << i;
    word = warp_sum<8>(word << index % 32);
    if (index % 32 == 0 && index / 32 < words) selection[index / 32] = word;
  });
  if (threshold.unknown == 0) return;

  // The unknown pairs have ranked first. Clear their rows, and those that would gain a pair if they ranked last.
  // The search has barriers of the whole team, which put these stores after those above.
  const uint64_t least_possible = find_threshold(keys, words, budget + threshold.unknown, team, histogram).least;
  for_each_four<kThreads>(keys, words * 8, team, [&](const uint32_t (&four)[4], int index) {
    bool doubtful = false;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const uint64_t rank = rank_of(four[i], index + i);
      doubtful |= four[i] == kUnknownKey || (four[i] != 0 && least_possible <= rank && rank < least);
    }
    if (!doubtful) return;
    uint32_t* row = selection + index / 32 / row_words * row_words;
#pragma unroll 1
    for (int word = 0; word < row_words; ++word) row[word] = 0;
  });
}

// One warp turns 32 x 32 bits.
__global__ void __launch_bounds__(kWarpSize) transpose_bits(const uint32_t* in, uint32_t* out, int blocks, int words) {
  follow_previous_kernel();
  const int64_t first_row = int64_t(blockIdx.x / words / words) * blocks;
  const int down = blockIdx.x / words % words, across = blockIdx.x % words, lane = threadIdx.x;
  const uint32_t row = 32 * down + lane < blocks ? in[(first_row + 32 * down + lane) * words + across] : 0;
  uint32_t column;
#pragma unroll
  for (int bit = 0; bit < 32; ++bit) {
    const uint32_t bits = __ballot_sync(kAllLanes, row >> bit & 1);
    if (lane == bit) column = bits;
  }
  if (32 * across + lane < blocks) out[(first_row + 32 * across + lane) * words + down] = column;
}

}  // namespace

void keep_best_pairs(const Launcher& launch, const Sizes& sizes, const uint32_t* keys, int budget,
                     uint32_t* selection) {
  const int words = sizes.blocks() * sizes.words();
  const bool few = words <= 128;
  const int most_team = launch.features_of(keep_best<1024>).clusters ? 8 : 1;
  int team = 1;
  while (team < most_team && words >= 1024 * team && 2 * team * sizes.all_heads() <= launch.multiprocessors) {
    team *= 2;
  }
  launch(few ? keep_best<256> : keep_best<1024>, {sizes.all_heads() * team, few ? 256 : 1024, 0, team},
         reinterpret_cast<const uint4*>(keys), words, int(sizes.words()), budget, Team{team}, selection);
}

void transpose_selection(const Launcher& launch, const Sizes& sizes, const uint32_t* selection, uint32_t* transposed) {
  launch(transpose_bits, {sizes.all_heads() * sizes.words() * sizes.words(), kWarpSize}, selection, transposed,
         int(sizes.blocks()), int(sizes.words()));
}

}  // namespace hk::mra
