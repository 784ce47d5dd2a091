// Hopper's stream of the fine passes, for rows of up to 128 bytes. TMA makes a tile's copy one instruction.
#pragma once

#include <algorithm>

#include "common/cuda/sm90/tma.cuh"
#include "cuda/stream.cuh"

namespace hk::mra {

// A thread block of one warp, which stays for the whole pass. It has both slabs, so it reads each partner from shared
// memory once and meets no barrier. A task lasts only a few times as long as it takes to replace a thread block, and
// tasks differ widely, so each worker takes its next one from a counter.
template <class P>
class BoxWorker {
 public:
  using Tile = mra::Tile<P, kSwizzleWidth, 2>;
  using Source = CUtensorMap;
  static constexpr int kStages = 3;
  static constexpr int kResident = 8;  // each with all the registers that a warp can have

  // The two sides of the backward pass alternate, so that a head is read from memory once for both.
  static constexpr bool kMixesSides = true;

  struct Storage {
    Tile tiles[kStages][2];
    RowStats stats[kStages][kBlock];
    sm90::Barrier loaded[kStages];
  };

  static int64_t thread_blocks(const Launcher& launch, int64_t tasks) {
    return std::min<int64_t>(tasks, launch.multiprocessors * kResident);
  }

  static Source source(const Layout& layout, const Heads& tensor) {
    return sm90::tensor_map(tensor.data, {{layout.dim, 1, kSwizzleWidth},
                                          {layout.length, tensor.row_stride, kBlock},
                                          {layout.heads, tensor.head_stride},
                                          {layout.batch, tensor.batch_stride}});
  }

  __device__ __forceinline__ explicit BoxWorker(uint32_t* counter) : counter_(counter) {
    if (threadIdx.x < kStages) shared_storage<Storage>().loaded[threadIdx.x].init(1);
    publish_tiles();
    __syncwarp();
  }

  // Calls function(task), which must call ask_for_task once.
  template <class Function>
  __device__ __forceinline__ void for_each_task(unsigned tasks, Function function) {
#pragma unroll 1
    for (unsigned task = blockIdx.x; task < tasks; task = gridDim.x + __shfl_sync(kAllLanes, taken_, 0)) function(task);
    if (sm90::elect_one()) sm90::wait_for_store_reads();
  }

  __device__ __forceinline__ void ask_for_task() { taken_ = threadIdx.x == 0 ? atomicInc(counter_, ~0u) : 0; }

  __device__ __forceinline__ void wait_for(int stage) {
    shared_storage<Storage>().loaded[stage].wait(parities_ >> stage & 1);
    parities_ ^= 1 << stage;
  }

 private:
  uint32_t* counter_;
  uint32_t taken_, parities_ = 0;
};

// It has the interface of CopyStream. A box takes padding along, which is cleared where it could reach a token's
// result: in the partners' tiles, but not in the own ones.
//
// The own tiles come to the last stage, and leave it to the partners if they move on to registers. Results go out
// through the first.
template <class P, Job kJob>
class BoxStream {
  static constexpr bool kOwnInRegisters = kJob != Job::kKeyGrads;  // whose two results leave no room

 public:
  using Worker = BoxWorker<P>;
  using Tile = typename Worker::Tile;
  using Own = OwnRows<Tile, kOwnInRegisters>;
  using Walk = Partners<Level::kFine, kSideOf<kJob>>;

  __device__ __forceinline__ BoxStream(Worker& worker, const Layout& layout, const Operands<CUtensorMap>& operands,
                                       Walk& walk, const RowStats* head_stats = nullptr)
      : worker_(worker),
        operands_(operands),
        walk_(walk),
        head_stats_(head_stats),
        sample_(layout.sample_of(walk.head)),
        head_(walk.head - sample_ * layout.heads) {
    if (sm90::elect_one()) {
      storage().loaded[kOwnStage].arrive_expecting(kOwnTiles<kJob> * sizeof(Tile));
      repeat<kOwnTiles<kJob>>([&](int i) { load(kOwnStage, i, own_sources<kJob>(operands)[i], walk.own); });
    }
    walk.list();
    if (sm90::elect_one()) sm90::wait_for_store_reads();  // of the task before
    start_list();
  }

