#include "common/arithmetic.h"
#include "common/cuda/launch.cuh"
#include "common/cuda/numeric.cuh"
#include "sum_parts.h"

namespace hk::ssm {
namespace {

constexpr int kWarps = 8;

// A block sums 32 results, and its warps take turns among the parts.
__global__ void __launch_bounds__(kWarps* kWarpSize) sum_parts_kernel(Parts parts, void* out, Dtype dtype) {
  __shared__ float by_warp[kWarps][kWarpSize];
  const int warp = threadIdx.x / kWarpSize, lane = own_lane();
  const int64_t index = int64_t(blockIdx.x) * kWarpSize + lane, group = index / parts.width;
  const bool exists = group < parts.groups;
  follow_previous_kernel();

  float sum = 0;
  if (exists) {
    const float* first = parts.data + group * parts.group_stride + (index - group * parts.width);
#pragma unroll 4
    for (int64_t part = warp; part < parts.count; part += kWarps)
      sum += first[part * parts.groups * parts.group_stride];
  }
  by_warp[warp][lane] = sum;
  __syncthreads();
  if (warp > 0 || !exists) return;
  for (int other = 1; other < kWarps; ++other) sum += by_warp[other][lane];
  switch (dtype) {
    case Dtype::kFloat32: static_cast<float*>(out)[index] = sum; break;
    case Dtype::kBFloat16: static_cast<nv_bfloat16*>(out)[index] = __float2bfloat16(sum); break;
    case Dtype::kFloat16: static_cast<half*>(out)[index] = __float2half(sum); break;
  }
}

}  // namespace

void sum_parts(Context& context, const Parts& parts, void* out, Dtype dtype) {
  const Launcher launch(context);
  launch(sum_parts_kernel, {ceil_div(parts.groups * parts.width, kWarpSize), kWarps * kWarpSize}, parts, out, dtype);
}

}  // namespace hk::ssm
