// Two 16-bit floats in a register, and a warp's 8 x 8 matrices of them.
//
// In a matrix, lane l holds row l / 4, and columns 2 * (l % 4) and the next.
#pragma once

#include "common/cuda/numeric.cuh"

namespace hk {

// Arithmetic on both values at once. Each operation rounds to T.
template <class T>
struct Packed {
  using Native = std::conditional_t<kIsBFloat16<T>, nv_bfloat162, half2>;
  static constexpr uint32_t kOnes = kIsBFloat16<T> ? 0x3f803f80 : 0x3c003c00;

  static __device__ __forceinline__ uint32_t add(uint32_t a, uint32_t b) { return bits(__hadd2_rn(of(a), of(b))); }
  static __device__ __forceinline__ uint32_t mul(uint32_t a, uint32_t b) { return bits(__hmul2_rn(of(a), of(b))); }
  static __device__ __forceinline__ uint32_t neg(uint32_t a) { return bits(__hneg2(of(a))); }
  static __device__ __forceinline__ uint32_t fma(uint32_t a, uint32_t b, uint32_t c) {
    return bits(__hfma2(of(a), of(b), of(c)));
  }

 private:
  static __device__ __forceinline__ Native of(uint32_t pair) { return reinterpret_cast<Native&>(pair); }
  static __device__ __forceinline__ uint32_t bits(Native pair) { return reinterpret_cast<uint32_t&>(pair); }
};

__device__ __forceinline__ uint32_t transposed(uint32_t matrix) {
  asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(matrix));
  return matrix;
}

// From Hopper on: writes four matrices, or their transposes, to shared memory. Lane l gives the address of row l % 8 of
// matrix l / 8.
template <bool kTransposed>
__device__ __forceinline__ void write_matrices_at(uint32_t address, const uint32_t (&matrices)[4]) {
#define HK_STMATRIX(FORM)                                                                                 \
  asm volatile("stmatrix.sync.aligned.m8n8.x4" FORM ".shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(address), \
               "r"(matrices[0]), "r"(matrices[1]), "r"(matrices[2]), "r"(matrices[3])                     \
               : "memory")
  if constexpr (kTransposed) {
    HK_STMATRIX(".trans");
  } else {
    HK_STMATRIX("");
  }
#undef HK_STMATRIX
}

// The same on any GPU. row_address(matrix, row) says where 16 bytes go.
template <bool kTransposed = false, class RowAddress>
__device__ __forceinline__ void write_matrices(const uint32_t (&matrices)[4], RowAddress row_address) {
  const int lane = own_lane();
#if __CUDA_ARCH__ >= 900
  write_matrices_at<kTransposed>(row_address(lane / 8, lane % 8), matrices);
#else
  __syncwarp();  // as stmatrix does: other lanes may have just read these rows
#pragma unroll
  for (int matrix = 0; matrix < 4; ++matrix) {
    const uint32_t pair = kTransposed ? transposed(matrices[matrix]) : matrices[matrix];
    asm volatile("st.shared.b32 [%0], %1;" ::"r"(row_address(matrix, lane / 4) + lane % 4 * 4), "r"(pair) : "memory");
  }
#endif
}

}  // namespace hk
