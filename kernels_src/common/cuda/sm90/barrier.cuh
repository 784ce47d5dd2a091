// Hopper's synchronisation: barriers in shared memory, clusters of blocks, and the register hand-over between roles.
#pragma once

#include "common/cuda/memory.cuh"

namespace hk::sm90 {

__device__ __forceinline__ int cluster_rank() {
  int rank;
  asm("mov.u32 %0, %%cluster_ctarank;" : "=r"(rank));
  return rank;
}

__device__ __forceinline__ void cluster_sync() {
  asm volatile("barrier.cluster.arrive;\n barrier.cluster.wait;" ::: "memory");
}

// Lets the cluster's other blocks use the barriers that this thread has initialised, after the next cluster_sync.
__device__ __forceinline__ void publish_barriers() {
  asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
}

// The address of the same shared-memory object in another block of the cluster.
__device__ __forceinline__ uint32_t peer_address(const void* object, int rank) {
  uint32_t address;
  asm("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(address) : "r"(shared_address(object)), "r"(rank));
  return address;
}

// True in one lane of the warp. The compiler then knows that the branch has a single thread.
__device__ __forceinline__ bool elect_one() {
  uint32_t elected;
  asm volatile("{ .reg .pred one; elect.sync _|one, 0xffffffff; selp.b32 %0, 1, 0, one; }" : "=r"(elected));
  return elected;
}

// One of a block's numbered barriers (1 to 15), at which a warpgroup and one more warp meet.
struct Handshake {
  int id;

  __device__ __forceinline__ void signal() const { asm volatile("bar.arrive %0, 160;" ::"r"(id) : "memory"); }
  __device__ __forceinline__ void wait() const { asm volatile("bar.sync %0, 160;" ::"r"(id) : "memory"); }
};

template <int kCount>
__device__ __forceinline__ void give_up_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kCount));
}

template <int kCount>
__device__ __forceinline__ void take_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kCount));
}

// A phase ends when all its arrivals, and all the bytes announced to it, have come.
class Barrier {
 public:
  __device__ __forceinline__ uint32_t address() const { return shared_address(&state_); }

  __device__ __forceinline__ void init(int arrivals) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(address()), "r"(arrivals) : "memory");
  }

  __device__ __forceinline__ void arrive() {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(address()) : "memory");
  }

  __device__ __forceinline__ void arrive_expecting(int bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(address()), "r"(bytes) : "memory");
  }

  // Arrives once this thread's earlier copy_async calls have landed.
  __device__ __forceinline__ void arrive_after_copies() {
    asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(address()) : "memory");
  }

  __device__ __forceinline__ void arrive_at(int rank) {
    asm volatile("mbarrier.arrive.shared::cluster.b64 _, [%0];" ::"r"(peer_address(this, rank)) : "memory");
  }

  // With wait_for_writes, this also hands this thread's earlier stores to the other block.
  __device__ __forceinline__ void arrive_with_writes_at(int rank) {
    asm volatile("mbarrier.arrive.release.cluster.shared::cluster.b64 _, [%0];" ::"r"(peer_address(this, rank))
                 : "memory");
  }

  // Waits for the end of the phase of this parity. On a new barrier, parity 1 passes at once.
  __device__ __forceinline__ void wait(int parity) {
    asm volatile(
        "{ .reg .pred done;\n"
        "again: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1;\n"
        "@!done bra again; }" ::"r"(address()),
        "r"(parity)
        : "memory");
  }

  __device__ __forceinline__ void wait_for_writes(int parity) {
    asm volatile(
        "{ .reg .pred done;\n"
        "again: mbarrier.try_wait.parity.acquire.cluster.shared::cta.b64 done, [%0], %1;\n"
        "@!done bra again; }" ::"r"(address()),
        "r"(parity)
        : "memory");
  }

 private:
  uint64_t state_;
};

}  // namespace hk::sm90
