// A persistent, warp-specialised GEMM kernel. The problem is a struct with these members:
//
//   Tile, kMaxWidth                a 16-byte record with valid(), and the most rows of `b` in a tile
//   cluster, tile_counter          1 or 2 blocks a cluster; an int in global memory that starts at zero, or nullptr
//   tile_order()                   a function (index, rank in the cluster) -> Tile
//   gathers()                      whether `b` comes from gather() instead of load()
//   is_packed()                    optional: whether `a` is, so that gather() must write its factors
//   steps(tile), result_stages()   how many stages a tile takes for operands and for results
//   load(Loader&, tile, step), gather(Gatherer&, tile), consume(Consumer&, tile), store(Storer&, tile)
//   load_results(Loader&, tile, i) optional: takes the ith result stage, and may fill it with values for the epilogue
#pragma once

#include "common/cuda/sm90/pipeline.cuh"

namespace hk::sm90 {

// Warpgroup 0 gathers. Warpgroup 1 has the warps below. The rest are consumers.
constexpr int kLoadWarp = 4, kSchedulerWarp = 5, kFirstStoreWarp = 6, kFirstConsumerWarp = 8;
constexpr int kGemmThreads = (2 + kConsumers) * kWarpgroupSize;
constexpr int kProducerRegisters = 40;

template <class Problem>
constexpr bool kMayBePacked = requires { &Problem::is_packed; };
template <class Problem>
constexpr int kGathererRegisters = kMayBePacked<Problem> ? 56 : kProducerRegisters;
template <class Problem>
constexpr int kConsumerRegisters = kMayBePacked<Problem> ? 208 : 216;

template <class Problem>
__device__ __forceinline__ bool is_packed(const Problem& problem) {
  if constexpr (kMayBePacked<Problem>) return problem.is_packed();
  return false;
}

template <class Problem>
__device__ __forceinline__ bool has_gatherer(const Problem& problem) {
  return problem.gathers() || is_packed(problem);
}

template <class Problem>
using RingFor = Ring<typename Problem::Tile, Problem::kMaxWidth>;

template <class Problem>
__device__ __forceinline__ void init_ring(RingFor<Problem>& ring, const Problem& problem) {
  if (threadIdx.x == 0) {
    for (int stage = 0; stage < kStages; ++stage) {
      ring.loaded[stage].init(1 + (has_gatherer(problem) ? kWarpgroupSize : 0) +
                              (is_packed(problem) ? kWarpgroupSize : 0));
      ring.consumed[stage].init(problem.cluster * kConsumers * kWarpsPerGroup);
    }
    const int readers = 1 + kConsumers * (kWarpsPerGroup + 1) + (has_gatherer(problem) ? kWarpsPerGroup : 0);
    ring.mailbox.init(problem.cluster * readers);
    publish_barriers();
  }
  cluster_sync();
}

template <class Tile, class Work>
__device__ __forceinline__ void for_each_tile(TileMailbox<Tile>& mailbox, Work work) {
  Tile tile;
  for (int round = 0; (tile = mailbox.take(round)).valid(); ++round) work(tile);
}

template <class Problem>
__device__ __forceinline__ void load_tiles(RingFor<Problem>& ring, const Problem& problem) {
  // The next tile is claimed as late as still hides the claim's latency, which balances the clusters best.
  constexpr int kClaimLead = 6;
  Loader<RingFor<Problem>> loader(ring, problem.cluster);
  typename Problem::Tile tile;
  for (int round = 0; (tile = ring.mailbox.peek(round)).valid(); ++round) {
    const int steps = problem.steps(tile);
    if (steps < kClaimLead) ring.mailbox.release();
    for (int step = 0; step < steps; ++step) {
      if (step == steps - kClaimLead) ring.mailbox.release();
      problem.load(loader, tile, step);
      loader.finish_step();
    }
    for (int i = 0; i < problem.result_stages(); ++i) {
      if constexpr (requires { &Problem::load_results; }) {
        problem.load_results(loader, tile, i);
      } else {
        loader.leave_for_results();
      }
    }
  }
}

template <class Problem>
__device__ __forceinline__ void gather_tiles(RingFor<Problem>& ring, const Problem& problem) {
  Gatherer<RingFor<Problem>> gatherer(ring, problem.cluster, is_packed(problem));
  for_each_tile(ring.mailbox, [&](const auto& tile) HK_INLINE {
    problem.gather(gatherer, tile);
    for (int i = 0; i < problem.result_stages(); ++i) gatherer.leave_for_results();
  });
  wait_for_copies();
}

template <class Problem>
__global__ void __launch_bounds__(kGemmThreads, 1) gemm(const __grid_constant__ Problem problem) {
  extern __shared__ __align__(1024) char shared_memory[];
  auto& ring = *reinterpret_cast<RingFor<Problem>*>(shared_memory);
  const int warp = __shfl_sync(kAllLanes, threadIdx.x / kWarpSize, 0);
  init_ring(ring, problem);
  follow_previous_kernel();

  if (warp >= kFirstConsumerWarp) {
    take_registers<kConsumerRegisters<Problem>>();
    Consumer consumer(ring, problem.cluster, (warp - kFirstConsumerWarp) / kWarpsPerGroup);
    for_each_tile(ring.mailbox, [&](const auto& tile) HK_INLINE { problem.consume(consumer, tile); });
    consumer.finish();
  } else if (warp < kLoadWarp) {
    give_up_registers<kGathererRegisters<Problem>>();
    if (has_gatherer(problem)) gather_tiles(ring, problem);
  } else {
    give_up_registers<kProducerRegisters>();
    if (warp >= kFirstStoreWarp) {
      Storer storer(ring, problem.cluster, warp - kFirstStoreWarp);
      for_each_tile(ring.mailbox, [&](const auto& tile) {
        storer.skip(problem.steps(tile));
        problem.store(storer, tile);
      });
    } else if (warp == kSchedulerWarp) {
      if (cluster_rank() == 0) {
        schedule_tiles(ring.mailbox, problem.tile_counter, problem.cluster, problem.tile_order());
      }
    } else if (elect_one()) {
      load_tiles(ring, problem);
    }
  }
  cluster_sync();  // the other block may still signal this one's barriers
}

template <class Problem>
void launch_gemm(const Launcher& launch, const Problem& problem) {
  const int blocks = launch.multiprocessors / problem.cluster * problem.cluster;
  launch(gemm<Problem>, {blocks, kGemmThreads, sizeof(RingFor<Problem>), problem.cluster}, problem);
}

}  // namespace hk::sm90
