// Picks the way to run the rule, and deals with the bounds of packed sequences. Nothing here waits for the device.
#include "chunks.cuh"
#include "common/cuda/memory.cuh"

namespace hk::delta {
namespace {

constexpr int kClearThreads = 256;

// fp16 has too little range for a state, and for the products of the norms. The narrowest keys are nearly parallel, so
// that a chunk's terms cancel, and 16 bits would not hold what is left.
bool suits_chunks(const Rule& rule) {
  return rule.dtype == Dtype::kBFloat16 && rule.key_width > kCudaWidthStep && rule.key_width <= chunked::kMostKeyWidth;
}

// One warp takes the running maximum.
__global__ void raise_bounds(const int32_t* given, int count, int length, int32_t* bounds) {
  follow_previous_kernel();
  int highest = 0;
  for (int first = 0; first < count; first += kWarpSize) {
    const int index = first + own_lane();
    int bound = max(highest, index < count ? min(given[index], length) : 0);
#pragma unroll
    for (int distance = 1; distance < kWarpSize; distance *= 2)
      bound = max(bound, __shfl_up_sync(kAllLanes, bound, distance));
    if (index < count) bounds[index] = bound;
    highest = __shfl_sync(kAllLanes, bound, kWarpSize - 1);
  }
}

Rule with_rising_bounds(const Launcher& launch, Rule rule) {
  if (!rule.cu_seqlens) return rule;
  int32_t* bounds = launch.context.scratch<int32_t>(rule.sequences + 1);
  launch(raise_bounds, {1, kWarpSize}, rule.cu_seqlens, rule.sequences + 1, rule.length, bounds);
  rule.cu_seqlens = bounds;
  return rule;
}

// Dense results with a row of whole words for each token.
struct Results {
  struct {
    void* data;
    int64_t row_bytes;
  } all[5];
};

__global__ void clear_tokens(const __grid_constant__ Rule rule, const __grid_constant__ Results results) {
  follow_previous_kernel();
  const int first = rule.cu_seqlens[0], past = rule.cu_seqlens[rule.sequences];
  for (int unused = blockIdx.x; unused < rule.length - (past - first); unused += gridDim.x) {
    const int token = unused < first ? unused : unused - first + past;
    for (const auto& [data, row_bytes] : results.all) {
      const int64_t words = row_bytes / 4;
      for (int64_t i = threadIdx.x; i < words; i += kClearThreads) static_cast<uint32_t*>(data)[token * words + i] = 0;
    }
  }
}

void clear_unused(const Launcher& launch, const Rule& rule, const Results& results) {
  if (rule.cu_seqlens) launch(clear_tokens, {4 * launch.multiprocessors, kClearThreads}, rule, results);
}

int64_t value_bytes(const Rule& rule) { return size_of(rule.dtype) * rule.heads * rule.value_width; }

}  // namespace

void forward(Context& context, const Rule& given, const float* first_state, void* y, float* last_state) {
  const Launcher launch(context);
  const Rule rule = with_rising_bounds(launch, given);
  (suits_chunks(rule) ? chunked::forward : recurrent::forward)(launch, rule, {first_state, last_state}, y);
  clear_unused(launch, rule, {{{y, value_bytes(rule)}}});
}

void backward(Context& context, const Rule& given, const float* first_state, const Heads& grad_y,
              const float* grad_last_state, const Gradients& grads) {
  const Launcher launch(context);
  const Rule rule = with_rising_bounds(launch, given);
  (suits_chunks(rule) ? chunked::backward : recurrent::backward)(launch, rule,
                                                                 {first_state, grad_y, grad_last_state, grads});
  const int64_t key_bytes = size_of(rule.dtype) * rule.key_heads * rule.key_width, gate_bytes = int64_t(4) * rule.heads;
  clear_unused(launch, rule,
               {{{grads.q, key_bytes},
                 {grads.k, key_bytes},
                 {grads.v, value_bytes(rule)},
                 {grads.g, gate_bytes * (rule.channel_decay ? rule.key_width : 1)},
                 {grads.beta, gate_bytes}}});
}

}  // namespace hk::delta
