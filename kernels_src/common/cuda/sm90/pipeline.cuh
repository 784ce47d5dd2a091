// The skeleton of a persistent, warp-specialised GEMM: sums[256, N] = a[256, K] @ b[N, K].T, tile after tile.
//
// A block has three warpgroups. In the first, one warp picks tiles, one thread starts TMA loads and two warps may
// gather rows. The other two multiply, each 128 rows of `a` as two blocks of 64. A cluster of two blocks shares `a`.
// A kernel supplies the tile order, the loads of `b` and the epilogue.
#pragma once

#include "common/cuda/sm90/tma.cuh"
#include "common/cuda/sm90/wgmma.cuh"

namespace hk::sm90 {

constexpr int kConsumers = 2;  // multiplying warpgroups
constexpr int kThreads = (1 + kConsumers) * kWarpgroupSize;
constexpr int kConsumerWarps = kConsumers * kWarpgroupSize / kWarpSize;
constexpr int kGatherWarps = 2, kLoadWarp = 2, kSchedulerWarp = 3;
constexpr int kProducerRegisters = 56, kConsumerRegisters = 224;

constexpr int kBlocksOfA = 2 * kConsumers;
constexpr int kTileHeight = kBlocksOfA * 64;
constexpr int kStepDepth = 64;  // the reduction length of one stage
constexpr int kSlicesPerStep = kStepDepth / kSliceDepth;

// A thread's position in the ring of stages.
template <int kStages>
struct RingCursor {
  int stage = 0, parity = 0;

  __device__ __forceinline__ void advance() {
    if (++stage == kStages) stage = 0, parity ^= 1;
  }
};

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

  // Peeks and releases for a whole warp. The shuffles tell the compiler that all lanes agree.
  __device__ __forceinline__ Tile take(int round) {
    Tile tile = peek(round);
    int* words = reinterpret_cast<int*>(&tile);
#pragma unroll
    for (int i = 0; i < 4; ++i) words[i] = __shfl_sync(kAllLanes, words[i], 0);
    if (threadIdx.x % kWarpSize == 0) release();
    return tile;
  }

 private:
  alignas(16) Tile tile_;
  Barrier filled_, emptied_;
};

// All the shared memory of a block. Tile::valid() is false for the message that ends the kernel.
template <class TileType, int kMaxWidth, int kStages, int kStagingBytes>
struct Pipeline {
  using Tile = TileType;
  using Cursor = RingCursor<kStages>;
  using Sums = float[2][kMaxWidth / 2];

  struct Stage {
    char a[kBlocksOfA][kBlockBytes];
    char b[kMaxWidth * kSwizzleBytes];
  };

  alignas(1024) Stage stages[kStages];
  char staging[kConsumers][kStagingBytes];  // for the epilogue
  Barrier loaded[kStages], consumed[kStages];
  TileMailbox<Tile> mailbox;

  __device__ __forceinline__ void init(int cluster, bool gathers) {
    if (threadIdx.x == 0) {
      for (int stage = 0; stage < kStages; ++stage) {
        loaded[stage].init(1 + (gathers ? kGatherWarps * kWarpSize : 0));
        consumed[stage].init(cluster * kConsumerWarps);
      }
      mailbox.init(cluster * (kConsumerWarps + 1 + (gathers ? kGatherWarps : 0)));
      asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
    }
    cluster_sync();
  }

  // The scheduler's warp. Tiles are claimed in order as clusters become free, so those that share operands run at the
  // same time and meet in L2. locate(index, rank) is called by the whole warp, with growing indices.
  template <class Locate>
  __device__ __forceinline__ void schedule(int* claimed, int cluster, Locate locate) {
    const int lane = threadIdx.x % kWarpSize;
    int index = blockIdx.x / cluster;
    for (int round = 0;; ++round) {
      const Tile tile = locate(index, lane % cluster);
      if (lane < cluster) mailbox.post(tile, lane);
      if (!tile.valid()) return;
      mailbox.wait_until_free(round + 1);
      if (lane == 0) index = gridDim.x / cluster + atomicAdd(claimed, 1);
      index = __shfl_sync(kAllLanes, index, 0);
    }
  }

