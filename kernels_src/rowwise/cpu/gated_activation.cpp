#include "strided.h"

namespace hk::rowwise {
namespace {
#define HK_SIMD_SOURCE "cpu/gated_activation_simd.h"
#include "common/cpu/for_each_simd.h"
}  // namespace

void gated_activation(Context&, const GatedActivation& gated, void* out) {
  const int threads = threads_for(gated.rows);
  for_each_span(gated.rows, out, threads, threads,
                [&](Span span, int64_t, int) { HK_SIMD_CALL(forward(span, gated, out)); });
}

void gated_activation_backward(Context&, const GatedActivation& gated, Strided grad_out, void* grad_gate, void* grad_up,
                               int64_t stride) {
  const int threads = threads_for(gated.rows);
  for_each_span(gated.rows, grad_gate, threads, threads, [&](Span span, int64_t, int) {
    HK_SIMD_CALL(backward(span, gated, grad_out, grad_gate, grad_up, stride));
  });
}

}  // namespace hk::rowwise
