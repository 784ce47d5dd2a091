// The backward of the gate and of the routing weights, one warp a row.
#include "common/cuda/memory.cuh"
#include "gate.cuh"
#include "kernels.cuh"

namespace hk::moe {
namespace {

constexpr int kWarps = 4;

// Eight gate values and their up values, as they lie in a row of the pre-activation or of its gradient.
template <class T, Gating kGating>
struct GateAndUp {
  Floats gate{}, up{};

  __device__ __forceinline__ void load(const T* row, int col, int width) {
    if constexpr (kGating == Gating::kInterleaved) {
      const Floats halves[] = {widen<T>(load_once(row + 2 * col)), widen<T>(load_once(row + 2 * col + kVectorSize))};
#pragma unroll
      for (int i = 0; i < kVectorSize; ++i) gate[i] = halves[i / 4][i % 4 * 2], up[i] = halves[i / 4][i % 4 * 2 + 1];
    } else {
      gate = widen<T>(load_once(row + col));
      if constexpr (kGating == Gating::kHalves) up = widen<T>(load_once(row + width + col));
    }
  }

  __device__ __forceinline__ void store(T* row, int col, int width) const {
    if constexpr (kGating == Gating::kInterleaved) {
      Floats halves[2];
#pragma unroll
      for (int i = 0; i < kVectorSize; ++i) halves[i / 4][i % 4 * 2] = gate[i], halves[i / 4][i % 4 * 2 + 1] = up[i];
      store_vector(row + 2 * col, narrow<T>(halves[0]));
      store_vector(row + 2 * col + kVectorSize, narrow<T>(halves[1]));
    } else {
      store_vector(row + col, narrow<T>(gate));
      if constexpr (kGating == Gating::kHalves) store_vector(row + width + col, narrow<T>(up));
    }
  }
};

template <class T, Gating kGating>
__global__ void __launch_bounds__(kWarps * kWarpSize)
    gate_backward_rows(const T* pre, const Routing routing, const Scores scores, const Gate gate, T* grad_pre,
                       T* scaled_act, float* grad_scores, int width) {
  follow_previous_kernel();
  const int64_t row = int64_t(blockIdx.x) * kWarps + threadIdx.x / kWarpSize;
  const int lane = threadIdx.x % kWarpSize;
  // A skipped slot has no row. There are at least as many warps as slots, so the warp of that number writes its zero.
  if (lane == 0 && row < routing.tokens * routing.top_k && routing.slot_row[row] < 0) grad_scores[row] = 0;
  if (row >= routing.offsets[routing.experts]) return;

  const int slot = routing.row_slot[row];
  const float score = slot < 0 ? 0 : score_of<T>(scores, slot);
  const int64_t pre_offset = row * width * (kGating == Gating::kNone ? 1 : 2);
  float grad_score = 0;
  for (int col = lane * kVectorSize; col < width; col += kWarpSize * kVectorSize) {
    GateAndUp<T, kGating> input, grad;
    Floats scaled{};
    if (slot >= 0) {
      const Floats g = widen<T>(load_once(scaled_act + row * width + col));
      input.load(pre + pre_offset, col, width);
      with_gate_math(gate, [&](auto math) {
#pragma unroll
        for (int i = 0; i < kVectorSize; ++i) {
          const Sloped a = math.activate(input.gate[i]);
          const Sloped b = kGating == Gating::kNone ? Sloped{1, 0} : math.factor(input.up[i]);
          grad_score = fmaf(g[i], a.value * b.value, grad_score);
          scaled[i] = score * (a.value * b.value);
          grad.gate[i] = score * g[i] * a.slope * b.value;
          grad.up[i] = score * g[i] * a.value * b.slope;
        }
      });
    }
    grad.store(grad_pre + pre_offset, col, width);
    store_vector(scaled_act + row * width + col, narrow<T>(scaled));
  }
  grad_score = warp_sum(grad_score);
  if (lane == 0 && slot >= 0) grad_scores[slot] = grad_score;
}

}  // namespace

void gate_backward(const Launcher& launch, const Matrix& pre, const Routing& routing, const Scores& scores,
                   const Gate& gate, const Matrix& grad_pre, const Matrix& scaled_act, float* grad_scores) {
  with_half_type(pre.dtype, [&](auto type) {
    using T = decltype(type);
    const auto kernel = gate.gating == Gating::kNone     ? gate_backward_rows<T, Gating::kNone>
                        : gate.gating == Gating::kHalves ? gate_backward_rows<T, Gating::kHalves>
                                                         : gate_backward_rows<T, Gating::kInterleaved>;
    launch(kernel, {ceil_div(pre.rows, kWarps), kWarps * kWarpSize}, static_cast<const T*>(pre.data), routing, scores,
           gate, static_cast<T*>(grad_pre.data), static_cast<T*>(scaled_act.data), grad_scores, int(scaled_act.cols));
  });
}

}  // namespace hk::moe
