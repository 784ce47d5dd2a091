// A team is the threads that share a row: a power of two within a warp, or whole warps.
#pragma once

#include <algorithm>
#include <bit>
#include <cfloat>

#include "common/arithmetic.h"
#include "common/cuda/pack.cuh"
#include "instructions.cuh"
#include "rowwise.h"

namespace hk::rowwise {

constexpr int kMaxThreads = 1024, kSmallBlock = 4 * kWarpSize;

// How many 16-byte vectors a thread holds: 32 of its 64 registers. So 128 KiB can be on their way to a multiprocessor,
// and while one block computes a row of 64 KiB, another loads.
constexpr int kHeldPacks = 8;

// The smallest team that holds a row at `per_thread` packs a thread, if a block can.
inline int team_size(int packs, int per_thread) {
  constexpr int kPerCacheLine = 8;  // short rows are spread wider, so that a warp's accesses are less scattered
  const int wanted = std::max(ceil_div(packs, per_thread), std::min(ceil_div(packs, 2), kPerCacheLine));
  const int threads = std::clamp(wanted, 1, kMaxThreads);
  return threads < kWarpSize ? std::bit_ceil(unsigned(threads)) : round_up(threads, kWarpSize);
}

// How a block is divided.
struct Teams {
  static constexpr int kShift = 20;

  unsigned threads, count;
  unsigned inverse;  // n / threads == n * inverse >> kShift for n < kMaxThreads

  Teams(int threads, int count) : threads(threads), count(count), inverse(ceil_div(1 << kShift, threads)) {}

  // Small blocks, so that some load while others compute.
  explicit Teams(int threads) : Teams(threads, std::max(1, kSmallBlock / threads)) {}

  int block_threads() const { return threads * count; }
  Grid one_for_each(const Rows& rows) const { return {ceil_div(rows.count, count), block_threads()}; }
};

// Every thread of the block must take part in each reduction, even if its team has no row.
class Team {
 public:
  const unsigned threads, index, lane;  // the index is within the block
  const int64_t row;                    // in a grid of one team for each row

  __device__ __forceinline__ explicit Team(const Teams& teams)
      : threads(teams.threads),
        index(threadIdx.x * teams.inverse >> Teams::kShift),
        lane(threadIdx.x - index * threads),
        row(uint64_t(blockIdx.x) * teams.count + index) {}

  __device__ __forceinline__ float max(float value) {
    float values[] = {value};
    reduce(values, -FLT_MAX, [](float a, float b) { return fmaxf(a, b); });
    return values[0];
  }

  __device__ __forceinline__ float sum(float value) {
    float values[] = {value};
    reduce(values, 0, [](float a, float b) { return a + b; });
    return values[0];
  }

  __device__ __forceinline__ float2 sum(float2 pair) {
    float values[] = {pair.x, pair.y};
    reduce(values, 0, [](float a, float b) { return a + b; });
    return {values[0], values[1]};
  }

 private:
  // Reductions use two buffers in turn, so one barrier each is enough.
  __device__ __forceinline__ float2* next_slots() {
    __shared__ float2 slots[2][kMaxThreads / kWarpSize];
    return slots[turn_ ^= 1];
  }

  template <int kCount, class Combine>
  __device__ __forceinline__ void within_warp(float (&values)[kCount], Combine combine) const {
#pragma unroll
    for (int distance = kWarpSize / 2; distance > 0; distance /= 2) {
      if (distance >= threads) continue;
      repeat<kCount>([&](int i) { values[i] = combine(values[i], __shfl_xor_sync(kAllLanes, values[i], distance)); });
    }
  }

  template <int kCount, class Combine>
  __device__ __forceinline__ void reduce(float (&values)[kCount], float neutral, Combine combine) {
    within_warp(values, combine);
    if (threads <= kWarpSize) return;
    const unsigned warps = threads / kWarpSize, warp_lane = own_lane();
    float2* slots = next_slots() + index * warps;
    if (warp_lane == 0) slots[lane / kWarpSize] = {values[0], values[kCount - 1]};
    __syncthreads();
    const float2 slot = warp_lane < warps ? slots[warp_lane] : float2{neutral, neutral};
    repeat<kCount>([&](int i) { values[i] = i ? slot.y : slot.x; });
    within_warp(values, combine);
  }

  int turn_ = 0;
};

// A thread's way along a row, in batches of kCount packs, each a team's breadth from the last.
//
// A kernel goes forward to reduce the row and back to write it. It turns with the last batch still in registers, so a
// row of one batch is read once, and a wider row is read again in the order that finds most of it in L2.
template <class Pack, int kCount>
class Walk {
 public:
  using Batch = Pack[kCount];

  // The width is a multiple of the pack's size, and zero for a team without a row.
  __device__ __forceinline__ Walk(const Team& team, int width)
      : width_(width), column_(team.lane * Pack::kSize), stride_(team.threads * Pack::kSize) {}

  __device__ __forceinline__ int batch_width() const { return kCount * stride_; }

  // Calls function(k, column) for each pack of this batch that lies within the row.
  template <class Function>
  __device__ __forceinline__ void for_each_pack(Function function) const {
    repeat<kCount>([&](int k) {
      const int column = column_ + k * stride_;
      if (column < width_) function(k, column);
    });
  }

  // Calls function(k, i) for element i of each such pack.
  template <class Function>
  __device__ __forceinline__ void for_each_element(Function function) const {
    for_each_pack([&](int k, int) { repeat<Pack::kSize>([&](int i) { function(k, i); }); });
  }

  __device__ __forceinline__ void load(Batch& batch, const typename Pack::Element* row) const {
    for_each_pack([&](int k, int column) { batch[k] = Pack::once(at(row, column)); });
  }

  __device__ __forceinline__ void prefetch(const typename Pack::Element* row) const {
    for_each_pack([&](int, int column) { hk::prefetch(row + column); });
  }

  // Each moves by one batch, or returns false at the row's end.
  __device__ __forceinline__ bool forward() {
    if (width_ - column_ <= batch_width()) return false;
    column_ += batch_width();
    return true;
  }

  __device__ __forceinline__ bool back() {
    if (column_ < batch_width()) return false;
    column_ -= batch_width();
    return true;
  }

 private:
  int width_, column_, stride_;
};

}  // namespace hk::rowwise
