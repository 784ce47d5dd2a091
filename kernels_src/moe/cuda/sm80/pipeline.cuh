// A persistent GEMM on mma.sync, for any GPU from Ampere on: sums[128, 256] = a[128, K] @ b[256, K].T for each tile.
//
// Eight warps take 64 x 64 each. Where `b` is packed they take 128 x 32, so that each weight is decoded only once.
// Their copies run ahead through a ring of stages, and on into the block's next tile, so an epilogue hides the latency
// of that tile's first operands. A data-centre GPU has room for three stages. The others have 99 KiB and so two, but
// their slower tensor cores leave a copy more time.
#pragma once

#include <algorithm>

#include "common/cuda/sm80/mma.cuh"
#include "warp_sums.cuh"

namespace hk::moe::sm80 {

struct Schedule {
  int stages;
  int* tile_counter;  // zero on entry
};

// A Problem has these members:
//   Element, kMajorA, kMajorB, Sums
//   kHasShortTiles                  whether to skip the missing groups of a tile, or else the missing slices of a step
//   Operands                        what the kernel is given, and each thread makes its Problem from
//   Tile                            with valid(), `groups` of 16 rows, and the `slices` of its depth
//   find(index)                     returns that tile. One warp calls it, with indices that only rise
//   begin(tile)                     aims the copies at a tile's first step, or at nothing if it is not valid
//   turn_step(), turn(tile)         a later step before which the copies are aimed anew, or 0; and that aiming
//   copy_a(target, i), copy_b(...)  start a thread's next copy. Past a tile's depth, they must write zeros
//   finish(tile, sums, scratch)     a warp's epilogue, with 4 KiB of its own
//
// A Problem with a member `packed`, as in packed_lines.cuh, leaves `b` to that and has no copy_b or kHasShortTiles.
template <class Problem>
class Pipeline {
  using Sums = typename Problem::Sums;
  static constexpr bool kPacked = requires(Problem problem) { problem.packed; };

 public:
  __device__ __forceinline__ Pipeline(Problem& problem, const Schedule& schedule, char* memory)
      : problem_(problem), schedule_(schedule), memory_(memory) {
    // Each operand's four 8 x 8 matrices come in the order in which mma takes its registers.
    const unsigned warp = warp_index(), lane = lane_index(), low = lane / 8 % 2, high = lane / 16;
    const uint32_t a = shared_address(memory), b = a + kBytesOfA;
    fragment_a_ = a + place<Problem::kMajorA>(Sums::first_row(0) / 8 + low, high);
    fragment_b_ = b + warp % 4 * kBlockBytes + place<Problem::kMajorB>(high, low);
    target_a_ = a + swizzled(warp * kLinesOfA + lane / 8, lane % 8);
    target_b_ = b + swizzled(warp * kLinesOfB + lane / 8, lane % 8);
  }

  __device__ __forceinline__ void run() {
    __shared__ Tile tiles[3];  // the present one, the next, and the last, which a slow warp may still be finishing
    find(tiles[0]);
    __syncthreads();
    if (!tiles[0].valid()) return;
    problem_.begin(tiles[0]);
#pragma unroll 1
    for (int step = 1; step < schedule_.stages; ++step, write_ += kStageBytes) {
      if constexpr (kPacked) {
        const typename decltype(problem_.packed)::AnyStep any{};
        problem_.packed.copy(lines_of(warp_index(), write_), any), copy_a();
        problem_.packed.end_copy(lines_of(warp_index(), write_), any);
      } else {
        repeat<(kLinesOfA + kLinesOfB) / kLinesAtOnce>([&](int i) { copy(i); });
      }
      end_copies();
      if (step == problem_.turn_step()) problem_.turn(tiles[0]);
    }
    __syncthreads();

    for (int own = 0; tiles[own].valid(); own = (own + 1) % 3) {
      find(tiles[(own + 1) % 3]);
      Sums sums{};
      if constexpr (kPacked) {
        multiply_packed(sums, tiles[own], tiles[(own + 1) % 3]);
      } else {
        multiply_plain(sums, tiles[own], tiles[(own + 1) % 3]);
      }
      problem_.finish(tiles[own], sums, lines_of(warp_index(), write_));
      __syncwarp();
    }
    wait_for_copies();
  }

 private:
  using Tile = typename Problem::Tile;

  // Also claims the tile after it, so that the counter's answer is there in time.
  __device__ __forceinline__ void find(Tile& tile) {
    if (warp_index() != kFindingWarp) return;
    const Tile found = problem_.find(__shfl_sync(kAllLanes, index_, 0));
    if (lane_index() == 0) tile = found, index_ = gridDim.x + atomicAdd(schedule_.tile_counter, 1);
  }

  // Only that warp copies to these lines of a stage.
  __device__ __forceinline__ char* lines_of(unsigned warp, int stage) const {
    return memory_ + stage + kBytesOfA + warp * kWarpBytesOfB;
  }

