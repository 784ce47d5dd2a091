// Compiles the file named by HK_SIMD_SOURCE once for each instruction set, after vector.h, into the namespaces
// portable, avx2 and avx512. HK_SIMD_CALL chooses among them.
//
// Include this inside an unnamed namespace, with simd.h and every ordinary header already included. The source and
// its parts have no include guards and include no ordinary header.

#define HK_SIMD_BITS 128
namespace portable {
#include "common/cpu/vector.h"
#include HK_SIMD_SOURCE
}  // namespace portable
#undef HK_SIMD_BITS

#ifdef __x86_64__

#define HK_PRAGMA(text) _Pragma(#text)
#ifdef __clang__
#define HK_BEGIN_TARGET(features) \
  HK_PRAGMA(clang attribute push(__attribute__((target(features))), apply_to = function))
#define HK_END_TARGET HK_PRAGMA(clang attribute pop)
#else
#define HK_BEGIN_TARGET(features) HK_PRAGMA(GCC push_options) HK_PRAGMA(GCC target(features))
#define HK_END_TARGET HK_PRAGMA(GCC pop_options)
#endif

#define HK_SIMD_BITS 256
HK_BEGIN_TARGET("avx2,fma")
namespace avx2 {
#include "common/cpu/vector.h"
#include HK_SIMD_SOURCE
}  // namespace avx2
HK_END_TARGET
#undef HK_SIMD_BITS

#define HK_SIMD_BITS 512
HK_BEGIN_TARGET("avx2,fma,avx512f,avx512bw,avx512dq,avx512vl")
namespace avx512 {
#include "common/cpu/vector.h"
#include HK_SIMD_SOURCE
}  // namespace avx512
HK_END_TARGET
#undef HK_SIMD_BITS

#endif
