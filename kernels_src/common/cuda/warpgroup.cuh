// Products by a thread block of four warps, sums[64, N] += a[64, K] @ b[N, K].T, with `a` in registers and `b` in
// blocks of shared memory. The sm90a build has one wgmma read `b` for all; elsewhere each warp does so for mma.sync.
#pragma once

#include "common/cuda/sm80/gemm.cuh"
#include "common/cuda/sm90/wgmma.cuh"
#include "common/cuda/sums.cuh"

namespace hk::warpgroup {

constexpr int kThreads = 4 * kWarpSize;

// 64 rows of 16-bit values, as swizzled blocks of 64 columns.
template <int kCols>
struct alignas(1024) Tile {
  char bytes[kCols / kSwizzleWidth * kBlockBytes];

  __device__ __forceinline__ uint32_t address() const { return shared_address(bytes); }

  // Eight values, from a column that is a multiple of 8.
  __device__ __forceinline__ uint4& vector(int row, int col) {
    return *reinterpret_cast<uint4*>(bytes + col / 64 * kBlockBytes + swizzled(row, col % 64 / 8));
  }
};

// Where a slice of a tile's depth begins, for load_fragment and describe_tile.
template <Major kMajor>
__device__ __forceinline__ uint32_t block_of_slice(uint32_t tile, int slice) {
  return kMajor == Major::kDepth ? tile + slice / 4 * kBlockBytes : tile;
}

// The left side of a product. Its layout is that of Sums<kDepth>, with two adjacent columns in a register.
template <class T, int kDepth>
struct Operand {
  uint32_t slices[kDepth / kSliceDepth][4];

  __device__ __forceinline__ uint32_t& pair(int half, int i) { return slices[i / 4][i / 2 % 2 * 2 + half]; }

  // Calls function(pair, half, i) for the pair that starts at Sums::row(half) and Sums::col(i).
  template <class Function>
  __device__ __forceinline__ void for_each_pair(Function function) {
#pragma unroll
    for (int i = 0; i < kDepth / 4; i += 2) {
      function(pair(0, i), 0, i);
      function(pair(1, i), 1, i);
    }
  }

  static __device__ __forceinline__ Operand rounded(Sums<kDepth>& sums) {
    Operand operand;
    operand.for_each_pair(
        [&](uint32_t& pair, int half, int i) { pair = pack<T>(sums.at(half, i), sums.at(half, i + 1)); });
    return operand;
  }

  // The tile itself, or with Major::kWidth its transpose.
  template <Major kMajor = Major::kDepth>
  static __device__ __forceinline__ Operand read(const Tile<kDepth>& tile) {
    Operand operand;
#pragma unroll
    for (int slice = 0; slice < kDepth / kSliceDepth; ++slice) {
      sm80::load_fragment<kMajor>(operand.slices[slice], block_of_slice<kMajor>(tile.address(), slice),
                                  threadIdx.x / kWarpSize * 16, slice % 4);
    }
    return operand;
  }

