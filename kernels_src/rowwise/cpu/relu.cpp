#include "tasks.h"

namespace hk::rowwise {
namespace {
#define HK_SIMD_SOURCE "cpu/relu_simd.h"
#include "common/cpu/for_each_simd.h"
}  // namespace

void keep_positive(Context&, const Rows& rows, const void* gate, const void* values, void* result) {
  const Rows elements{rows.dtype, rows.count * rows.width, 1};
  const int threads = threads_for(elements);
  for_each_span(elements, result, threads, threads, [&](Span span, int64_t, int) {
    const auto run = [&](auto minus_infinity) {
      HK_SIMD_CALL(keep_positive(span, minus_infinity, gate, values, result));
    };
    rows.dtype == Dtype::kFloat32 ? run(int32_t(0xff800000))
                                  : run(int16_t(rows.dtype == Dtype::kBFloat16 ? 0xff80 : 0xfc00));
  });
}

}  // namespace hk::rowwise