  // The loading thread's work on one tile: load(stage, barrier, step) starts copies of `bytes` in all.
  template <class Load>
  __device__ __forceinline__ void load_tile(Cursor& cursor, int steps, int bytes, Load load) {
    // The next tile is claimed as late as still hides the claim's latency, which balances the clusters best.
    constexpr int kClaimLead = 6;
    if (steps <= kClaimLead) mailbox.release();
    for (int step = 0; step < steps; ++step, cursor.advance()) {
      if (step > 0 && step == steps - kClaimLead) mailbox.release();
      Stage& stage = wait_until_consumed(cursor);
      loaded[cursor.stage].arrive_expecting(bytes);
      load(stage, loaded[cursor.stage], step);
    }
  }

  // Loads this block's share of `a`, for the whole cluster. corner(block) locates a block of 64 x 64.
  template <class Locate>
  static __device__ __forceinline__ void load_a(Stage& stage, Barrier& barrier, const CUtensorMap& map, int cluster,
                                                Eviction eviction, Locate corner) {
    if (cluster == 1) {
#pragma unroll
      for (int block = 0; block < kBlocksOfA; ++block) {
        load_box(shared_address(stage.a[block]), map, corner(block), barrier, eviction);
      }
    } else {
#pragma unroll
      for (int i = 0; i < kBlocksOfA / 2; ++i) {
        const int block = 2 * i + cluster_rank();
        load_box_for_pair(shared_address(stage.a[block]), map, corner(block), barrier, eviction);
      }
    }
  }

  __device__ __forceinline__ Stage& wait_until_consumed(const Cursor& cursor) {
    consumed[cursor.stage].wait(cursor.parity ^ 1);
    return stages[cursor.stage];
  }

  // A consumer's work on one tile: `steps` whole stages, then one of `last_slices` slices if that is not 0.
  template <class T, int kWidth, Major kMajorA, Major kMajorB>
  __device__ __forceinline__ void multiply(Sums& sums, Cursor& cursor, int consumer, int cluster, int steps,
                                           int last_slices = 0) {
    const auto start_slice = [&](int slice, bool keep) {
      const Stage& stage = stages[cursor.stage];
      const uint64_t a = describe_tile(shared_address(stage.a[2 * consumer])) + slice * kSliceStep<kMajorA>;
      const uint64_t b = describe_tile(shared_address(stage.b)) + slice * kSliceStep<kMajorB>;
      start_product<T, kWidth, kMajorA, kMajorB>(sums[0], a, b, keep);
      start_product<T, kWidth, kMajorA, kMajorB>(sums[1], a + kBlockBytes / 16, b, keep);
    };
    const int lane = threadIdx.x % kWarpSize;
    const auto release = [&](int stage) {
      if (stage >= 0 && lane < cluster) consumed[stage].arrive_at(lane);
    };

    if (steps > 0) {
      int step = 0, previous = -1;
#pragma unroll 1
      do {
        loaded[cursor.stage].wait(cursor.parity);
        begin_products();
#pragma unroll
        for (int slice = 0; slice < kSlicesPerStep; ++slice) start_slice(slice, step > 0 || slice > 0);
        commit_products();
        wait_for_products<1>();
        release(previous);
        previous = cursor.stage;
        cursor.advance();
      } while (++step < steps);
      wait_for_products<0>();
      release(previous);
    }
    if (last_slices > 0) {
      loaded[cursor.stage].wait(cursor.parity);
#pragma unroll 1
      for (int slice = 0; slice < last_slices; ++slice) {
        begin_products();
        start_slice(slice, steps > 0 || slice > 0);
        commit_products();
        wait_for_products<0>();
      }
      release(cursor.stage);
      cursor.advance();
    }
    pin(sums[0]);
    pin(sums[1]);
  }
};

}  // namespace hk::sm90
