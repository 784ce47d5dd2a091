// How a projection is cut into tiles, and in which order they run.
//
// An expert's rows are spread evenly over as few tiles as hold them, in groups of 16, so that almost no product is
// spent on padding.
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

// Finds tiles by their index, for a whole warp. Each lane looks at one of 32 consecutive experts.
template <int kMaxGroups>
class RowTileWalk {
 public:
  __device__ __forceinline__ RowTileWalk(const int* offsets, int experts, int columns, int cluster, int band)
      : offsets_(offsets), experts_(experts), columns_(columns), cluster_(cluster), band_(band) {
    read_experts(0);
  }

  // The index must not be less than the one before.
  __device__ __forceinline__ RowTile operator()(int index, int rank) {
    unsigned later;
    while ((later = __ballot_sync(kAllLanes, index < end_)) == 0) {
      first_expert_ += kWarpSize;
      if (first_expert_ >= experts_) return {-1, 0, 0, 0};
      read_experts(__shfl_sync(kAllLanes, end_, kWarpSize - 1));
    }
    const int lane = __ffs(later) - 1;
    const int groups = __shfl_sync(kAllLanes, groups_, lane), parts = parts_of(groups);
    index -= __shfl_sync(kAllLanes, end_, lane) - parts * columns_;

    // A band of parts goes through all columns before the next begins, so that its rows stay in L2.
    const int band = ceil_div(parts, ceil_div(parts, band_));
    const int first_part = index / (band * columns_) * band, height = min(band, parts - first_part);
    index -= first_part * columns_;
    const int part = first_part + index % height;

    // The blocks of a cluster advance together, so they get equal shares.
    const int shares = ceil_div(groups, cluster_), least = shares / parts, larger = shares % parts;
    const int share = least + (part < larger);
    const int first_group = (part * least + min(part, larger)) * cluster_ + rank * share;
    const int first_row = __shfl_sync(kAllLanes, first_row_, lane) + first_group * kGroupRows;
    return {first_expert_ + lane, index / height, first_row, min(share, groups - first_group)};
  }

 private:
  __device__ __forceinline__ int parts_of(int groups) const { return ceil_div(groups, cluster_ * kMaxGroups); }

  __device__ __forceinline__ void read_experts(int tiles_before) {
    const int expert = first_expert_ + threadIdx.x % kWarpSize;
    first_row_ = offsets_[min(expert, experts_)];
    groups_ = (offsets_[min(expert + 1, experts_)] - first_row_) / kGroupRows;
    end_ = tiles_before + warp_prefix_sum(parts_of(groups_) * columns_);
  }

  const int* offsets_;
  int experts_, columns_, cluster_, band_;
  int first_expert_ = 0;
  int first_row_, groups_, end_;  // of this lane's expert; end_ is the index after its last tile
};

}  // namespace hk::moe
