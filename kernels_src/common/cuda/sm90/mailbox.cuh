// How the tiles of a persistent kernel reach its warps.
#pragma once

#include "common/cuda/numeric.cuh"
#include "common/cuda/sm90/barrier.cuh"

namespace hk::sm90 {

// Hands tiles from the cluster's scheduler to every other warp, one at a time.
template <class Tile>
class TileMailbox {
  static_assert(sizeof(Tile) == sizeof(int4));

 public:
  __device__ __forceinline__ void init(int readers) {
    filled_.init(1);
    emptied_.init(readers);
  }

  __device__ __forceinline__ void wait_until_free(int round) { emptied_.wait(round % 2 ^ 1); }

  __device__ __forceinline__ void post(const Tile& tile, int rank) {
    const int4& words = reinterpret_cast<const int4&>(tile);
    asm volatile("st.shared::cluster.v4.b32 [%0], {%1, %2, %3, %4};" ::"r"(peer_address(&tile_, rank)), "r"(words.x),
                 "r"(words.y), "r"(words.z), "r"(words.w)
                 : "memory");
    filled_.arrive_with_writes_at(rank);
  }

  __device__ __forceinline__ Tile peek(int round) {
    filled_.wait_for_writes(round % 2);
    return tile_;
  }

  __device__ __forceinline__ void release() { emptied_.arrive_at(0); }

  // Peeks and releases for a whole warp. Only the lane that releases reads, so racecheck sees the order too. A branch
  // around the wait would hide from the compiler that all lanes agree, which the shuffles tell it.
  __device__ __forceinline__ Tile take(int round) {
    const bool reads = own_lane() == 0;
    filled_.wait_for_writes(round % 2);
    Tile tile{};
    if (reads) tile = tile_;
    int* words = reinterpret_cast<int*>(&tile);
#pragma unroll
    for (int i = 0; i < 4; ++i) words[i] = __shfl_sync(kAllLanes, words[i], 0);
    if (reads) release();
    return tile;
  }

 private:
  alignas(16) Tile tile_;
  Barrier filled_, emptied_;
};

// The scheduler's warp, in the first block of a cluster. Tiles are claimed in order as clusters become free, so those
// that share operands run at the same time and meet in L2. The whole warp calls locate(index, rank) with growing
// indices; a tile that is not valid() ends the kernel. *claimed starts at zero. With nullptr in its place,
// which saves clearing it, the clusters take turns.
template <class Tile, class Counter, class Locate>
__device__ __forceinline__ void schedule_tiles(TileMailbox<Tile>& mailbox, Counter claimed, int cluster,
                                               Locate locate) {
  const int lane = own_lane();
  int index = blockIdx.x / cluster;
  for (int round = 0;; ++round) {
    const Tile tile = locate(index, lane % cluster);
    if (lane < cluster) mailbox.post(tile, lane);
    if (!tile.valid()) return;
    mailbox.wait_until_free(round + 1);
    if constexpr (std::is_null_pointer_v<Counter>) {
      index += gridDim.x / cluster;
    } else {
      if (lane == 0) index = gridDim.x / cluster + atomicAdd(claimed, 1);
      index = __shfl_sync(kAllLanes, index, 0);
    }
  }
}

}  // namespace hk::sm90