  __device__ __forceinline__ void wait_for_own() { worker_.wait_for(kOwnStage); }

  static __device__ __forceinline__ const Tile& own(int i) { return storage().tiles[kOwnStage][i]; }
  static __device__ __forceinline__ const RowStats& stats(int stage, int query) {
    return storage().stats[stage][query];
  }

  template <class Work>
  __device__ __forceinline__ void for_each(Work work) {
    __syncwarp();
    for (;; start_list()) {
#pragma unroll 1
      for (int j = 0, stage = 0, free = kAhead; j < walk_.count; ++j) {
        walk_.visit(j);
        if (j + kAhead < walk_.count) fetch(j + kAhead, free);
        auto& tiles = storage().tiles[stage];
        worker_.wait_for(stage);
        if (walk_.valid() != kAllLanes) {
          for (Tile& tile : tiles) tile.clear_all_but(walk_.valid());
          publish();
        }
        work(tiles[0], tiles[1], stage);
        __syncwarp();
        free = stage, stage = stage == kAhead ? 0 : stage + 1;
      }
      if (!walk_.list_more()) break;
    }
    worker_.ask_for_task();
  }

  template <int kCount>
  __device__ __forceinline__ void store(typename Tile::Results (&results)[kCount]) {
    auto& tiles = storage().tiles[0];
    repeat<kCount>([&](int i) { tiles[i].write(results[i]); });
    if (const uint32_t valid = walk_.own_valid(); valid != kAllLanes) {
      __syncwarp();
      repeat<kCount>([&](int i) { tiles[i].clear_all_but(valid); });
    }
    publish();
    if (!sm90::elect_one()) return;
    repeat<kCount>([&](int i) {
      asm volatile("cp.async.bulk.tensor.4d.global.shared::cta.bulk_group [%0, {0, %1, %2, %3}], [%4];"
                   :
                   : "l"(result_sources<kJob>(operands_) + i), "r"(walk_.own * kBlock), "r"(head_), "r"(sample_),
                     "r"(shared_address(tiles + i))
                   : "memory");
    });
  }

 private:
  static constexpr int kOwnStage = Worker::kStages - 1;
  static constexpr int kAhead = kOwnInRegisters ? kOwnStage : kOwnStage - 1;  // partners on their way

  static __device__ __forceinline__ auto& storage() { return shared_storage<typename Worker::Storage>(); }

  static __device__ __forceinline__ void publish() {
    publish_tiles();
    __syncwarp();
  }

  __device__ __forceinline__ void start_list() {
    __syncwarp();
    repeat<kAhead>([&](int j) {
      if (j < walk_.count) fetch(j, j);
    });
    walk_.look_up();
  }

  __device__ __forceinline__ void fetch(int j, int stage) {
    constexpr int kStatsBytes = kJob == Job::kKeyGrads ? sizeof(storage().stats[0]) : 0;
    const int tile = walk_.tile(j);
    if (!sm90::elect_one()) return;
    sm90::Barrier& loaded = storage().loaded[stage];
    loaded.arrive_expecting(2 * sizeof(Tile) + kStatsBytes);
    repeat<2>([&](int i) { load(stage, i, partner_sources<kJob>(operands_)[i], tile); });
    if constexpr (kStatsBytes > 0) {
      hk::sm90::load_bytes(storage().stats[stage], head_stats_ + tile * kBlock, kStatsBytes, loaded);
    }
  }

  __device__ __forceinline__ void load(int stage, int i, const CUtensorMap& map, int tile) {
    asm volatile(
        "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {0, %2, %3, %4}], [%5];"
        :
        : "r"(shared_address(&storage().tiles[stage][i])), "l"(&map), "r"(tile * kBlock), "r"(head_), "r"(sample_),
          "r"(storage().loaded[stage].address())
        : "memory");
  }

  Worker& worker_;
  const Operands<CUtensorMap>& operands_;
  Walk& walk_;
  const RowStats* head_stats_;
  const int sample_, head_;
};

}  // namespace hk::mra
