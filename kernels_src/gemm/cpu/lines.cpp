#include "lines.h"

#include "common/cpu/simd.h"
#include "rounding.h"

namespace hk::gemm {
namespace {
#define HK_SIMD_SOURCE "cpu/lines_simd.h"
#include "common/cpu/for_each_simd.h"
}  // namespace

float dot(const void* a, const void* b, Dtype dtype, int64_t count) { return HK_SIMD_CALL(in(dtype).dot(a, b, count)); }

float total(const void* from, Dtype dtype, int64_t count) { return HK_SIMD_CALL(in(dtype).total(from, count)); }

void finish(float* sums, const Line& line, const Epilogue& epilogue) {
  HK_SIMD_CALL(in(line.dtype).finish(sums, line, epilogue));
}

void negative_terms(const float* dots, float bias, const float* scales, int64_t count, float* loss, void* grads,
                    Dtype dtype) {
  HK_SIMD_CALL(in(dtype).negative_terms(dots, bias, scales, count, loss, grads));
}

}  // namespace hk::gemm
