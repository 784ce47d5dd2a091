// The way out for a warpgroup's sums: rounded, through a ring of small buffers, to TMA.
#pragma once

#include "common/cuda/sm90/tma.cuh"
#include "common/cuda/sm90/wgmma.cuh"

namespace hk::sm90 {

// Writes the thread's share of 16 x 16 sums, those from sums[0] on, as four 8 x 8 matrices. Lane l gives the address
// of row l % 8 of matrix l / 8. Odd matrices hold the sums' lower eight rows, and the last two their right half.
template <class T, bool kTransposed>
__device__ __forceinline__ void store_matrices(uint32_t address, const float* sums) {
  const uint32_t a = pack<T>(sums[0], sums[1]), b = pack<T>(sums[2], sums[3]);
  const uint32_t c = pack<T>(sums[4], sums[5]), d = pack<T>(sums[6], sums[7]);
  if constexpr (kTransposed) {
    asm volatile("stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(address), "r"(a),
                 "r"(b), "r"(c), "r"(d)
                 : "memory");
  } else {
    asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(address), "r"(a), "r"(b),
                 "r"(c), "r"(d)
                 : "memory");
  }
}

template <int kBuffers, int kBufferRows>
class StoreRing {
  static_assert(kBuffers >= 2);

 public:
  static constexpr int kBufferBytes = kBufferRows * kSwizzleBytes;
  static constexpr int kBytes = kBuffers * kBufferBytes;

  __device__ __forceinline__ StoreRing(const void* memory, int warpgroup)
      : memory_(shared_address(memory)),
        warpgroup_(warpgroup),
        first_warp_(__shfl_sync(kAllLanes, threadIdx.x % kWarpgroupSize, 0) == 0) {}

  // All threads run fill(buffer), then one runs send(buffer), which starts the stores.
  template <class Fill, class Send>
  __device__ __forceinline__ void push(Fill fill, Send send) {
    const uint32_t buffer = memory_ + next_ * kBufferBytes;
    fill(buffer);
    publish_to_tma();
    // One barrier says both that this buffer is full and that the next is free.
    if (sends()) wait_for_store_reads<kBuffers - 2>();
    warpgroup_sync(warpgroup_);
    if (sends()) {
      send(buffer);
      commit_stores();
    }
    next_ = next_ + 1 == kBuffers ? 0 : next_ + 1;
  }

  // Shared memory must outlive the stores that read it.
  __device__ __forceinline__ void drain() {
    if (sends()) wait_for_store_reads<0>();
  }

 private:
  // The election always picks the same lane, which therefore owns all the commits.
  __device__ __forceinline__ bool sends() const { return first_warp_ && elect_one(); }

  uint32_t memory_;
  int warpgroup_;
  bool first_warp_;
  int next_ = 0;
};

}  // namespace hk::sm90
