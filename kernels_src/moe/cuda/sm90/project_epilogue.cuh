// What a consumer does with its sums: bias, gate and stores. The sums are [feature, row]; memory is [row, feature].
#pragma once

#include "common/cuda/sm90/store.cuh"
#include "cuda/gate.cuh"
#include "project_tiles.cuh"

#ifndef RING_BUFFERS
#define RING_BUFFERS 2
#define RING_GROUPS 2
#endif

namespace hk::moe::sm90 {

using namespace hk::sm90;

constexpr int kGroupBytes = kGroupRows * kSwizzleBytes;
constexpr int kSumsPerGroup = kGroupRows / 2;
constexpr int kSumsPerBlock = kMaxGroups * kSumsPerGroup;
constexpr int kGroupsPerStore = RING_GROUPS;
using RowRing = StoreRing<RING_BUFFERS, kGroupsPerStore * kGroupRows>;

// Where the results go. With Gating::kHalves the pre-activation is mapped as [2, rows, width], so that the columns
// past the end of the gate are dropped instead of landing on up's.
struct Outputs {
  CUtensorMap act, pre;
  const void* bias;
  Gate gate;
  int width;  // of the weights' rows, or of half of them with Gating::kHalves
  bool keeps_pre;

  __host__ __device__ __forceinline__ bool halves() const { return gate.gating == Gating::kHalves; }

  // The first feature of one of a tile's four blocks, within its half. Gate and up of a feature meet in one thread.
  __device__ __forceinline__ int feature(const RowTile& tile, int block) const {
    return halves() ? tile.column * kTileHeight / 2 + block / 2 * 64 : tile.column * kTileHeight + block * 64;
  }

  __device__ __forceinline__ int half(int block) const { return halves() ? block % 2 : 0; }

  __device__ __forceinline__ int weight_row(const RowTile& tile, int block) const {
    return half(block) * width + feature(tile, block);
  }
};

// Works through a tile in chunks of rows, one store buffer at a time. The sums themselves are only read: a write to
// them would make the compiler move them, or serialise the products.
template <class T>
class Epilogue {
  static constexpr int kChunkSums = kGroupsPerStore * kSumsPerGroup;
  using Sums = float[2][kSumsPerBlock];
  using Chunk = float[2][kChunkSums];
  using Bias = float[2][2];  // by block, for the upper and the lower eight rows

 public:
  __device__ __forceinline__ Epilogue(const Outputs& outputs, const void* staging, int consumer)
      : outputs_(outputs), ring_(staging, consumer), first_block_(2 * consumer) {}

  __device__ __forceinline__ void operator()(const Sums& sums, const RowTile& tile) {
    Bias bias = {};
    if (outputs_.bias) read_bias(bias, tile);
#pragma unroll 1
    for (int group = 0; group < tile.groups; group += kGroupsPerStore) {
      Chunk chunk;
      read_chunk(chunk, sums, bias, group);
      const Rows rows{tile.first_row + group * kGroupRows, tile.groups - group};
      if (outputs_.keeps_pre) store_both(chunk, outputs_.pre, tile, rows);
      outputs_.gate.gating == Gating::kNone ? store_activated(chunk, tile, rows) : store_gated(chunk, tile, rows);
    }
  }

  __device__ __forceinline__ void drain() { ring_.drain(); }

 private:
  struct Rows {
    int first, groups_left;
  };

  static __device__ __forceinline__ int warp() { return threadIdx.x % kWarpgroupSize / kWarpSize; }
  static __device__ __forceinline__ int lane() { return threadIdx.x % kWarpSize; }

  __device__ __forceinline__ void read_bias(Bias& bias, const RowTile& tile) const {
    const int64_t out = outputs_.halves() ? 2 * outputs_.width : outputs_.width;
    const T* values = static_cast<const T*>(outputs_.bias) + tile.expert * out;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int row = outputs_.weight_row(tile, first_block_ + i / 2) + 16 * warp() + i % 2 * 8 + lane() / 4;
      if (row < out) bias[i / 2][i % 2] = float(values[row]);
    }
  }

