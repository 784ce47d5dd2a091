// A decay for each channel. It can't leave the dot product of two tokens, and the decay from a chunk's start can't be
// divided by, since it may be zero. So pairs are taken in levels. That of a `reach` has runs of 2 * reach tokens, and
// the pairs with one token in each half of a run. Their decay is that from the earlier token to the middle, times that
// from the middle to the later one, and so a level is one product. The level of reach 0 pairs each token with itself.
#pragma once

#include "operands.cuh"

namespace hk::delta::chunked {

constexpr int kChannels = 64;  // that are worked on at one time
constexpr int kMostReach = kChunkLength / 2;

// For a loop from kMostReach on, while the reach is not negative.
__device__ __forceinline__ int next_reach(int reach) { return reach == 0 ? -1 : reach / 2; }

__device__ __forceinline__ bool is_in_level(int row, int col, int reach) {
  return unsigned((row ^ col) - reach) < unsigned(max(reach, 1));
}

// The logarithms of the decays from a chunk's start.
struct ChannelDecays {
  FloatSquare log2;

  // All threads call this. Channels that don't exist, and tokens past the sequence's end, don't decay.
  __device__ __forceinline__ void load(const Rule& rule, const Span& chunk, int head, int first_channel) {
    constexpr int kRun = kChunkLength * kChannels / kThreads;
    const int channel = threadIdx.x % kChannels, first = threadIdx.x / kChannels * kRun;
    const int count = first_channel + channel < rule.key_width ? count_of(chunk) - first : 0;
    const int64_t stride = int64_t(rule.heads) * rule.key_width;
    const float* g = rule.g + rule.token_index(chunk.row, chunk.begin + first) * stride + head * rule.key_width +
                     first_channel + channel;
    float sums[kRun];
    repeat<kRun>([&](int i) { sums[i] = i < count ? g[i * stride] : 0; });
    repeat<kRun>([&](int i) { sums[i] = log2_decay_of(sums[i]) + (i > 0 ? sums[i - 1] : 0); });
    __syncthreads();
    if (first == 0) repeat<kRun>([&](int i) { log2[i][channel] = sums[i]; });
    __syncthreads();
    if (first > 0) repeat<kRun>([&](int i) { log2[kRun + i][channel] = log2[kRun - 1][channel] + sums[i]; });
    __syncthreads();
  }

  __device__ __forceinline__ float whole(int channel) const { return fast_exp2(log2[kChunkLength - 1][channel]); }

  __device__ __forceinline__ Square from_start() const {
    Square decays = read_square(log2, [](int row) { return row; });
    decays.for_each([](float& value, int, int) { value = fast_exp2(value); });
    return decays;
  }

  __device__ __forceinline__ Square to_end() const {
    return between([](int) { return kChunkLength - 1; });
  }

  __device__ __forceinline__ Square to_middle(int reach) const {
    return between([&](int row) { return reach == 0 ? row : (row & -2 * reach) + reach - 1; });
  }

 private:
  // Between each token and other(token), whichever comes first.
  template <class Other>
  __device__ __forceinline__ Square between(Other other) const {
    Square decays = read_square(log2, [](int row) { return row; }), others = read_square(log2, other);
    decays.for_each([&](float& value, int half, int i) {
      const float sign = Square::row(half) > other(Square::row(half)) ? 1 : -1;
      value = fast_exp2(sign * (value - others.at(half, i)));
    });
    return decays;
  }
};

// Some channels of q or k, as the rule uses them.
struct Normalised {
  const Tile<kChannels>& given;
  float norms[2];

  __device__ __forceinline__ Normalised(const Tile<kChannels>& given, const float (&all)[kChunkLength], float scale = 1)
      : given(given), norms{scale * all[Square::row(0)], scale * all[Square::row(1)]} {}

  __device__ __forceinline__ SquareOperand times(Square& factors) const {
    auto values = SquareOperand::read(given);
    return operand_of<kChannels>(
        [&](int half, int i) { return values.at(half, i) * norms[half] * factors.at(half, i); });
  }
};

}  // namespace hk::delta::chunked
