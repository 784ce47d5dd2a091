// Loads and stores of 16 bytes, and the layout of tiles in shared memory.
#pragma once

#include <cstdint>

namespace hk {

__device__ __forceinline__ uint32_t shared_address(const void* pointer) { return __cvta_generic_to_shared(pointer); }

// For data that the block reads once: it doesn't displace reused data from L1.
__device__ __forceinline__ uint4 load_once(const void* address) {
  uint4 v;
  asm volatile("ld.global.L1::no_allocate.v4.b32 {%0, %1, %2, %3}, [%4];"
               : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w)
               : "l"(address));
  return v;
}

__device__ __forceinline__ uint4 load_vector(const void* address) { return *static_cast<const uint4*>(address); }

__device__ __forceinline__ void store_vector(void* address, const uint4& vector) {
  *static_cast<uint4*>(address) = vector;
}

__device__ __forceinline__ uint4 load_shared(uint32_t address) {
  uint4 v;
  asm volatile("ld.shared.v4.b32 {%0, %1, %2, %3}, [%4];"
               : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w)
               : "r"(address)
               : "memory");
  return v;
}

__device__ __forceinline__ void store_shared(uint32_t address, const uint4& v) {
  asm volatile("st.shared.v4.b32 [%0], {%1, %2, %3, %4};" ::"r"(address), "r"(v.x), "r"(v.y), "r"(v.z), "r"(v.w)
               : "memory");
}

// base + row * row_bytes in one instruction. Left to itself, the compiler hoists the product out of loops, which
// costs two registers a row.
__device__ __forceinline__ const char* row_address(const char* base, uint32_t row, uint32_t row_bytes) {
  asm volatile("mad.wide.u32 %0, %1, %2, %0;" : "+l"(base) : "r"(row), "r"(row_bytes));
  return base;
}

// Starts a copy of 16 bytes to shared memory. If not `valid`, nothing is read and zeros are written.
__device__ __forceinline__ void copy_async(uint32_t destination, const void* source, bool valid) {
  asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2;" ::"r"(destination), "l"(source),
               "r"(valid ? 16 : 0)
               : "memory");
}

__device__ __forceinline__ void wait_for_copies() { asm volatile("cp.async.wait_all;" ::: "memory"); }

// The copies started since the last call form a group, even if there were none. A thread can wait for all but its last
// kPending groups.
__device__ __forceinline__ void end_copy_group() { asm volatile("cp.async.commit_group;" ::: "memory"); }

template <int kPending>
__device__ __forceinline__ void wait_for_copy_groups() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kPending) : "memory");
}

__device__ __forceinline__ void prefetch(const void* address) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
}

// One thread asks for all of these, a multiple of 16. Before Hopper that takes too many instructions, so it does
// nothing.
__device__ __forceinline__ void prefetch_bytes(const void* first, int bytes) {
#if __CUDA_ARCH__ >= 900
  if (bytes > 0) asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(first), "r"(bytes));
#endif
}

// Lines have 128 bytes. All threads call this.
__device__ __forceinline__ void prefetch_lines(const void* first, int lines) {
#if __CUDA_ARCH__ >= 900
  if (threadIdx.x == 0) prefetch_bytes(first, 128 * lines);
#else
  for (int line = threadIdx.x; line < lines; line += blockDim.x) prefetch(static_cast<const char*>(first) + 128 * line);
#endif
}

// Tiles in shared memory have rows of 128 bytes, whose 16-byte chunks are permuted by the row so that a column of
// chunks covers all banks. This is the 128-byte swizzle of TMA and wgmma, given a tile aligned to 1024 bytes.
constexpr int kSwizzleBytes = 128;
constexpr int kSwizzleWidth = 64;  // the same in 16-bit values

__device__ __forceinline__ uint32_t swizzled(int row, int chunk) {
  return row * kSwizzleBytes + (chunk ^ row % 8) * 16;
}

// After this and a barrier, TMA and wgmma see what the thread has written to a tile. It may wait for the thread's
// accesses to global memory too, so start those afterwards.
__device__ __forceinline__ void publish_tiles() {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
#endif
}

// A GEMM's operands come in blocks of 64 x 64. A step of its reduction is one block deep, and takes four slices.
constexpr int kBlockBytes = kSwizzleWidth * kSwizzleBytes;
constexpr int kStepDepth = 64, kSliceDepth = 16;

// Which axis of an operand runs along the 128-byte rows of its blocks.
enum class Major { kDepth, kWidth };

}  // namespace hk
