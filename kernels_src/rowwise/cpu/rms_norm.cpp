#include "strided.h"

namespace hk::rowwise {
namespace {
#define HK_SIMD_SOURCE "cpu/rms_norm_simd.h"
#include "common/cpu/for_each_simd.h"
}  // namespace

void rms_norm(Context& context, const RmsNorm& norm, const Residual& residual, void* out) {
  const float* gains = widened(context, norm.gains, norm.rows.width);
  const int threads = threads_for(norm.rows);
  const int64_t size = padded(norm.rows.width / norm.groups);
  float* values = context.scratch<float>(threads * size);
  for_each_span(norm.rows, out, threads, threads, [&](Span span, int64_t, int thread) {
    HK_SIMD_CALL(normalize(span, norm, gains, residual, values + thread * size, out));
  });
}

// Each task sums the weight's gradient over its own rows. The tasks follow from the shape alone, so the bits don't
// depend on the number of threads.
void rms_norm_backward(Context& context, const RmsNorm& norm, Strided grad_out, Strided grad_sum,
                       const RmsNormGrads& grads) {
  constexpr int64_t kLeastRows = 16, kMostParts = 64;
  const float* gains = widened(context, norm.gains, norm.rows.width);
  const int threads = threads_for(norm.rows);
  const int64_t width = norm.rows.width, size = padded(width);
  const int64_t tasks = grads.weight ? std::min(ceil_div(norm.rows.count, kLeastRows), kMostParts) : threads;
  float* parts = grads.weight ? context.scratch<float>(tasks * size) : nullptr;
  for_each_span(norm.rows, grads.x, tasks, threads, [&](Span span, int64_t task, int) {
    float* part = parts ? parts + task * size : nullptr;
    if (part) std::fill_n(part, size, 0.f);
    HK_SIMD_CALL(differentiate(span, norm, gains, grad_out, grad_sum, grads, part));
  });
  if (!parts) return;
  for (int64_t task = 1; task < tasks; ++task) cpu::add_row(parts, parts + task * size, Dtype::kFloat32, width);
  cpu::store_row(grads.weight, norm.gains.dtype, parts, width);
}

}  // namespace hk::rowwise
