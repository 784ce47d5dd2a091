// The choice of instruction set at run time. for_each_simd.h compiles the code to choose from.
#pragma once

// Everything that SIMD sources use from outside is included here, before any target is switched on. An inline function
// first seen under a wide target could otherwise become the one copy that the portable path calls too.
#include <algorithm>
#include <cstdint>
#include <cstring>
#include <type_traits>
#include <utility>

#ifdef __x86_64__
#include <immintrin.h>
#endif

#include "common/arithmetic.h"
#include "common/context.h"

namespace hk::cpu {

enum class Simd { kPortable, kAvx2, kAvx512 };

// What multiplies bf16 matrices fastest. All but the first come only with Simd::kAvx512.
enum class Bf16Unit { kWidened, kDotProduct, kAmx };

// The best that the CPU has and ATEN_CPU_CAPABILITY allows. Both are fixed at the first call.
Simd simd();
Bf16Unit bf16_unit();

// The upper half of a float.
struct BFloat16 {
  uint16_t bits;
};

}  // namespace hk::cpu

// Makes a call, written without its namespace, to the version of a function for this CPU.
#ifdef __x86_64__
#define HK_SIMD_CALL(call)                                      \
  (::hk::cpu::simd() == ::hk::cpu::Simd::kAvx512 ? avx512::call \
   : ::hk::cpu::simd() == ::hk::cpu::Simd::kAvx2 ? avx2::call   \
                                                 : portable::call)
#else
#define HK_SIMD_CALL(call) (portable::call)
#endif

// The lanes of two vectors at constant indices.
#ifdef __clang__
#define HK_SHUFFLE(Indices, a, b, ...) __builtin_shufflevector(a, b, __VA_ARGS__)
#else
#define HK_SHUFFLE(Indices, a, b, ...) __builtin_shuffle(a, b, Indices{__VA_ARGS__})
#endif

// Arrays of vectors stay in registers only if their functions are inlined and their loops unrolled.
#define HK_INLINE [[gnu::always_inline]] inline
#define HK_LAMBDA __attribute__((always_inline))
#define HK_UNROLL _Pragma("GCC unroll 32")
