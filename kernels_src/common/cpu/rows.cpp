#include "rows.h"

#include "simd.h"

namespace hk::cpu {
namespace {
#define HK_SIMD_SOURCE "common/cpu/rows_simd.h"
#include "for_each_simd.h"
}  // namespace

void load_row(float* to, const void* from, Dtype dtype, int64_t count) { HK_SIMD_CALL(widen(to, from, dtype, count)); }

void store_row(void* to, Dtype dtype, const float* from, int64_t count) {
  HK_SIMD_CALL(narrow(to, dtype, from, count));
}

void add_row(float* to, const void* from, Dtype dtype, int64_t count, float scale) {
  HK_SIMD_CALL(add(to, from, dtype, count, scale));
}

}  // namespace hk::cpu
