// Warpgroup matrix products, sums[64, N] += a[64, 16] @ b[N, 16].T, with both operands in swizzled tiles.
//
// Thread (warp w, lane l) holds, in sums[4 * i + 2 * r + c], row 16 * w + 8 * r + l / 4 and column
// 8 * i + 2 * (l % 4) + c.
#pragma once

#include "common/cuda/memory.cuh"
#include "common/cuda/packed.cuh"

namespace hk::sm90 {

// A width-major operand that is wider than 64 continues in the next 64 x 64 block.
__device__ __forceinline__ uint64_t describe_tile(uint32_t tile) {
  constexpr uint64_t kSwizzle128 = 1, kEightRows = 8 * kSwizzleBytes;
  return kSwizzle128 << 62 | kEightRows / 16 << 32 | uint64_t(kBlockBytes) / 16 << 16 | (tile & 0x3ffff) / 16;
}

// What to add to a description to reach the next slice.
template <Major kMajor>
constexpr int kSliceStep = (kMajor == Major::kDepth ? kSliceDepth * 2 : kSliceDepth * kSwizzleBytes) / 16;

__device__ __forceinline__ void begin_products() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }

__device__ __forceinline__ void commit_products() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

template <int kPending>
__device__ __forceinline__ void wait_for_products() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kPending) : "memory");
}

// Keeps the compiler from moving uses of the sums across a wait, which it can't see writing them.
template <int kCount>
__device__ __forceinline__ void pin(float (&sums)[kCount]) {
#pragma unroll
  for (int i = 0; i < kCount; ++i) asm volatile("" : "+f"(sums[i])::"memory");
}

// Writes the thread's share of 16 x 16 sums, those from sums[0] on, as four 8 x 8 matrices. Lane l gives the address
// of row l % 8 of matrix l / 8. Odd matrices hold the sums' lower eight rows, and the last two their right half.
template <class T, bool kTransposed>
__device__ __forceinline__ void store_matrices(uint32_t address, const float* sums) {
  const auto pair = [&](int i) { return pack<T>(sums[2 * i], sums[2 * i + 1]); };
  write_matrices_at<kTransposed>(address, {pair(0), pair(1), pair(2), pair(3)});
}

// A warpgroup writes 64 x 64 sums, those from sums[0] on, to a block.
template <class T, bool kTransposed>
__device__ __forceinline__ void store_block(uint32_t block, const float* sums) {
  const int warp = warp_in_group(), lane = own_lane();
  const int lower = lane / 8 % 2, right = lane / 16;
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const uint32_t offset = kTransposed ? swizzled(8 * right + lane % 8, 2 * warp + lower) + 16 * i * kSwizzleBytes
                                        : swizzled(16 * warp + 8 * lower + lane % 8, 2 * i + right);
    store_matrices<T, kTransposed>(block + offset, sums + 8 * i);
  }
}

// The instruction names each of its N / 2 registers, and the text of an asm statement must be a literal.
// clang-format off
#define HK_TEXT_16 "%0, %1, %2, %3, %4, %5, %6, %7"
#define HK_TEXT_32 HK_TEXT_16 ", %8, %9, %10, %11, %12, %13, %14, %15"
#define HK_TEXT_48 HK_TEXT_32 ", %16, %17, %18, %19, %20, %21, %22, %23"
#define HK_TEXT_64 HK_TEXT_48 ", %24, %25, %26, %27, %28, %29, %30, %31"
#define HK_TEXT_80 HK_TEXT_64 ", %32, %33, %34, %35, %36, %37, %38, %39"
#define HK_TEXT_96 HK_TEXT_80 ", %40, %41, %42, %43, %44, %45, %46, %47"
#define HK_TEXT_112 HK_TEXT_96 ", %48, %49, %50, %51, %52, %53, %54, %55"
#define HK_TEXT_128 HK_TEXT_112 ", %56, %57, %58, %59, %60, %61, %62, %63"
#define HK_TEXT_144 HK_TEXT_128 ", %64, %65, %66, %67, %68, %69, %70, %71"
#define HK_TEXT_256 HK_TEXT_144 \
  ", %72, %73, %74, %75, %76, %77, %78, %79, %80, %81, %82, %83, %84, %85" \
  ", %86, %87, %88, %89, %90, %91, %92, %93, %94, %95, %96, %97, %98, %99" \
  ", %100, %101, %102, %103, %104, %105, %106, %107, %108, %109, %110, %111, %112, %113" \
  ", %114, %115, %116, %117, %118, %119, %120, %121, %122, %123, %124, %125, %126, %127"

#define HK_EIGHT(i) "+f"(sums[i]), "+f"(sums[i + 1]), "+f"(sums[i + 2]), "+f"(sums[i + 3]), \
                    "+f"(sums[i + 4]), "+f"(sums[i + 5]), "+f"(sums[i + 6]), "+f"(sums[i + 7])
#define HK_SUMS_16 HK_EIGHT(0)
#define HK_SUMS_32 HK_SUMS_16, HK_EIGHT(8)
#define HK_SUMS_48 HK_SUMS_32, HK_EIGHT(16)
#define HK_SUMS_64 HK_SUMS_48, HK_EIGHT(24)
#define HK_SUMS_80 HK_SUMS_64, HK_EIGHT(32)
#define HK_SUMS_96 HK_SUMS_80, HK_EIGHT(40)
#define HK_SUMS_112 HK_SUMS_96, HK_EIGHT(48)
#define HK_SUMS_128 HK_SUMS_112, HK_EIGHT(56)
#define HK_SUMS_144 HK_SUMS_128, HK_EIGHT(64)
#define HK_SUMS_256 HK_SUMS_144, HK_EIGHT(72), HK_EIGHT(80), HK_EIGHT(88), HK_EIGHT(96), HK_EIGHT(104), \
                    HK_EIGHT(112), HK_EIGHT(120)

