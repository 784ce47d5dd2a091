// A block makes 8 outputs of one layer for all rows. Its warps share out the depth, and load weights straight into the
// fragments of mma.sync: each lane puts 16 adjacent bytes of a weight, and the same of x, where it expects others.
#include <algorithm>

#include "common/arithmetic.h"
#include "common/cuda/launch.cuh"
#include "common/cuda/memory.cuh"
#include "common/cuda/sm80/mma.cuh"
#include "few_rows.h"

namespace hk::gemm {
namespace {

constexpr int kOutputs = 8, kMostWarps = 16, kResidentWarps = 32;  // the last on an SM
constexpr int kEarlyBytes = 12 << 20;
constexpr int kLoadDepth = 4 * kVectorSize, kBatch = 8, kWarpDepth = kBatch * kLoadDepth;

// The first blocks start while the kernel before them still runs, and ask L2 for their weights meanwhile. That is safe
// even if that kernel writes them.
struct Early {
  int blocks, bytes;  // of each row of the weight
};

template <class T>
__global__ void __launch_bounds__(kMostWarps* kWarpSize)
    linears_kernel(const __grid_constant__ Linears call, Early early) {
  __shared__ float2 partial[kMostWarps][kWarpSize];
  int index = 0, first = blockIdx.x * kOutputs;
  for (; first >= call.layers[index].outputs; ++index) first -= round_up(call.layers[index].outputs, kOutputs);
  const Linear& layer = call.layers[index];
  const int warps = blockDim.x / kWarpSize, warp = threadIdx.x / kWarpSize, depth = call.depth;
  const int line = own_lane() / 4, quad = own_lane() % 4;  // an output or a row, and a place in a load
  const T* weight = static_cast<const T*>(layer.weight) + int64_t(min(first + line, layer.outputs - 1)) * depth;
  const T* x = static_cast<const T*>(call.x) + int64_t(line) * depth;
  if (blockIdx.x < early.blocks && warp == 0 && quad == 0) prefetch_bytes(weight, early.bytes);
  follow_previous_kernel();

  float sums[2][4] = {};
  for (int start = warp * kWarpDepth; start < depth; start += warps * kWarpDepth) {
    const auto col = [&](int i) { return start + i * kLoadDepth + quad * kVectorSize; };
    uint4 weights[kBatch];
    repeat<kBatch>([&](int i) { weights[i] = col(i) < depth ? load_once(weight + col(i)) : uint4{}; });
    repeat<kBatch>([&](int i) {
      const uint4 input = line < call.rows && col(i) < depth ? load_vector(x + col(i)) : uint4{};
      sm80::mma<T>(sums[0], {input.x, 0, input.y, 0}, weights[i].x, weights[i].y);
      sm80::mma<T>(sums[1], {input.z, 0, input.w, 0}, weights[i].z, weights[i].w);
    });
  }

  partial[warp][own_lane()] = {sums[0][0] + sums[1][0], sums[0][1] + sums[1][1]};
  __syncthreads();
  for (int i = threadIdx.x; i < call.rows * kOutputs; i += blockDim.x) {
    const int output = first + i % kOutputs;
    if (output >= layer.outputs) continue;
    float sum = layer.bias ? float(static_cast<const T*>(layer.bias)[output]) : 0;
    for (int w = 0; w < warps; ++w) sum += reinterpret_cast<const float*>(partial[w])[i];
    static_cast<T*>(layer.out)[int64_t(i / kOutputs) * layer.outputs + output] = T(sum);
  }
}

}  // namespace

void linears(Context& context, const Linears& call) {
  const Launcher launch(context);
  int64_t blocks = 0;
  for (const Linear& layer : call.layers) blocks += ceil_div(layer.outputs, kOutputs);
  // Blocks are small enough for all to run at once, if that leaves each a few warps.
  const int fitting = launch.multiprocessors * kResidentWarps / blocks;
  const int most_warps = fitting < 3 ? 4 : std::min(fitting, kMostWarps);
  const int steps = ceil_div(call.depth, most_warps * kWarpDepth), warps = ceil_div(call.depth, steps * kWarpDepth);
  Early early{int(std::min<int64_t>(blocks, launch.multiprocessors * (kResidentWarps / warps)))};
  early.bytes = std::min<int64_t>(2 * call.depth, kEarlyBytes / (early.blocks * kOutputs) / 128 * 128);
  with_half_type(call.dtype, [&]<class T>(T) { launch(linears_kernel<T>, {blocks, warps * kWarpSize}, call, early); });
}

}  // namespace hk::gemm
