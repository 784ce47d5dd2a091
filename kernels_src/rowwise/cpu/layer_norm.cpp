#include "common/cpu/rows.h"
#include "tasks.h"

namespace hk::rowwise {
namespace {
#define HK_SIMD_SOURCE "cpu/layer_norm_simd.h"
#include "common/cpu/for_each_simd.h"

// A weight or bias as a padded row of floats.
const float* widened(Context& context, const LayerNorm& norm, const void* parameter, float if_absent) {
  const int64_t width = norm.rows.width;
  if (parameter && norm.parameter_dtype == Dtype::kFloat32 && width == padded(width)) {
    return static_cast<const float*>(parameter);
  }
  float* row = context.scratch<float>(padded(width));
  if (parameter) {
    cpu::load_row(row, parameter, norm.parameter_dtype, width);
    std::fill(row + width, row + padded(width), 0.f);
  } else {
    std::fill_n(row, padded(width), if_absent);
  }
  return row;
}

}  // namespace

void layer_norm(Context& context, const LayerNorm& norm, const void* bias, float eps, void* out) {
  const float *gains = widened(context, norm, norm.weight, 1), *offsets = widened(context, norm, bias, 0);
  const int threads = threads_for(norm.rows);
  for_each_span(norm.rows, out, threads, threads,
                [&](Span span, int64_t, int) { HK_SIMD_CALL(normalize(span, norm, gains, offsets, eps, out)); });
}

// Each task sums the weight's and the bias's gradients over its own rows. The tasks follow from the shape alone, so the
// bits don't depend on the number of threads.
void layer_norm_backward(Context& context, const LayerNorm& norm, const void* grad_out, const LayerNormGrads& grads) {
  constexpr int64_t kLeastRows = 16, kMostParts = 64, kColumnsPerTask = 1024;
  const float* gains = widened(context, norm, norm.weight, 1);
  const int threads = threads_for(norm.rows);
  const int64_t width = norm.rows.width, part_size = 2 * padded(width);
  const int64_t tasks = grads.weight ? std::min(ceil_div(norm.rows.count, kLeastRows), kMostParts) : threads;
  float* parts = grads.weight ? context.scratch<float>(tasks * part_size) : nullptr;
  for_each_span(norm.rows, grads.x, tasks, threads, [&](Span span, int64_t task, int) {
    float* part = parts ? parts + task * part_size : nullptr;
    if (part) std::fill_n(part, part_size, 0.f);
    HK_SIMD_CALL(differentiate(span, norm, gains, grad_out, grads.x, part));
  });
  if (!parts) return;
  cpu::parallel_tasks(ceil_div(width, kColumnsPerTask), cpu::threads_for(tasks * part_size), [&](int64_t task, int) {
    const int64_t first = task * kColumnsPerTask, last = std::min(first + kColumnsPerTask, width);
    HK_SIMD_CALL(add_up(parts, tasks, part_size, first, last, norm.parameter_dtype, grads.weight));
    HK_SIMD_CALL(add_up(parts + padded(width), tasks, part_size, first, last, norm.parameter_dtype, grads.bias));
  });
}

}  // namespace hk::rowwise