#define HK_WGMMA(N, TYPE, TILES, KEEP, MAJORS)                                                 \
  asm volatile("{ .reg .pred keep; setp.ne.b32 keep, " KEEP ", 0;\n"                           \
               "wgmma.mma_async.sync.aligned.m64n" #N "k16.f32." TYPE "." TYPE                 \
               " {" HK_TEXT_##N "}, " TILES ", keep, 1, 1, " MAJORS "; }"                      \
               : HK_SUMS_##N : "l"(a), "l"(b), "r"(int(keep)), "n"(int(kMajorA)), "n"(int(kMajorB)))
#define HK_WGMMA_CASE(N, ...)                                                                  \
  if constexpr (kWidth == N && kIsBFloat16<T>) HK_WGMMA(N, "bf16", __VA_ARGS__);               \
  if constexpr (kWidth == N && !kIsBFloat16<T>) HK_WGMMA(N, "f16", __VA_ARGS__);

// Starts one product into the first kWidth / 2 sums. Without `keep`, their old values are ignored.
template <class T, int kWidth, Major kMajorA, Major kMajorB, int kCount>
__device__ __forceinline__ void start_product(float (&sums)[kCount], uint64_t a, uint64_t b, bool keep) {
  static_assert(kWidth % 16 == 0 && kWidth >= 16 && (kWidth <= 144 || kWidth == 256) && kWidth / 2 <= kCount);
  HK_WGMMA_CASE(16, "%8, %9", "%10", "%11, %12")
  HK_WGMMA_CASE(32, "%16, %17", "%18", "%19, %20")
  HK_WGMMA_CASE(48, "%24, %25", "%26", "%27, %28")
  HK_WGMMA_CASE(64, "%32, %33", "%34", "%35, %36")
  HK_WGMMA_CASE(80, "%40, %41", "%42", "%43, %44")
  HK_WGMMA_CASE(96, "%48, %49", "%50", "%51, %52")
  HK_WGMMA_CASE(112, "%56, %57", "%58", "%59, %60")
  HK_WGMMA_CASE(128, "%64, %65", "%66", "%67, %68")
  HK_WGMMA_CASE(144, "%72, %73", "%74", "%75, %76")
  HK_WGMMA_CASE(256, "%128, %129", "%130", "%131, %132")
}

#define HK_WGMMA_FROM_REGISTERS(N, TYPE, OPERANDS, KEEP, MAJOR)                                \
  asm volatile("{ .reg .pred keep; setp.ne.b32 keep, " KEEP ", 0;\n"                           \
               "wgmma.mma_async.sync.aligned.m64n" #N "k16.f32." TYPE "." TYPE                 \
               " {" HK_TEXT_##N "}, " OPERANDS ", keep, 1, 1, " MAJOR "; }"                    \
               : HK_SUMS_##N : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "r"(int(keep)), "n"(int(kMajorB)))
#define HK_WGMMA_FROM_REGISTERS_CASE(N, ...)                                                   \
  if constexpr (kWidth == N && kIsBFloat16<T>) HK_WGMMA_FROM_REGISTERS(N, "bf16", __VA_ARGS__); \
  if constexpr (kWidth == N && !kIsBFloat16<T>) HK_WGMMA_FROM_REGISTERS(N, "f16", __VA_ARGS__);

// The same with `a` in registers, as mma.sync takes it. Leave them alone until the product has ended.
template <class T, int kWidth, Major kMajorB, int kCount>
__device__ __forceinline__ void start_product(float (&sums)[kCount], const uint32_t (&a)[4], uint64_t b, bool keep) {
  static_assert(kWidth % 16 == 0 && kWidth >= 16 && kWidth <= 144 && kWidth / 2 <= kCount);
  HK_WGMMA_FROM_REGISTERS_CASE(16, "{%8, %9, %10, %11}, %12", "%13", "%14")
  HK_WGMMA_FROM_REGISTERS_CASE(32, "{%16, %17, %18, %19}, %20", "%21", "%22")
  HK_WGMMA_FROM_REGISTERS_CASE(48, "{%24, %25, %26, %27}, %28", "%29", "%30")
  HK_WGMMA_FROM_REGISTERS_CASE(64, "{%32, %33, %34, %35}, %36", "%37", "%38")
  HK_WGMMA_FROM_REGISTERS_CASE(80, "{%40, %41, %42, %43}, %44", "%45", "%46")
  HK_WGMMA_FROM_REGISTERS_CASE(96, "{%48, %49, %50, %51}, %52", "%53", "%54")
  HK_WGMMA_FROM_REGISTERS_CASE(112, "{%56, %57, %58, %59}, %60", "%61", "%62")
  HK_WGMMA_FROM_REGISTERS_CASE(128, "{%64, %65, %66, %67}, %68", "%69", "%70")
  HK_WGMMA_FROM_REGISTERS_CASE(144, "{%72, %73, %74, %75}, %76", "%77", "%78")
}
// clang-format on

}  // namespace hk::sm90