  // The inner loops hold nothing but products and copies, so a tile's steps come in a few runs.
  __device__ __forceinline__ void multiply_plain(Sums& sums, const Tile& tile, const Tile& next) {
    repeat<4>([&](int i) { load_a(i, 0), load_b(i, 0); });
    for (int step = 0; step < steps_of(tile);) {
      const int groups = Sums::groups_of(tile.groups), slices = tile.slices - step * kSlices;
      const int steps = min(max(slices / kSlices, 1), plain_copies(tile, step));
      if constexpr (Problem::kHasShortTiles) {
        with_count(groups, [&]<int kCount>() { multiply_steps<kCount, kSlices>(sums, steps); });
      } else {
        with_count(slices, [&]<int kCount>() { multiply_steps<Sums::kGroups, kCount>(sums, steps); });
      }
      step += steps;
      aim_copies(tile, next, step);
    }
  }

  __device__ __forceinline__ void multiply_packed(Sums& sums, const Tile& tile, const Tile& next) {
    for (int step = 0; step < steps_of(tile);) {
      const int turn = problem_.turn_step(), steps = plain_copies(tile, step);
      const bool reads_codes = turn == 0 || step < turn;
      const int count = turn > step ? min(steps, turn - step) : steps;
      problem_.packed.with_step(reads_codes, [&](auto kind) { decode_steps(sums, tile.groups, count, kind); });
      step += count;
      aim_copies(tile, next, step);
    }
    __syncwarp();
  }

  // A warp reads only its own lines of `b`, so it may decode them on either side of the barrier. A scheduler has a warp
  // of each habit, and so one multiplies while the other decodes.
  __device__ __forceinline__ void decode_steps(Sums& sums, int groups, int steps, auto kind) {
    const unsigned warp = warp_index();
    const bool decodes_early = warp < kWarps / 2;
#pragma unroll 1
    do {
      if (!decodes_early) sync_block();
      __syncwarp();
      problem_.packed.copy(lines_of(warp, write_), kind);
      uint32_t b[kSlices][Sums::kCols / 8][2];
      problem_.packed.read(b, lines_of(warp, read_), kind);
      if (decodes_early) sync_block();
      multiply_groups(sums, b, groups);
      problem_.packed.end_copy(lines_of(warp, write_), kind);
      end_copies();
      turn_stages();
    } while (--steps > 0);
  }

  __device__ __forceinline__ void multiply_groups(Sums& sums, const uint32_t (&b)[kSlices][Sums::kCols / 8][2],
                                                  int groups) {
    uint32_t a[kSlices][4];
    const auto load = [&](int group, int slice) {
      load_fragment<Problem::kMajorA>(a[slice], fragment_a_ + read_, 16 * group, slice);
    };
    repeat<kSlices>([&](int slice) { load(0, slice); });
    copy_a();
#pragma unroll
    for (int group = 0; group < Sums::kGroups; ++group) {
      repeat<kSlices>([&](int slice) {
        repeat<Sums::kCols / 8>([&](int n) {
          hk::sm80::mma<typename Problem::Element>(sums.values[group][n], a[slice], b[slice][n][0], b[slice][n][1]);
        });
        if (group + 1 < Sums::kGroups) load(group + 1, slice);
      });
      if (group + 1 == groups) break;
    }
  }

  // Calls function<count>() for a count from 1 to 4, or for the nearest of those.
  template <int kCount = 4, class Function>
  static __device__ __forceinline__ void with_count(int count, Function function) {
    if constexpr (kCount > 1) {
      if (count < kCount) return with_count<kCount - 1>(count, function);
    }
    function.template operator()<kCount>();
  }

  // Each extent has code of its own, since products under a predicate are slow even where it skips them.
  template <int kGroups, int kUsedSlices>
  __device__ __forceinline__ void multiply_steps(Sums& sums, int steps) {
#pragma unroll 1
    do {
      repeat<kSlices>([&](int slice) {
        // The stage's last slice is in registers, so its products hide the first loads from the next stage.
        if (slice == kSlices - 1) end_copies(), sync_block(), turn_stages();
        const int next = (slice + 1) % kSlices;
        repeat<4>([&](int i) {
          load_b(i, next);
          if (i == 1 && slice < kSlices - 1) repeat<4>([&](int j) { copy(4 * slice + j); });
          if (i < kGroups && slice < kUsedSlices) multiply(sums, i, slice);
          if (i < kGroups) load_a(i, next);
        });
      });
    } while (--steps > 0);
  }

  // Warps may reach it from different places in the code.
  static __device__ __forceinline__ void sync_block() { asm volatile("bar.sync 1, %0;" ::"n"(kThreads) : "memory"); }

  __device__ __forceinline__ void turn_stages() {
    write_ = read_;
    read_ = read_ + kStageBytes == schedule_.stages * kStageBytes ? 0 : read_ + kStageBytes;
  }

