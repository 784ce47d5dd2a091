#include "sum_parts.cuh"

#include "common/arithmetic.h"
#include "common/cuda/any_dtype.cuh"

namespace hk::rowwise {
namespace {

constexpr int kWarps = 16;

// A lane takes one column, and each warp every kWarps-th part.
__global__ void __launch_bounds__(kWarps* kWarpSize)
    sum_parts_kernel(Parts parts, int64_t columns, int64_t width, Dtype dtype, void* grad_weight, void* grad_bias) {
  __shared__ float sums[kWarps * kWarpSize];
  const int64_t column = int64_t(blockIdx.x) * kWarpSize + own_lane();
  const int end = column < columns ? parts.count : 0;
  follow_previous_kernel();

  float sum = 0;
#pragma unroll 8
  for (int part = threadIdx.x / kWarpSize; part < end; part += kWarps) sum += parts.data[part * columns + column];
  sums[threadIdx.x] = sum;
  __syncthreads();
  if (threadIdx.x >= kWarpSize || end == 0) return;
  repeat<kWarps - 1>([&](int warp) { sum += sums[(warp + 1) * kWarpSize + threadIdx.x]; });
  store_value(column < width ? grad_weight : grad_bias, dtype, column < width ? column : column - width, sum);
}

}  // namespace

void sum_parts(const Launcher& launch, const Parts& parts, int64_t width, Dtype dtype, void* grad_weight,
               void* grad_bias) {
  const int64_t columns = grad_bias ? 2 * width : width;
  launch(sum_parts_kernel, {ceil_div(columns, kWarpSize), kWarps * kWarpSize}, parts, columns, width, dtype,
         grad_weight, grad_bias);
}

}  // namespace hk::rowwise
