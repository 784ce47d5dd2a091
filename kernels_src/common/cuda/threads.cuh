// A thread's place in its warp and its warpgroup.
#pragma once

namespace hk {

constexpr int kWarpSize = 32, kWarpsPerGroup = 4, kWarpgroupSize = kWarpsPerGroup * kWarpSize;
constexpr unsigned kAllLanes = 0xffffffff;

// Unsigned, so that dividing them takes a shift alone.
__device__ __forceinline__ unsigned own_lane() { return threadIdx.x % kWarpSize; }
__device__ __forceinline__ unsigned warp_in_group() { return threadIdx.x / kWarpSize % kWarpsPerGroup; }

}  // namespace hk
