// Decoding with weights whose outputs are adjacent. There are too few spans of outputs to fill the GPU, so blocks
// share out the depth too, and a second kernel adds up their parts.
#include <algorithm>

#include "decode.cuh"

namespace hk::moe {
namespace {

constexpr int kWarps = 8, kThreads = kWarps * kWarpSize, kBlockDepth = kWarps * kVectorSize;
constexpr int kResidentBlocks = 4;  // on an SM
static_assert(kThreads == kSpan);

// [slots, count, outputs]. They add up to the projection, with its bias and its low-rank term.
struct Parts {
  float* sums;
  int count, outputs;

  __device__ __forceinline__ float* of(int slot, int part) const {
    return sums + (int64_t(slot) * count + part) * outputs;
  }

  __device__ __forceinline__ float total(int slot, int output) const {
    float sum = 0;
#pragma unroll 8
    for (int part = 0; part < count; ++part) sum += of(slot, part)[output];
    return sum;
  }
};

// A block makes one part of one span of a slot's outputs. Every `share` slots have one row of the input.
template <class T>
__global__ void __launch_bounds__(kThreads, kResidentBlocks)
    project_parts(const T* input, int share, const Weights weights, const Choices choices, const float* low,
                  Parts parts) {
  __shared__ __align__(16) Floats partial[kWarps][kWarpSize];
  const int slots = choices.tokens * choices.top_k, spans = ceil_div(parts.outputs, kSpan), depth = weights.in;
  const int first = blockIdx.x % spans * kSpan, slot = blockIdx.x / spans % slots, part = blockIdx.x / spans / slots;
  const int warp = threadIdx.x / kWarpSize, col = first + own_lane() * kVectorSize;
  follow_previous_kernel();
  const int expert = expert_of(choices.ids[slot], weights.experts);
  if (expert < 0) return;
  const T* columns = static_cast<const T*>(weights.data) + expert * weights.expert_stride + col;

  Floats sums{};
  for (int row = part * kBlockDepth + warp * kVectorSize; row < depth && col < parts.outputs;
       row += parts.count * kBlockDepth) {
    uint4 values[kVectorSize];
    repeat<kVectorSize>([&](int i) { values[i] = load_once(columns + (row + i) * weights.in_stride); });
    const Floats x = widen<T>(load_vector(input + int64_t(slot / share) * depth + row));
    repeat<kVectorSize>([&](int i) { add_scaled(sums, x[i], widen<T>(values[i])); });
  }
  partial[warp][own_lane()] = sums;
  __syncthreads();

  const int output = first + threadIdx.x, ranks = weights.low_rank.b.sizes[1];
  if (output >= parts.outputs) return;
  float sum = part == 0 ? bias_of<T>(weights, expert, output) : 0;
  for (int rank = part; rank < ranks; rank += parts.count) {
    sum = fmaf(factor_at(weights.low_rank.b, expert, rank, output), low[slot * ranks + rank], sum);
  }
  repeat<kWarps>([&](int w) { sum += partial[w][threadIdx.x / kVectorSize][threadIdx.x % kVectorSize]; });
  parts.of(slot, part)[output] = sum;
}

// A thread makes one value of act[slot].
template <class T>
__global__ void __launch_bounds__(kThreads)
    gate_parts(Parts parts, const Choices choices, int experts, const Gate gate, int width, T* act) {
  const int spans = ceil_div(width, kThreads), slot = blockIdx.x / spans;
  const int feature = blockIdx.x % spans * kThreads + threadIdx.x;
  follow_previous_kernel();
  if (feature >= width || expert_of(choices.ids[slot], experts) < 0) return;
  const float up = gate.gating == Gating::kNone ? 0 : parts.total(slot, row_for(gate, width, feature, 1));
  act[int64_t(slot) * width + feature] = T(gated(gate, parts.total(slot, row_for(gate, width, feature, 0)), up));
}

// A block makes 32 values of out[token], and its warps share out the token's slots.
template <class T>
__global__ void __launch_bounds__(kThreads)
    combine_parts(Parts parts, const Choices choices, int experts, const Scores scores, T* out) {
  __shared__ float partial[kWarps][kWarpSize];
  const int runs = ceil_div(parts.outputs, kWarpSize), token = blockIdx.x / runs, warp = threadIdx.x / kWarpSize;
  const int output = blockIdx.x % runs * kWarpSize + own_lane();
  follow_previous_kernel();
  float sum = 0;
  for (int choice = warp; choice < choices.top_k && output < parts.outputs; choice += kWarps) {
    const int slot = token * choices.top_k + choice;
    if (expert_of(choices.ids[slot], experts) >= 0) sum += score_of<T>(scores, slot) * parts.total(slot, output);
  }
  partial[warp][own_lane()] = sum;
  __syncthreads();
  if (warp != 0 || output >= parts.outputs) return;
  for (int w = 1; w < kWarps; ++w) sum += partial[w][own_lane()];
  out[int64_t(token) * parts.outputs + output] = T(sum);
}

template <class T>
Parts project(const Launcher& launch, const Matrix& input, int share, const Weights& weights, const Choices& choices,
              const float* low) {
  const int64_t slots = choices.tokens * choices.top_k, spans = slots * ceil_div(weights.out, kSpan);
  const int64_t steps = ceil_div(weights.in, kBlockDepth);
  const int64_t most = std::clamp<int64_t>(kResidentBlocks * launch.multiprocessors / spans, 1, steps);
  const int count = ceil_div(steps, ceil_div(steps, most));  // no more than shorten the longest
  const Parts parts{launch.context.scratch<float>(slots * count * weights.out), count, int(weights.out)};
  launch(project_parts<T>, {spans * count, kThreads}, static_cast<const T*>(input.data), share, weights, choices, low,
         parts);
  return parts;
}

}  // namespace

void decode_up_transposed(const Launcher& launch, const Matrix& hidden, const Weights& weights, const Choices& choices,
                          const Gate& gate, const float* low, const Matrix& act) {
  with_half_type(act.dtype, [&]<class T>(T) {
    const Parts parts = project<T>(launch, hidden, choices.top_k, weights, choices, low);
    launch(gate_parts<T>, {act.rows * ceil_div(act.cols, kThreads), kThreads}, parts, choices, int(weights.experts),
           gate, int(act.cols), static_cast<T*>(act.data));
  });
}

void decode_down_transposed(const Launcher& launch, const Matrix& act, const Weights& weights, const Choices& choices,
                            const Scores& scores, const float* low, const Matrix& out) {
  with_half_type(out.dtype, [&]<class T>(T) {
    const Parts parts = project<T>(launch, act, 1, weights, choices, low);
    launch(combine_parts<T>, {choices.tokens * ceil_div(weights.out, kWarpSize), kThreads}, parts, choices,
           int(weights.experts), scores, static_cast<T*>(out.data));
  });
}

}  // namespace hk::moe
