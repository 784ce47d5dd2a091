// A warpgroup's 64 x 128 results in 16 bits, on their way through two blocks of shared memory. Each warp touches only
// its own 16 rows.
#pragma once

#include "common/cuda/sm80/mma.cuh"
#include "cuda/finish.cuh"
#include "tiles.cuh"

namespace hk::gemm::sm90 {

using BlockSums = float[kTileWidth / 2];

// Where the lane's row of the 16 x 16 values from sums[first] on lies, for store_matrices and load_matrices.
__device__ __forceinline__ uint32_t matrices_offset(int first) {
  const int row = 16 * warp_in_group() + own_lane() % 16;
  return first / 32 * kBlockBytes + swizzled(row, first % 32 / 4 + own_lane() / 16);
}

// sums = alpha * sums + beta * the values at `old`
template <class T>
__device__ __forceinline__ void combine(BlockSums& sums, const Finish& finish, uint32_t old) {
  for (float& sum : sums) sum *= finish.alpha;
  if (!finish.reads) return;
#pragma unroll
  for (int first = 0; first < kTileWidth / 2; first += 8) {
    uint32_t pairs[4];
    hk::sm80::load_matrices<false>(pairs, old + matrices_offset(first));
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const float2 values = unpack<T>(pairs[i]);
      float* both = sums + first + 2 * i;
      both[0] = fmaf(finish.beta, values.x, both[0]), both[1] = fmaf(finish.beta, values.y, both[1]);
    }
  }
}

// `row` and `col` are those of the first result.
template <class T>
__device__ __forceinline__ void round_stochastically(BlockSums& sums, const Finish& finish, int row, int col) {
  const uint32_t keys[2] = {finish.key(row + own_row(0)), finish.key(row + own_row(1))};
#pragma unroll
  for (int i = 0; i < kTileWidth / 2; i += 2) {
    const uint32_t noise = noise_of_pair(keys[i / 2 % 2], col / 2 + own_lane() % 4 + i / 4 * 4);
    sums[i] = round_with<T>(sums[i], noise & 0xffff), sums[i + 1] = round_with<T>(sums[i + 1], noise >> 16);
  }
}

template <class T>
__device__ __forceinline__ void put_sums(const BlockSums& sums, uint32_t target) {
#pragma unroll
  for (int first = 0; first < kTileWidth / 2; first += 8)
    store_matrices<T, false>(target + matrices_offset(first), sums + first);
}

// Eight of the 16 values, from the one at `first` on.
__device__ __forceinline__ uint4 shifted(const uint4& low, const uint4& high, int first) {
  uint32_t words[] = {low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w};
#pragma unroll
  for (int i = 0; i < 6; ++i) words[i] = first & 4 ? words[i + 2] : words[i];
#pragma unroll
  for (int i = 0; i < 5; ++i) words[i] = first & 2 ? words[i + 1] : words[i];
  const auto word = [&](int i) { return __funnelshift_r(words[i], words[i + 1], first % 2 * 16); };
  return {word(0), word(1), word(2), word(3)};
}

// Copies what put_sums has written to rows that may start anywhere. Half a warp takes a row: its aligned vectors, and
// the values before and after those.
__device__ __forceinline__ void store_unaligned(uint32_t source, const Matrix& out, int first_row, int first_col) {
  constexpr int kLanes = kTileWidth / kVectorSize;
  const char* blocks = static_cast<const char*>(__cvta_shared_to_generic(source));
  const int lane = own_lane() % kLanes, rows = out.rows - first_row, cols = min(kTileWidth, int(out.cols) - first_col);
  if (cols <= 0) return;
#pragma unroll 4
  for (int i = 0; i < 8; ++i) {
    const int row = 16 * warp_in_group() + 2 * i + own_lane() / kLanes;
    const auto vector_at = [&](unsigned number) {
      return blocks + number / 8 % 2 * kBlockBytes + swizzled(row, number % 8);
    };
    uint16_t* start = static_cast<uint16_t*>(out.data) + (first_row + row) * out.row_stride + first_col;
    const int head = min(int(-(reinterpret_cast<uintptr_t>(start) / 2) % kVectorSize), cols);
    const int tail = cols - unsigned(cols - head) % kVectorSize, col = head + kVectorSize * lane;
    const unsigned edge = lane < kVectorSize ? lane : tail + lane - kVectorSize;
    const uint4 vector = shifted(load_vector(vector_at(lane)), load_vector(vector_at(lane + 1)), head);
    const uint16_t value = reinterpret_cast<const uint16_t*>(vector_at(edge / kVectorSize))[edge % kVectorSize];
    if (row < rows && col < tail) store_vector(start + col, vector);
    if (row < rows && edge < (lane < kVectorSize ? head : cols)) start[edge] = value;
  }
}

}  // namespace hk::gemm::sm90
