// The two projections of decoding for packed weights. A block takes 16 rows of them, and its warps share out the
// strips.
#include "common/cuda/strip.cuh"
#include "decode.cuh"

namespace hk::moe {
namespace {

constexpr int kUpWarps = 4, kLeastDownWarps = 8;

// Adds up the lanes' terms for their two rows over the block. Thread t gets the sums of rows t and t + 8, for t < 8.
__device__ __forceinline__ float2 block_sums(const float (&terms)[2]) {
  __shared__ float2 partial[kMostStripWarps][8];
  const float2 own{warp_sum<4>(terms[0]), warp_sum<4>(terms[1])};
  if (own_lane() % 4 == 0) partial[threadIdx.x / kWarpSize][own_lane() / 4] = own;
  __syncthreads();
  float2 sums{};
  if (threadIdx.x >= 8) return sums;
  for (int warp = 0; warp < blockDim.x / kWarpSize; ++warp) {
    sums.x += partial[warp][threadIdx.x].x, sums.y += partial[warp][threadIdx.x].y;
  }
  return sums;
}

// The threads that share a row, counted over the block.
__device__ __forceinline__ int row_sharer() { return threadIdx.x / kWarpSize * 4 + own_lane() % 4; }
__device__ __forceinline__ int row_sharers() { return blockDim.x / 8; }

// A block makes 8 values of act[slot] from their gate and up rows, or without a gate 16.
template <class T, Format kFormat>
__global__ void __launch_bounds__(kMostStripWarps* kWarpSize)
    decode_up(const T* hidden, const __grid_constant__ Weights weights, const Choices choices, const Gate gate,
              const float* low, T* act) {
  constexpr int kBatch = strips_per_batch(kFormat);
  if (!low) follow_previous_kernel();
  const bool has_gate = gate.gating != Gating::kNone;
  const int slots = choices.tokens * choices.top_k, depth = weights.in,
            width = has_gate ? weights.out / 2 : weights.out;
  const int slot = blockIdx.x % slots, first = blockIdx.x / slots * (has_gate ? 8 : kStripRows);
  const int expert = expert_of(choices.ids[slot], weights.experts);
  if (expert < 0) return follow_previous_kernel();
  const T* input = hidden + int64_t(slot / int(choices.top_k)) * depth;
  const auto row = [&](int lower) {
    return has_gate ? row_for(gate, width, first + strip_row(0), lower) : min(first + strip_row(lower), width - 1);
  };

  const auto rows = StripRows::at<kFormat>(weights.packed, expert, row);
  float terms[2] = {};
  for (int base = threadIdx.x / kWarpSize * kBatch; base * kStripCols < depth;
       base += blockDim.x / kWarpSize * kBatch) {
    StripBatch<T, kFormat>(weights.packed, rows, base).template multiply_thin<1>(terms, input);
  }
  if (low) follow_previous_kernel();
  const int ranks = weights.low_rank.b.sizes[1];
#pragma unroll 1
  for (int rank = row_sharer(); rank < ranks; rank += row_sharers()) {
    expand(terms, weights.low_rank.b, expert, rank, low[slot * ranks + rank], row);
  }
  if (row_sharer() == 0) repeat<2>([&](int lower) { terms[lower] += bias_of<T>(weights, expert, row(lower)); });

  const float2 sums = block_sums(terms);
  if (threadIdx.x >= 8) return;
  T* out = act + int64_t(slot) * width + first + threadIdx.x;
  out[0] = T(gated(gate, sums.x, sums.y));
  if (!has_gate && first + 8 < width) out[8] = T(gated(gate, sums.y, 0));
}

// A block makes 16 values of out[token], from the strips of all the token's slots.
template <class T, Format kFormat>
__global__ void __launch_bounds__(kMostStripWarps* kWarpSize)
    decode_down(const T* act, const __grid_constant__ Weights weights, const Choices choices, const Scores scores,
                const float* low, int batches_per_slot, T* out) {
  constexpr int kBatch = strips_per_batch(kFormat);
  const int token = blockIdx.x % int(choices.tokens), first = blockIdx.x / int(choices.tokens) * kStripRows;
  const int depth = weights.in, width = weights.out, top_k = choices.top_k;
  const auto row = [&](int lower) { return min(first + strip_row(lower), width - 1); };

  float terms[2] = {};
  for (int batch = threadIdx.x / kWarpSize; batch < top_k * batches_per_slot; batch += blockDim.x / kWarpSize) {
    const int slot = token * top_k + batch / batches_per_slot, base = batch % batches_per_slot * kBatch;
    const int expert = expert_of(choices.ids[slot], weights.experts);
    if (expert < 0) continue;
    const StripBatch<T, kFormat> strips(weights.packed, StripRows::at<kFormat>(weights.packed, expert, row), base);
    const float score = score_of<T>(scores, slot);
    // The last kernel has itself waited for all but act and low. So the first weights load during its tail.
    if (!low) follow_previous_kernel();
    strips.template multiply_thin<1>(terms, act + int64_t(slot) * depth, score);
  }

  follow_previous_kernel();
  add_down_terms<T>(terms, weights, choices, scores, low, token, row_sharer(), row_sharers(), row);
  const float2 sums = block_sums(terms);
  if (threadIdx.x >= 8) return;
  T* results = out + int64_t(token) * width + first + threadIdx.x;
  results[0] = T(sums.x);
  if (first + 8 < width) results[8] = T(sums.y);
}

}  // namespace

void decode_up_packed(const Launcher& launch, const Matrix& hidden, const Weights& weights, const Choices& choices,
                      const Gate& gate, const float* low, const Matrix& act) {
  const Format format = weights.packed.format;
  const int warps = warps_for_strips(ceil_div(weights.in, kStripCols), format, kUpWarps);
  with_half_type(act.dtype, [&]<class T>(T) {
    with_format(format, [&](auto tag) {
      launch(decode_up<T, tag.value>, {act.rows * ceil_div(weights.out, kStripRows), warps * kWarpSize},
             static_cast<const T*>(hidden.data), weights, choices, gate, low, static_cast<T*>(act.data));
    });
  });
}

void decode_down_packed(const Launcher& launch, const Matrix& act, const Weights& weights, const Choices& choices,
                        const Scores& scores, const float* low, const Matrix& out) {
  const Format format = weights.packed.format;
  const int batch = strips_per_batch(format), batches_per_slot = ceil_div(weights.in, batch * kStripCols);
  const int64_t blocks = choices.tokens * ceil_div(weights.out, kStripRows);
  const int most_warps = std::max(kLeastDownWarps, resident_warps(launch, blocks, kMostStripWarps));
  const int warps = warps_for_strips(choices.top_k * batches_per_slot * batch, format, most_warps);
  with_half_type(act.dtype, [&]<class T>(T) {
    with_format(format, [&](auto tag) {
      launch(decode_down<T, tag.value>, {blocks, warps * kWarpSize}, static_cast<const T*>(act.data), weights, choices,
             scores, low, batches_per_slot, static_cast<T*>(out.data));
    });
  });
}

}  // namespace hk::moe
