// How a projection is cut into tiles, and in which order they run.
//
// An expert's rows are spread evenly over as few parts as hold them, in groups of 16, so that almost no product is
// spent on padding. A cluster takes one part for one column of output features.
#pragma once

#include "kernels.cuh"

namespace hk::moe {

constexpr int kGroupRows = kRowAlign;

struct alignas(16) RowTile {
  int expert;
  int column;  // which tile of the expert's output features
  int first_row;
  int groups;  // may be 0 in the second block of a cluster

  __device__ __forceinline__ bool valid() const { return expert >= 0; }
};

struct TileOrder {
  int columns, cluster;
  int band;  // this many parts go through all columns before the next begin, so that their rows stay in L2
  // Whether all tiles of one size run before any smaller one. Tiles that run side by side then keep in step, which
  // long ones need in order to find each other's operands in L2.
  bool by_size;
};

// Finds tiles by their index, for a whole warp. Each lane looks at one of 32 consecutive experts.
template <int kMaxGroups>
class RowTileWalk {
 public:
  __device__ __forceinline__ RowTileWalk(const int* offsets, int experts, const TileOrder& order)
      : offsets_(offsets), experts_(experts), order_(order) {
    read_experts(0);
  }

  // The index must not be less than the one before.
  __device__ __forceinline__ RowTile operator()(int index, int rank) {
    unsigned later;
    while ((later = __ballot_sync(kAllLanes, index < end_)) == 0) {
      first_expert_ += kWarpSize;
      if (first_expert_ >= experts_) {
        if (!order_.by_size || --size_ == 0) return {-1, 0, 0, 0};
        first_expert_ = 0;
      }
      read_experts(__shfl_sync(kAllLanes, end_, kWarpSize - 1));
    }
    const int lane = __ffs(later) - 1, groups = __shfl_sync(kAllLanes, groups_, lane);
    const Parts parts = parts_of(groups);
    index -= __shfl_sync(kAllLanes, end_, lane) - parts.count * order_.columns;

    const int band = ceil_div(parts.count, ceil_div(parts.count, order_.band));
    const int before = index / (band * order_.columns) * band, height = min(band, parts.count - before);
    index -= before * order_.columns;
    const int part = parts.first + before + index % height;

    const int share = parts.least + (part < parts.larger);
    const int first_group = (part * parts.least + min(part, parts.larger)) * order_.cluster + rank * share;
    const int first_row = __shfl_sync(kAllLanes, first_row_, lane) + first_group * kGroupRows;
    return {first_expert_ + lane, index / height, first_row, min(share, groups - first_group)};
  }

 private:
  // The blocks of a cluster advance together, so they get equal shares of a part.
  struct Parts {
    int least, larger;  // a share has `least` groups, and one more in the first `larger` parts
    int first, count;   // the parts that run in this pass over the experts
  };

  __device__ __forceinline__ Parts parts_of(int groups) const {
    const int shares = ceil_div(groups, order_.cluster), all = ceil_div(shares, kMaxGroups);
    const int least = shares / max(all, 1), larger = shares - least * all;
    if (!order_.by_size) return {least, larger, 0, all};
    if (size_ == least) return {least, larger, larger, all - larger};
    return {least, larger, 0, size_ == least + 1 ? larger : 0};
  }

  __device__ __forceinline__ void read_experts(int tiles_before) {
    const int expert = first_expert_ + own_lane();
    first_row_ = offsets_[min(expert, experts_)];
    groups_ = (offsets_[min(expert + 1, experts_)] - first_row_) / kGroupRows;
    end_ = tiles_before + warp_prefix_sum(parts_of(groups_).count * order_.columns);
  }

  const int* offsets_;
  int experts_;
  TileOrder order_;
  int first_expert_ = 0, size_ = kMaxGroups;
  int first_row_, groups_, end_;  // of this lane's expert; end_ is the index after its last tile
};

}  // namespace hk::moe
