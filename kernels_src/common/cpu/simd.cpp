#include "simd.h"

#include <cstdlib>
#include <string_view>

#ifdef __x86_64__
#include <cpuid.h>
#endif
#ifdef __linux__
#include <sys/syscall.h>
#include <unistd.h>
#endif

namespace hk::cpu {
namespace {

#ifdef __x86_64__

Simd supported() {
  if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma")) return Simd::kPortable;
  const bool avx512 = __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
                      __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
  return avx512 ? Simd::kAvx512 : Simd::kAvx2;
}

// Linux lets a process use the tile registers only after it has asked for them.
bool acquire_amx() {
#ifdef __linux__
  constexpr unsigned kBf16AndTiles = 1u << 22 | 1u << 24;
  constexpr int kRequestPermission = 0x1023, kTileData = 18;
  unsigned eax, ebx, ecx, edx;
  return __get_cpuid_count(7, 0, &eax, &ebx, &ecx, &edx) && (edx & kBf16AndTiles) == kBf16AndTiles &&
         syscall(SYS_arch_prctl, kRequestPermission, kTileData) == 0;
#else
  return false;
#endif
}

Bf16Unit fastest_bf16_unit() {
  if (simd() != Simd::kAvx512) return Bf16Unit::kWidened;
  if (acquire_amx()) return Bf16Unit::kAmx;
  // Intel's cores issue the dot product at no more than half the rate of FMA, which cancels its double width.
  return __builtin_cpu_supports("avx512bf16") && __builtin_cpu_is("amd") ? Bf16Unit::kDotProduct : Bf16Unit::kWidened;
}

#else

Simd supported() { return Simd::kPortable; }
Bf16Unit fastest_bf16_unit() { return Bf16Unit::kWidened; }

#endif

Simd allowed() {
  const char* setting = std::getenv("ATEN_CPU_CAPABILITY");
  const std::string_view name = setting ? setting : "";
  return name == "default" ? Simd::kPortable : name == "avx2" ? Simd::kAvx2 : Simd::kAvx512;
}

}  // namespace

Simd simd() {
  static const Simd level = std::min(supported(), allowed());
  return level;
}

Bf16Unit bf16_unit() {
  static const Bf16Unit unit = fastest_bf16_unit();
  return unit;
}

}  // namespace hk::cpu