  // Registers can't be indexed at run time, so each chunk has a branch of its own.
  template <int kGroup = 0>
  static __device__ __forceinline__ void read_chunk(Chunk& chunk, const Sums& sums, const Bias& bias, int group) {
    if constexpr (kGroup + kGroupsPerStore < kMaxGroups) {
      if (group > kGroup) return read_chunk<kGroup + kGroupsPerStore>(chunk, sums, bias, group);
    }
#pragma unroll
    for (int block = 0; block < 2; ++block) {
#pragma unroll
      for (int i = 0; i < kChunkSums; ++i) {
        asm volatile("add.f32 %0, %1, %2;"  // volatile, or the branches become a chain of selects
                     : "=f"(chunk[block][i])
                     : "f"(sums[block][(kGroup * kSumsPerGroup + i) % kSumsPerBlock]), "f"(bias[block][i / 2 % 2]));
      }
    }
  }

  __device__ __forceinline__ void store_activated(Chunk& chunk, const RowTile& tile, Rows rows) {
    if (outputs_.gate.activation != Activation::kIdentity) {
      with_gate_math(outputs_.gate, [&](auto math) {
#pragma unroll
        for (int i = 0; i < kChunkSums; ++i) {
          chunk[0][i] = math.activate(chunk[0][i]).value;
          chunk[1][i] = math.activate(chunk[1][i]).value;
        }
      });
    }
    store_both(chunk, outputs_.act, tile, rows);
  }

  __device__ __forceinline__ void store_gated(Chunk& chunk, const RowTile& tile, Rows rows) {
    const bool interleaved = outputs_.gate.gating == Gating::kInterleaved;
    if (interleaved) separate_gate_and_up(chunk);
    with_gate_math(outputs_.gate, [&](auto math) {
#pragma unroll
      for (int i = 0; i < kChunkSums; ++i) chunk[0][i] = math.activate(chunk[0][i]).value * math.factor(chunk[1][i]).value;
    });
    store(chunk[0], outputs_.act, 0, outputs_.feature(tile, first_block_) >> interleaved, rows, interleaved);
  }

  // A warp's 16 interleaved rows of a block are 8 features. Afterwards chunk[0] has the gates and chunk[1] the ups,
  // with the first block's features in the upper eight rows and the second block's in the lower eight.
  static __device__ __forceinline__ void separate_gate_and_up(Chunk& chunk) {
    const bool holds_up = lane() / 4 % 2, wants_lower = lane() >= 16;
    const int gate_lane = lane() / 4 % 4 * 8 + lane() % 4, up_lane = gate_lane + 4;
#pragma unroll
    for (int i = 0; i < kChunkSums; ++i) {
      if (i % 4 >= 2) continue;
      float gates[2], ups[2];
#pragma unroll
      for (int block = 0; block < 2; ++block) {
        const float upper = chunk[block][i], lower = chunk[block][i + 2];
        const float first = __shfl_sync(kAllLanes, holds_up ? lower : upper, wants_lower ? up_lane : gate_lane);
        const float second = __shfl_sync(kAllLanes, holds_up ? upper : lower, wants_lower ? gate_lane : up_lane);
        gates[block] = wants_lower ? second : first;
        ups[block] = wants_lower ? first : second;
      }
      chunk[0][i] = gates[0], chunk[0][i + 2] = gates[1];
      chunk[1][i] = ups[0], chunk[1][i + 2] = ups[1];
    }
  }

  __device__ __forceinline__ void store_both(const Chunk& chunk, const CUtensorMap& map, const RowTile& tile, Rows rows) {
#pragma unroll
    for (int i = 0; i < 2; ++i) store(chunk[i], map, outputs_.half(i), outputs_.feature(tile, first_block_ + i), rows, false);
  }

  __device__ __forceinline__ void store(const float (&values)[kChunkSums], const CUtensorMap& map, int half, int feature,
                                        Rows rows, bool separated) {
    const int lower = lane() / 8 % 2;
    const uint32_t offset = swizzled(lane() / 16 * 8 + lane() % 8, separated ? warp() + 4 * lower : 2 * warp() + lower);
    const auto fill = [&](uint32_t buffer) {
#pragma unroll
      for (int i = 0; i < kGroupsPerStore; ++i) {
        store_matrices<T, true>(buffer + i * kGroupBytes + offset, values + i * kSumsPerGroup);
      }
    };
    const auto send = [&](uint32_t buffer) {
#pragma unroll
      for (int i = 0; i < kGroupsPerStore; ++i) {
        if (i < rows.groups_left) store_box(map, {half, rows.first + i * kGroupRows, feature}, buffer + i * kGroupBytes);
      }
    };
    ring_.push(fill, send);
  }

  const Outputs& outputs_;
  RowRing ring_;
  int first_block_;
};

}  // namespace hk::moe::sm90
