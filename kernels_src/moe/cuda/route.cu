// A stable counting sort of the slots by expert. Each warp owns a run of slots, and each block a run of warps.
#include <algorithm>

#include "kernels.cuh"

namespace hk::moe {
namespace {

constexpr int kMaxExperts = 2048;  // the counters of all warps must fit in shared memory
constexpr int kWarps = 8, kThreads = kWarps * kWarpSize;
constexpr int kMaxBlocks = 64;  // every block reads the counts of all blocks
constexpr int kLeastRun = 128;
constexpr int kBatch = 4;  // loads in flight a thread

struct Sort {
  const int64_t* ids;
  int slots, experts, rows;
  int run;            // slots a warp; a multiple of the warp size
  int* block_counts;  // [blocks, experts]; unused by a single block
  int *offsets, *row_slot, *slot_row, *tile_counters;

  // The whole warp calls visit(slot, expert) for its run, in order. Past the end the expert is -1 too.
  template <class Visit>
  __device__ __forceinline__ void for_each_slot(Visit visit) const {
    const int first = (blockIdx.x * kWarps + threadIdx.x / kWarpSize) * run, end = min(first + run, slots);
    for (int base = first; base < end; base += kBatch * kWarpSize) {
      const int slot = base + own_lane();
      int64_t id[kBatch];
#pragma unroll
      for (int i = 0; i < kBatch; ++i) id[i] = slot + i * kWarpSize < end ? ids[slot + i * kWarpSize] : -1;
#pragma unroll
      for (int i = 0; i < kBatch; ++i) visit(slot + i * kWarpSize, expert_of(id[i], experts));
    }
  }

  // Fills counts[warp][expert].
  __device__ __forceinline__ void count(int* counts) const {
    for (int i = threadIdx.x; i < kWarps * experts; i += kThreads) counts[i] = 0;
    __syncthreads();
    follow_previous_kernel();
    int* own = counts + threadIdx.x / kWarpSize * experts;
    for_each_slot([&](int, int expert) {
      if (expert >= 0) atomicAdd(own + expert, 1);
    });
    __syncthreads();
  }

  __device__ __forceinline__ int block_count(const int* counts, int expert) const {
    int sum = 0;
    for (int warp = 0; warp < kWarps; ++warp) sum += counts[warp * experts + expert];
    return sum;
  }
};

// Returns the sum over the lower threads, and adds the block's sum to total.
__device__ __forceinline__ int block_prefix_sum(int value, int& total) {
  __shared__ int warp_sums[kWarps];
  const int inclusive = warp_prefix_sum(value);
  if (own_lane() == kWarpSize - 1) warp_sums[threadIdx.x / kWarpSize] = inclusive;
  __syncthreads();
  int before = inclusive - value;
  for (int warp = 0; warp < kWarps; ++warp) {
    if (warp < threadIdx.x / kWarpSize) before += warp_sums[warp];
    total += warp_sums[warp];
  }
  __syncthreads();
  return before;
}

__global__ void __launch_bounds__(kThreads) count_slots(const Sort sort) {
  extern __shared__ int counts[];
  sort.count(counts);
  for (int expert = threadIdx.x; expert < sort.experts; expert += kThreads) {
    sort.block_counts[blockIdx.x * sort.experts + expert] = sort.block_count(counts, expert);
  }
}

// Turns counts[warp][expert] into the row of the warp's first slot of that expert. Returns the number of rows in use.
__device__ __forceinline__ int assign_rows(const Sort& sort, int* counts) {
  int used = 0;
  for (int base = 0; base < sort.experts; base += kThreads) {
    const int expert = base + threadIdx.x;
    int count = 0, in_lower_blocks = 0;
    if (expert < sort.experts && gridDim.x == 1) {
      count = sort.block_count(counts, expert);
    } else if (expert < sort.experts) {
#pragma unroll 16
      for (int block = 0; block < gridDim.x; ++block) {
        const int part = sort.block_counts[block * sort.experts + expert];
        count += part;
        in_lower_blocks += block < blockIdx.x ? part : 0;
      }
    }
    const int padded = round_up(count, kRowAlign), used_before = used;
    const int first = used_before + block_prefix_sum(padded, used);
    if (expert >= sort.experts) continue;
    for (int warp = 0, row = first + in_lower_blocks; warp < kWarps; ++warp) {
      const int part = counts[warp * sort.experts + expert];
      counts[warp * sort.experts + expert] = row;
      row += part;
    }
    if (expert % gridDim.x == blockIdx.x) {
      sort.offsets[expert] = first;
      for (int row = first + count; row < first + padded; ++row) sort.row_slot[row] = -1;
    }
  }
  __syncthreads();
  return used;
}

__global__ void __launch_bounds__(kThreads) place_slots(const Sort sort) {
  extern __shared__ int counts[];
  sort.count(counts);
  const int used = assign_rows(sort, counts);

  int* next_row = counts + threadIdx.x / kWarpSize * sort.experts;
  const unsigned lower_lanes = (1u << own_lane()) - 1;
  sort.for_each_slot([&](int slot, int expert) {
    const unsigned peers = __match_any_sync(kAllLanes, expert);
    const int row = expert < 0 ? -1 : next_row[expert] + __popc(peers & lower_lanes);
    __syncwarp();
    if (expert >= 0 && (peers & lower_lanes) == 0) next_row[expert] += __popc(peers);
    __syncwarp();
    if (expert >= 0) sort.row_slot[row] = slot;
    if (slot < sort.slots) sort.slot_row[slot] = row;
  });

  const int thread = blockIdx.x * kThreads + threadIdx.x;
  for (int row = used + thread; row < sort.rows; row += gridDim.x * kThreads) sort.row_slot[row] = -1;
  if (thread == 0) sort.offsets[sort.experts] = used;
  if (thread < kTileCounters && sort.tile_counters) sort.tile_counters[thread] = 0;
}

}  // namespace

void sort_slots(const Launcher& launch, const Choices& choices, const Routing& routing, int* tile_counters) {
  HK_CHECK(routing.experts <= kMaxExperts, "expected at most ", kMaxExperts, " experts, got ", routing.experts);
  const int slots = routing.slots(), experts = routing.experts;
  static_assert(kLeastRun % (kBatch * kWarpSize) == 0, "a batch of loads must not reach into the next run");
  const int run = round_up(ceil_div(slots, kMaxBlocks * kWarps), kLeastRun);
  const Grid grid{ceil_div(slots, run * kWarps), kThreads, kWarps * experts * int(sizeof(int))};
  int* block_counts = grid.blocks > 1 ? launch.context.scratch<int>(grid.blocks * experts) : nullptr;
  const Sort sort{choices.ids,  slots,           experts,          int(routing.rows()), run,
                  block_counts, routing.offsets, routing.row_slot, routing.slot_row,    tile_counters};
  if (grid.blocks > 1) launch(count_slots, grid, sort);
  launch(place_slots, grid, sort);
}

}  // namespace hk::moe
