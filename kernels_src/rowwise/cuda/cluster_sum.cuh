// Sums over all threads of a cluster, again and again, without a fence that would wait for their global accesses.
#pragma once

#include "common/cuda/numeric.cuh"
#include "instructions.cuh"

#if __CUDA_ARCH__ >= 900
#include "common/cuda/sm90/barrier.cuh"
#endif

namespace hk::rowwise {

constexpr int kMaxCluster = 8;

#if __CUDA_ARCH__ >= 900

// Lives in shared memory. Every thread of the cluster makes every call.
//
// Each warp sends its sum to every block. Rounds use two inboxes in turn: a warp sends for round r + 2 only after it
// has heard from all warps in round r + 1, and by then they have read round r.
template <int kMaxWarps>
class ClusterSum {
 public:
  __device__ __forceinline__ void open() {
    if (threadIdx.x == 0) {
      arrived_[0].init(1);
      arrived_[1].init(1);
      sm90::publish_barriers();
    }
    sm90::cluster_sync();
  }

  // Rounds count from zero.
  __device__ __forceinline__ float2 operator()(float2 pair, int blocks, unsigned round) {
    const int warps = blockDim.x / kWarpSize, senders = blocks * warps, lane = own_lane();
    float2* inbox = inboxes_[round % 2];
    sm90::Barrier& arrived = arrived_[round % 2];
    pair = {warp_sum(pair.x), warp_sum(pair.y)};
    if (threadIdx.x == 0) arrived.arrive_expecting(senders * sizeof(float2));
    if (lane < blocks) {
      const float2* slot = inbox + sm90::cluster_rank() * warps + threadIdx.x / kWarpSize;
      send(sm90::peer_address(slot, lane), pair, sm90::peer_address(&arrived, lane));
    }
    arrived.wait(round / 2 % 2);
    float2 total = {};
#pragma unroll 1
    for (int sender = lane; sender < senders; sender += kWarpSize) {
      total = {total.x + inbox[sender].x, total.y + inbox[sender].y};
    }
    return {warp_sum(total.x), warp_sum(total.y)};
  }

  // No block may end while its messages are on their way.
  __device__ __forceinline__ void close() { sm90::cluster_sync(); }

 private:
  float2 inboxes_[2][kMaxCluster * kMaxWarps];
  sm90::Barrier arrived_[2];
};

#else

// Older GPUs have no clusters, and are never launched with one.
template <int kMaxWarps>
struct ClusterSum {
  __device__ __forceinline__ void open() { __trap(); }
  __device__ __forceinline__ float2 operator()(float2 pair, int, unsigned) { return pair; }
  __device__ __forceinline__ void close() {}
};

#endif

}  // namespace hk::rowwise
