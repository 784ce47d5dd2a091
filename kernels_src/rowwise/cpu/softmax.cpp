#include "tasks.h"

namespace hk::rowwise {
namespace {
#define HK_SIMD_SOURCE "cpu/softmax_simd.h"
#include "common/cpu/for_each_simd.h"
}  // namespace

void softmax(Context& context, const Rows& rows, const void* x, void* out) {
  const int threads = threads_for(rows);
  float* weights = context.scratch<float>(threads * padded(rows.width));
  for_each_span(rows, out, threads, threads, [&](Span span, int64_t, int thread) {
    HK_SIMD_CALL(softmax(rows.dtype, span, x, weights + thread * padded(rows.width), out));
  });
}

void softmax_backward(Context&, const Rows& rows, const void* grad_out, const void* out, void* grad_x) {
  const int threads = threads_for(rows);
  for_each_span(rows, grad_x, threads, threads, [&](Span span, int64_t, int) {
    HK_SIMD_CALL(softmax_backward(rows.dtype, span, grad_out, out, grad_x));
  });
}

}  // namespace hk::rowwise
