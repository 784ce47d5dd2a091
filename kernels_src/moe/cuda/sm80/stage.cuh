// A stage of the GEMM in pipeline.cuh, and how threads copy to it.
#pragma once

#include "common/cuda/memory.cuh"
#include "cuda/kernels.cuh"

namespace hk::moe::sm80 {

constexpr int kTileRows = 128, kTileCols = 256;
constexpr int kWarps = 8, kThreads = kWarps * kWarpSize;
constexpr int kFindingWarp = kWarps - 1;           // which has the least work in a short tile
constexpr int kSlices = kStepDepth / kSliceDepth;  // in a step
constexpr int kLeastStages = 2, kMostStages = 3;

// A stage holds two blocks of `a` and four of `b`. Each warp copies adjacent lines of each, four at a time.
constexpr int kLinesOfA = kTileRows / kWarps, kLinesOfB = kTileCols / kWarps, kLinesAtOnce = 4;
constexpr int kBytesOfA = kTileRows * kSwizzleBytes, kStageBytes = kBytesOfA + kTileCols * kSwizzleBytes;
constexpr int kWarpBytesOfB = kLinesOfB * kSwizzleBytes;

// Read anew at each use. Otherwise the compiler hoists all that follows from it, and has no registers for the products.
__device__ __forceinline__ unsigned thread_index() {
  unsigned index;
  asm volatile("mov.u32 %0, %%tid.x;" : "=r"(index));
  return index;
}
__device__ __forceinline__ unsigned warp_index() { return thread_index() / kWarpSize; }
__device__ __forceinline__ unsigned lane_index() { return thread_index() % kWarpSize; }

// Where in its operand's blocks a thread's first copy lies.
template <int kLines>
struct CopyPlace {
  static __device__ __forceinline__ int block() { return warp_index() * kLines / 64; }
  static __device__ __forceinline__ int first_line() { return warp_index() * kLines % 64; }
  static __device__ __forceinline__ int line() { return first_line() + lane_index() / 8; }
  static __device__ __forceinline__ int col() { return lane_index() % 8 * kVectorSize; }
};

// A thread's copy number `i`, given where its first goes. If not `valid`, nothing is read and zeros are written.
__device__ __forceinline__ void copy_vector(uint32_t target, int i, const void* source, bool valid) {
  asm volatile(
      "{.reg .pred skip; setp.eq.u32 skip, %2, 0;\n"
      "cp.async.cg.shared.global.L2::128B [%0], [%1], 16, skip;}" ::"r"((target ^ i % 2 * 64) +
                                                                        i * kLinesAtOnce * kSwizzleBytes),
      "l"(source), "r"(uint32_t(valid))
      : "memory");
}

// What is left of a matrix of 16-bit values, from a thread's next copy on.
template <Major kMajor, int kLines>
class Window {
 public:
  __device__ __forceinline__ void aim(const void* matrix, int rows, int cols, int64_t stride, int row, int col) {
    next_ = static_cast<const uint16_t*>(matrix) + row * stride + col;
    distance_ = kLinesAtOnce * stride * sizeof(uint16_t);
    width_left_ = kMajor == Major::kDepth ? rows - row : cols - col;
    depth_left_ = kMajor == Major::kDepth ? cols - col : rows - row;
  }

  __device__ __forceinline__ void close() { depth_left_ = 0; }

  // A step's copies must come in order. The last one moves the window to the next step.
  __device__ __forceinline__ void copy(uint32_t target, int i) {
    constexpr int kCopies = kLines / kLinesAtOnce;
    const int rows = kMajor == Major::kDepth ? width_left_ : depth_left_;
    const int cols = kMajor == Major::kDepth ? depth_left_ : width_left_;
    copy_vector(target, i, next_, i * kLinesAtOnce < (cols > 0 ? rows : 0));
    if (i + 1 < kCopies) return move(distance_);
    move(kMajor == Major::kDepth ? kSwizzleBytes - i * distance_ : (kStepDepth / kLinesAtOnce - i) * distance_);
    depth_left_ -= kStepDepth;
  }

 private:
  // Left to itself, the compiler keeps a pointer for each copy.
  __device__ __forceinline__ void move(int64_t bytes) {
    asm volatile("add.s64 %0, %0, %1;" : "+l"(next_) : "l"(bytes));
  }

  const void* next_;
  int64_t distance_;
  int width_left_, depth_left_;
};

}  // namespace hk::moe::sm80