  __device__ __forceinline__ void write(Tile<kDepth>& tile) {
    for_each_pair([&](uint32_t pair, int half, int i) {
      reinterpret_cast<uint32_t*>(&tile.vector(Sums<kDepth>::row(half), i / 2 * 8))[threadIdx.x % kLanesPerRow] = pair;
    });
  }
};

// A barrier, after which products see what the threads have written to shared memory.
__device__ __forceinline__ void share_tiles() {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
#endif
  __syncthreads();
}

template <int kCols>
__device__ __forceinline__ auto& flat(Sums<kCols>& sums) {
  return reinterpret_cast<float (&)[kCols / 2]>(sums.values);
}

// clang-format off
#define HK_WGMMA_FROM_REGISTERS(N, TYPE, OPERANDS)                                                       \
  asm volatile("wgmma.mma_async.sync.aligned.m64n" #N "k16.f32." TYPE "." TYPE " {" HK_TEXT_##N "}, " OPERANDS ";" \
               : HK_SUMS_##N : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "n"(int(kMajor)))
#define HK_WGMMA_FROM_REGISTERS_CASE(N, OPERANDS)                                                \
  if constexpr (2 * kCount == N && kIsBFloat16<T>) HK_WGMMA_FROM_REGISTERS(N, "bf16", OPERANDS); \
  if constexpr (2 * kCount == N && !kIsBFloat16<T>) HK_WGMMA_FROM_REGISTERS(N, "f16", OPERANDS);

template <class T, Major kMajor, int kCount>
__device__ __forceinline__ void start_slice(float (&sums)[kCount], const uint32_t (&a)[4], uint64_t b) {
  static_assert(kCount == 32 || kCount == 64);
  HK_WGMMA_FROM_REGISTERS_CASE(64, "{%32, %33, %34, %35}, %36, 1, 1, 1, %37")
  HK_WGMMA_FROM_REGISTERS_CASE(128, "{%64, %65, %66, %67}, %68, 1, 1, 1, %69")
}
// clang-format on

// sums += a @ b.T, or with Major::kWidth, a @ b. Leave the sums and `b` alone until finish() has returned.
template <Major kMajor, class T, int kCols, int kDepth>
__device__ __forceinline__ void start(Sums<kCols>& sums, const Operand<T, kDepth>& a,
                                      const Tile<kMajor == Major::kDepth ? kDepth : kCols>& b) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  const uint64_t description = sm90::describe_tile(b.address());
  sm90::pin(flat(sums));
  sm90::begin_products();
#pragma unroll
  for (int slice = 0; slice < kDepth / kSliceDepth; ++slice) {
    const int offset = block_of_slice<kMajor>(0, slice) / 16 + slice % 4 * sm90::kSliceStep<kMajor>;
    start_slice<T, kMajor>(flat(sums), a.slices[slice], description + offset);
  }
  sm90::commit_products();
#else
#pragma unroll
  for (int slice = 0; slice < kDepth / kSliceDepth; ++slice) {
#pragma unroll
    for (int n = 0; n < kCols / 16; ++n) {
      uint32_t r[4];
      sm80::load_fragment<kMajor>(r, block_of_slice<kMajor>(b.address(), slice), 16 * n, slice % 4);
      sm80::mma<T>(sums.values[2 * n], a.slices[slice], r[0], r[2]);
      sm80::mma<T>(sums.values[2 * n + 1], a.slices[slice], r[1], r[3]);
    }
  }
#endif
}

// Waits for all products but the last kPending. These are their sums.
template <int kPending = 0, class... All>
__device__ __forceinline__ void finish(All&... sums) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  sm90::wait_for_products<kPending>();
  (sm90::pin(flat(sums)), ...);
#endif
}

// 64 rows of sums in shared memory. The padding avoids bank conflicts: 8 in write(), and 4 in write_transposed().
template <int kCols, int kPadding>
struct alignas(16) Staging {
  float values[64][kCols + kPadding];

  __device__ __forceinline__ float& at(int row, int col) { return values[row][col]; }

  __device__ __forceinline__ void write(Sums<kCols>& sums) {
    sums.for_each([&](float first, int half, int i) {
      if (i % 2 == 0) reinterpret_cast<float2&>(at(sums.row(half), sums.col(i))) = {first, sums.at(half, i + 1)};
    });
  }

  __device__ __forceinline__ void write_transposed(Sums<64>& sums) {
    sums.for_each([&](float sum, int half, int i) { at(sums.col(i), sums.row(half)) = sum; });
  }

  // Eight values, from a column that is a multiple of 8.
  __device__ __forceinline__ Floats read(int row, int col) {
    const float4 low = reinterpret_cast<float4&>(at(row, col)), high = reinterpret_cast<float4&>(at(row, col + 4));
    return {{low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w}};
  }

  __device__ __forceinline__ void write(int row, int col, const Floats& f) {
    reinterpret_cast<float4&>(at(row, col)) = {f[0], f[1], f[2], f[3]};
    reinterpret_cast<float4&>(at(row, col + 4)) = {f[4], f[5], f[6], f[7]};
  }
};

}  // namespace hk::warpgroup
