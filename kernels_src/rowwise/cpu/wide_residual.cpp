#include <algorithm>
#include <cmath>
#include <numeric>
#include <vector>

#include "common/cpu/parallel.h"
#include "common/cpu/rows.h"
#include "decoder.h"

namespace hk::rowwise {

void wide_residual(Context&, const WideResidual& step) {
  const Dtype dtype = step.rows.dtype;
  const int64_t count = step.rows.count, width = step.rows.width;
  std::vector<float> gains(width);
  if (step.weight) cpu::load_row(gains.data(), step.weight, dtype, width);
  cpu::parallel_tasks(count, cpu::threads_for(count * width), [&](int64_t row, int) {
    float values[WideResidual::kMostWidth];
    const int64_t at = row * width, bytes = at * size_of(dtype);
    std::copy_n(step.residual + at, width, values);
    if (step.branch) {
      cpu::add_row(values, static_cast<const char*>(step.branch) + bytes, dtype, width);
      std::copy_n(values, width, step.sum + at);
    }
    if (!step.weight) return;
    const float scale = 1 / std::sqrt(std::transform_reduce(values, values + width, values, 0.f) / width + step.eps);
    for (int64_t i = 0; i < width; ++i) values[i] *= scale * gains[i];
    cpu::store_row(static_cast<char*>(step.normed) + bytes, dtype, values, width);
  });
}

}  // namespace hk::rowwise
