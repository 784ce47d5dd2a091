#include "common/cuda/launch.cuh"
#include "mimo/trapezoid.h"

namespace hk::ssm::mimo {
namespace {

constexpr int kThreads = 256;

template <class Pass>
__global__ void __launch_bounds__(kThreads) trapezoid_kernel(const __grid_constant__ Pass pass) {
  const int64_t index = int64_t(blockIdx.x) * kThreads + threadIdx.x;
  follow_previous_kernel();
  if (index < pass.size()) pass.compute(index / pass.heads, index % pass.heads);
}

}  // namespace

template <class Pass>
void trapezoid(Context& context, const Pass& pass) {
  const Launcher launch(context);
  launch(trapezoid_kernel<Pass>, {ceil_div(pass.size(), kThreads), kThreads}, pass);
}

template void trapezoid(Context&, const TrapezoidWeights&);
template void trapezoid(Context&, const TrapezoidGrads&);

}  // namespace hk::ssm::mimo
