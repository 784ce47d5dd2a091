#include "rows.h"

#include "simd.h"

namespace hk::cpu {
namespace {
#define HK_SIMD_SOURCE "common/cpu/rows_simd.h"
#include "for_each_simd.h"
}  // namespace

void load_row(float* to, const void* from, Dtype dtype, int64_t count) {
  if (dtype == Dtype::kFloat32) {
    std::memcpy(to, from, count * sizeof(float));
  } else {
    HK_SIMD_CALL(convert(to, static_cast<const BFloat16*>(from), count));
  }
}

void store_row(void* to, Dtype dtype, const float* from, int64_t count) {
  if (dtype == Dtype::kFloat32) {
    std::memcpy(to, from, count * sizeof(float));
  } else {
    HK_SIMD_CALL(convert(static_cast<BFloat16*>(to), from, count));
  }
}

void add_row(float* to, const void* from, Dtype dtype, int64_t count, float scale) {
  if (dtype == Dtype::kFloat32) {
    HK_SIMD_CALL(add(to, static_cast<const float*>(from), count, scale));
  } else {
    HK_SIMD_CALL(add(to, static_cast<const BFloat16*>(from), count, scale));
  }
}

}  // namespace hk::cpu
