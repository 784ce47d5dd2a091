// A warp's matrix products, sums[16, 8] += a[16, K] @ b[8, K].T, where K values take 32 bytes.
//
// Lane l holds, in sums[2 * r + c], row 8 * r + l / 4 and column 2 * (l % 4) + c.
#pragma once

#include "common/cuda/numeric.cuh"

namespace hk::sm80 {

// Reads four matrices of 8 rows by 16 bytes. Lane l gives the address of row l % 8 of matrix l / 8.
template <bool kTransposed>
__device__ __forceinline__ void load_matrices(uint32_t (&r)[4], uint32_t address) {
  if constexpr (kTransposed) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(r[0]), "=r"(r[1]), "=r"(r[2]), "=r"(r[3])
                 : "r"(address)
                 : "memory");
  } else {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(r[0]), "=r"(r[1]), "=r"(r[2]), "=r"(r[3])
                 : "r"(address)
                 : "memory");
  }
}

__device__ __forceinline__ uint32_t round_to_tf32(uint32_t value) {
#if __CUDA_ARCH__ >= 900
  asm("cvt.rn.tf32.f32 %0, %0;" : "+r"(value));  // one instruction, where the other takes two
#else
  asm("cvt.rna.tf32.f32 %0, %0;" : "+r"(value));
#endif
  return value;
}

// T = float means TF32: the low 13 bits of each operand are ignored.
template <class T>
__device__ __forceinline__ void mma(float (&sums)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
#define HK_MMA(SHAPE, TYPE)                                                  \
  asm("mma.sync.aligned." SHAPE ".row.col.f32." TYPE "." TYPE                \
      ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])           \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1))
  if constexpr (std::is_same_v<T, float>) {
    HK_MMA("m16n8k8", "tf32");
  } else if constexpr (kIsBFloat16<T>) {
    HK_MMA("m16n8k16", "bf16");
  } else {
    HK_MMA("m16n8k16", "f16");
  }
#undef HK_MMA
}

}  // namespace hk::sm80