  // With at least this many, the copies are never more than one tile ahead.
  __device__ __forceinline__ int steps_of(const Tile& tile) const {
    return max(ceil_div(tile.slices, kSlices), schedule_.stages);
  }

  __device__ __forceinline__ void copy(int i) {
    constexpr int kOfB = kLinesOfB / kLinesAtOnce;
    i < kOfB ? problem_.copy_b(target_b_ + write_, i) : problem_.copy_a(target_a_ + write_, i - kOfB);
  }

  __device__ __forceinline__ void copy_a() {
    repeat<kLinesOfA / kLinesAtOnce>([&](int i) { problem_.copy_a(target_a_ + write_, i); });
  }

  // Waits for the oldest stage.
  __device__ __forceinline__ void end_copies() {
    end_copy_group();
    if (schedule_.stages == kLeastStages) wait_for_copy_groups<0>();
    wait_for_copy_groups<kMostStages - 2>();
  }

  // How many steps from this one on can run before the copies must be aimed anew. Once they have reached the next
  // tile, steps run one at a time.
  __device__ __forceinline__ int plain_copies(const Tile& tile, int step) const {
    const int copied = step + schedule_.stages - 1, turn = problem_.turn_step();
    return max((copied < turn ? turn : steps_of(tile)) - copied, 1);
  }

  __device__ __forceinline__ void aim_copies(const Tile& tile, const Tile& next, int step) {
    const int copied = step + schedule_.stages - 1, of_next = copied - steps_of(tile);
    if (of_next == 0) return problem_.begin(next);
    const Tile& own = of_next < 0 ? tile : next;
    if ((of_next < 0 ? copied : of_next) == problem_.turn_step() && own.valid()) problem_.turn(own);
  }

  __device__ __forceinline__ void load_a(int group, int slice) {
    load_fragment<Problem::kMajorA>(a_[group], fragment_a_ + read_, 32 * group, slice);
  }

  __device__ __forceinline__ void load_b(int i, int slice) {
    load_fragment<Problem::kMajorB>(b_[slice % 2][i], fragment_b_ + read_, 16 * i, slice);
  }

  // Where this lane's row of an 8 x 8 matrix lies in a block.
  template <Major kMajor>
  static __device__ __forceinline__ uint32_t place(int across, int down) {
    const int lane = lane_index() % 8;
    return kMajor == Major::kDepth ? swizzled(8 * across + lane, down) : swizzled(8 * down + lane, across);
  }

  // Moving along a line flips bits of the address, which spares a register for each fragment.
  template <Major kMajor>
  static __device__ __forceinline__ void load_fragment(uint32_t (&r)[4], uint32_t first, int offset, int slice) {
    const int line = kMajor == Major::kDepth ? offset : offset / 64 * 64 + slice * kSliceDepth;
    const int col = kMajor == Major::kDepth ? slice * kSliceDepth : offset % 64;
    hk::sm80::load_matrices<kMajor == Major::kWidth>(r, (first ^ 2 * col) + line * kSwizzleBytes);
  }

  __device__ __forceinline__ void multiply(Sums& sums, int group, int slice) const {
    repeat<8>([&](int i) {
      const int n = group % 2 ? 7 - i : i;
      const uint32_t* b = b_[slice % 2][n / 2] + n % 2 * 2;
      hk::sm80::mma<typename Problem::Element>(sums.values[group][n], a_[group], b[0], b[1]);
    });
  }

  Problem& problem_;
  const Schedule& schedule_;
  char* memory_;
  uint32_t fragment_a_, fragment_b_, target_a_, target_b_;  // this thread's first addresses in the first stage
  int read_ = 0, write_ = 0;                                // the offsets of two stages
  int index_ = blockIdx.x;
  uint32_t a_[Sums::kGroups][4], b_[2][4][4];
};

template <class Problem>
__global__ void __launch_bounds__(kThreads, 1)
    multiply_tiles(const __grid_constant__ Schedule schedule,
                   const __grid_constant__ typename Problem::Operands operands) {
  extern __shared__ __align__(1024) char shared_memory[];
  follow_previous_kernel();
  Problem problem(operands);
  Pipeline<Problem>(problem, schedule, shared_memory).run();
}

template <class Problem>
void launch_gemm(const Launcher& launch, int64_t most_tiles, int* tile_counter,
                 const typename Problem::Operands& operands) {
  HK_CHECK(most_tiles <= INT_MAX / 2, "expected fewer than 2^30 tiles, got ", most_tiles, "; split the input");
  const int stages = std::min(kMostStages, launch.most_shared_bytes() / kStageBytes);
  launch(multiply_tiles<Problem>,
         {std::min<int64_t>(most_tiles, launch.multiprocessors), kThreads, stages * kStageBytes},
         Schedule{stages, tile_counter}, operands);
}

}  // namespace hk::moe::sm80
