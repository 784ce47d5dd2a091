#include "common/cuda/any_dtype.cuh"
#include "common/cuda/launch.cuh"
#include "mimo/step_sizes.h"

namespace hk::ssm::mimo {
namespace {

constexpr int kThreads = 128;

__global__ void __launch_bounds__(kThreads) step_sizes_kernel(const __grid_constant__ StepSizes sizes) {
  const int64_t index = int64_t(blockIdx.x) * kThreads + threadIdx.x;
  follow_previous_kernel();
  if (index >= sizes.batch * sizes.heads) return;
  sizes.compute(index, [](const View& view, int64_t offset) { return load_value(view.data, view.dtype, offset); });
}

}  // namespace

void step_sizes(Context& context, const StepSizes& sizes) {
  const Launcher launch(context);
  launch(step_sizes_kernel, {ceil_div(sizes.batch * sizes.heads, kThreads), kThreads}, sizes);
}

}  // namespace hk::ssm::mimo
