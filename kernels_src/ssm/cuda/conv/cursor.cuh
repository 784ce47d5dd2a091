// A thread's walk through the tokens of a row.
#pragma once

#include <cuda_runtime.h>

#include <cstdint>

namespace hk::ssm::conv {

// The tokens [begin, end).
struct Range {
  int begin, end;

  __device__ __forceinline__ bool has(int token) const { return unsigned(token - begin) < unsigned(end - begin); }
};

// Each access moves on by a token, and touches memory only if it is `wanted`. In assembly these stay predicated and in
// their order, so that all loads of a batch are under way before the first is used.
template <class Bits>
struct Cursor {
  const char* address;
  int64_t stride;  // in bytes

  __device__ __forceinline__ Cursor from(int token) const { return {address + token * stride, stride}; }

  // Zero if not wanted.
  __device__ __forceinline__ Bits load(bool wanted) {
    Bits bits{};
    if constexpr (sizeof(Bits) == 8) {
      asm volatile("{ .reg .pred p; setp.ne.b32 p, %3, 0; @p ld.global.v2.b32 {%0, %1}, [%2]; }"
                   : "+r"(bits.x), "+r"(bits.y)
                   : "l"(address), "r"(int(wanted)));
    } else if (wanted) {
      bits = *reinterpret_cast<const Bits*>(address);
    }
    advance();
    return bits;
  }

  __device__ __forceinline__ void store(Bits bits, bool wanted) {
    if constexpr (sizeof(Bits) == 8) {
      asm volatile("{ .reg .pred p; setp.ne.b32 p, %3, 0; @p st.global.v2.b32 [%2], {%0, %1}; }" ::"r"(bits.x),
                   "r"(bits.y), "l"(address), "r"(int(wanted))
                   : "memory");
    } else if (wanted) {
      *reinterpret_cast<Bits*>(const_cast<char*>(address)) = bits;
    }
    advance();
  }

 private:
  // Left to itself, the compiler computes every address from the start with a 64-bit product.
  __device__ __forceinline__ void advance() { asm("add.s64 %0, %0, %1;" : "+l"(address) : "l"(stride)); }
};

}  // namespace hk::ssm::conv
