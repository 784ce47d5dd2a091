#include <cuda_runtime.h>

#include <algorithm>
#include <stdexcept>

#include "scale.h"

namespace {

constexpr int kThreads = 256;
constexpr int64_t kMaxBlocks = 65536;

__global__ void scale_kernel(const float* x, float* out, int64_t count, float factor) {
  const int64_t step = int64_t{gridDim.x} * kThreads;
  for (int64_t i = int64_t{blockIdx.x} * kThreads + threadIdx.x; i < count; i += step) out[i] = x[i] * factor;
}

}  // namespace

void scale(const float* x, float* out, int64_t count, float factor, void* stream) {
  if (count == 0) return;
  const auto blocks = static_cast<unsigned>(std::min((count + kThreads - 1) / kThreads, kMaxBlocks));
  scale_kernel<<<blocks, kThreads, 0, static_cast<cudaStream_t>(stream)>>>(x, out, count, factor);
  if (const cudaError_t error = cudaGetLastError()) throw std::runtime_error(cudaGetErrorString(error));
}
