// The results of a projection's tile: bias, gate and stores. The sums are [feature, row]; memory is [row, feature].
//
// The sums are only read here. A write would make the compiler move them, or serialise the products.
#pragma once

#include "cuda/gate.cuh"
#include "row_product.cuh"

namespace hk::moe::sm90 {

// A thread's sums for one group of rows, in each of its two blocks.
struct GroupSums {
  float values[2][kSumsPerGroup];

  __device__ __forceinline__ GroupSums(const RowSums& sums, int group) {
#pragma unroll
    for (int i = 0; i < kSumsPerGroup; ++i) {
      values[0][i] = sums[0][group * kSumsPerGroup + i];
      values[1][i] = sums[1][group * kSumsPerGroup + i];
    }
  }

  // A warp's 16 interleaved rows of a block are 8 features. Afterwards values[0] has the gates and values[1] the ups,
  // with the first block's features in the upper eight rows and the second block's in the lower eight.
  __device__ __forceinline__ void separate_gate_and_up() {
    const int lane = own_lane(), gate_lane = lane / 4 % 4 * 8 + lane % 4, up_lane = gate_lane + 4;
    const bool holds_up = lane / 4 % 2, wants_lower = lane >= 16;
#pragma unroll
    for (int i : {0, 1, 4, 5}) {
      float gates[2], ups[2];
#pragma unroll
      for (int block = 0; block < 2; ++block) {
        const float upper = values[block][i], lower = values[block][i + 2];
        const float first = __shfl_sync(kAllLanes, holds_up ? lower : upper, wants_lower ? up_lane : gate_lane);
        const float second = __shfl_sync(kAllLanes, holds_up ? upper : lower, wants_lower ? gate_lane : up_lane);
        gates[block] = wants_lower ? second : first;
        ups[block] = wants_lower ? first : second;
      }
      values[0][i] = gates[0], values[0][i + 2] = gates[1];
      values[1][i] = ups[0], values[1][i + 2] = ups[1];
    }
  }
};

template <class T>
struct RowEpilogue {
  CUtensorMap act, pre;
  const T* bias;
  Gate gate;
  int width;  // the weights' rows, or half of them with Gating::kHalves
  bool keeps_pre;

  __device__ __forceinline__ int weight_row(const RowTile& tile, int block) const {
    return half(block) * width + feature(tile, block);
  }

  __device__ __forceinline__ void start_from_bias(RowSums& sums, const RowTile& tile, int consumer) const {
    const int64_t out = halves() ? 2 * width : width;
#pragma unroll
    for (int block = 0; block < 2; ++block) {
      const int row = weight_row(tile, 2 * consumer + block) + 16 * warp_in_group() + own_lane() / 4;
      const T* values = bias + tile.expert * out + row;
      const float upper = row < out ? float(values[0]) : 0, lower = row + 8 < out ? float(values[8]) : 0;
#pragma unroll
      for (int i = 0; i < kMaxGroups * kSumsPerGroup; ++i) sums[block][i] = i % 4 < 2 ? upper : lower;
    }
  }

  __device__ __forceinline__ void put(Consumer<RowRing>& consumer, const RowSums& sums, int groups) const {
    if (keeps_pre) put_both(consumer, sums, groups, GateMath<Activation::kIdentity>{gate});
    with_gate_math(gate, [&](auto math) {
      if (gate.gating == Gating::kHalves) return put_gated<false>(consumer, sums, groups, math);
      if (gate.gating == Gating::kInterleaved) return put_gated<true>(consumer, sums, groups, math);
      if constexpr (!math.kClamped) put_both(consumer, sums, groups, math);
    });
  }

  __device__ __forceinline__ void store(Storer<RowRing>& storer, const RowTile& tile) const {
    if (keeps_pre) store_both(storer, pre, tile);
    if (gate.gating == Gating::kNone) return store_both(storer, act, tile);
    const int first = feature(tile, 2 * storer.consumer) / (halves() ? 1 : 2);
    storer.store(false, [&](const Results& results) { store_block(results, 0, act, 0, first, tile); });
  }

 private:
  __device__ __forceinline__ bool halves() const { return gate.gating == Gating::kHalves; }
  __device__ __forceinline__ int half(int block) const { return halves() ? block % 2 : 0; }

  // The first feature of one of a tile's four blocks, within its half. Gate and up of a feature meet in one thread.
  __device__ __forceinline__ int feature(const RowTile& tile, int block) const {
    return halves() ? tile.column * kTileHeight / 2 + block / 2 * 64 : tile.column * kTileHeight + block * 64;
  }

  static __device__ __forceinline__ uint32_t group_address(const Results& results, int block, int group) {
    return results.at((block * kMaxGroups + group) * kGroupBytes);
  }

  // Three groups between branches give the scheduler independent work.
  template <class Function>
  static __device__ __forceinline__ void for_each_group(const RowSums& sums, int groups, Function function) {
#pragma unroll
    for (int group = 0; group < kMaxGroups; ++group) {
      if (group % 3 == 0 && group >= groups) break;
      function(group, GroupSums(sums, group));
    }
  }

  template <class Math>
  static __device__ __forceinline__ void put_both(Consumer<RowRing>& consumer, const RowSums& sums, int groups,
                                                  Math math) {
    consumer.put_results(true, [&](const Results& results) {
      for_each_group(sums, groups, [&](int group, GroupSums part) {
#pragma unroll
        for (int block = 0; block < 2; ++block) {
#pragma unroll
          for (float& value : part.values[block]) value = math.activate(value).value;
          store_matrices<T, true>(group_address(results, block, group) + matrices_offset(), part.values[block]);
        }
      });
    });
  }

  template <bool kInterleaved, class Math>
  static __device__ __forceinline__ void put_gated(Consumer<RowRing>& consumer, const RowSums& sums, int groups,
                                                   Math math) {
    consumer.put_results(false, [&](const Results& results) {
      for_each_group(sums, groups, [&](int group, GroupSums part) {
        if (kInterleaved) part.separate_gate_and_up();
        auto& [gates, ups] = part.values;
#pragma unroll
        for (int i = 0; i < kSumsPerGroup; ++i) gates[i] = math.activate(gates[i]).value * math.factor(ups[i]).value;
        store_matrices<T, true>(group_address(results, 0, group) + matrices_offset<kInterleaved>(), gates);
      });
    });
  }

  __device__ __forceinline__ void store_both(Storer<RowRing>& storer, const CUtensorMap& map,
                                             const RowTile& tile) const {
    storer.store(true, [&](const Results& results) {
      for (int block = 0; block < 2; ++block) {
        store_block(results, block, map, half(block), feature(tile, 2 * storer.consumer + block), tile);
      }
    });
  }

  static __device__ __forceinline__ void store_block(const Results& results, int block, const CUtensorMap& map,
                                                     int half, int feature, const RowTile& tile) {
#pragma unroll 1
    for (int group = 0; group < tile.groups; ++group) {
      store_box(map, {half, tile.first_row + group * kGroupRows, feature}, group_address(results, block, group));
    }
  }
};

}  // namespace hk::moe::sm90
