// The small sums that turn the results of pair_grads into gradients.
#include <algorithm>

#include "kernels.cuh"

namespace hk::ssm::mimo {
namespace {

constexpr int kWarps = 4;

// The sum over the rows before each of a lane's two, or with kFromOn, over that row and those after it.
template <bool kFromOn>
__device__ __forceinline__ float2 partial_sums(float2 rows) {
  const int lane = threadIdx.x % kWarpSize;
  const auto mirror = [&](float value) {
    return kFromOn ? __shfl_sync(kAllLanes, value, kWarpSize - 1 - lane) : value;
  };
  const float lower = __shfl_up_sync(kAllLanes, warp_prefix_sum(mirror(rows.x + rows.y)), 1);
  const float others = mirror(lane ? lower : 0);
  return kFromOn ? float2{others + rows.y + rows.x, others + rows.y} : float2{others, others + rows.x};
}

// A token's decay touches the pairs that straddle it, the later reads of U, the earlier writes, and U itself. Summing
// just these, and not a difference over the whole chunk, keeps the gradient accurate however strong the decay is.
__device__ __forceinline__ void finish_scalars(const Problem& problem, const ChunkGrads& chunk, int64_t first,
                                               int tokens, const PerToken<float>& grads) {
  const int lane = threadIdx.x % kWarpSize;
  const auto rows = [&](const float* by_row) { return reinterpret_cast<const float2*>(by_row)[lane]; };
  const auto later_of = [&](int row) {
    const int token = row >> problem.rank_shift;
    return token < tokens ? problem.per_token.later[first + int64_t(token) * problem.heads] : 0;
  };
  const float2 later{later_of(2 * lane), later_of(2 * lane + 1)};
  const float2 as_query = rows(chunk.as_query), as_key = rows(chunk.later_in_pairs);
  const float2 read = rows(chunk.through_state[0]), written = rows(chunk.through_state[1]);
  const float2 from_on =
      partial_sums<true>({as_query.x - later.x * as_key.x + read.x, as_query.y - later.y * as_key.y + read.y});
  const float2 before = partial_sums<false>({later.x * written.x, later.y * written.y});
  const float total = chunk.total[0] + chunk.total[1] + chunk.total[2] + chunk.total[3];

  for (int i : {0, 1}) {
    const int row = 2 * lane + i, token = row >> problem.rank_shift;
    if (token << problem.rank_shift != row || token >= tokens) continue;
    float grad_now = 0, grad_later = 0;
    for (int own = row; own < row + problem.rank; ++own) {
      grad_now += chunk.now[own], grad_later += chunk.later_in_pairs[own] + chunk.through_state[1][own];
    }
    const int64_t at = first + int64_t(token) * problem.heads;
    grads.log_decay[at] = (i ? from_on.y + before.y : from_on.x + before.x) + total;
    grads.now[at] = grad_now, grads.later[at] = grad_later;
  }
}

// One warp a chunk and head.
__global__ void __launch_bounds__(kWarps* kWarpSize)
    finish_tokens(const __grid_constant__ Problem problem, const PairGrads pairs, const PerToken<float> grads,
                  float* turns) {
  follow_previous_kernel();
  const int64_t number = int64_t(blockIdx.x) * kWarps + threadIdx.x / kWarpSize, head = number / pairs.window.count;
  if (head >= problem.all_heads()) return;
  const int first_token = (pairs.window.first + number % pairs.window.count) * problem.chunk_tokens();
  const int tokens = min(problem.chunk_tokens(), problem.length - first_token);
  const int64_t first = (head / problem.heads * problem.length + first_token) * problem.heads + head % problem.heads;
  const ChunkGrads& chunk = pairs.chunks[number];
  finish_scalars(problem, chunk, first, tokens, grads);

  constexpr int kBatch = 8;
  for (int angle = threadIdx.x % kWarpSize; angle < problem.angles; angle += kWarpSize) {
    float turn = chunk.turn[angle];
    for (int base = 0; base < tokens; base += kBatch) {
      float shares[kBatch];
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        const int64_t at = (number * problem.chunk_tokens() + min(base + i, tokens - 1)) * problem.angles + angle;
        shares[i] = pairs.queries.phases[at] + pairs.keys.phases[at];
      }
#pragma unroll
      for (int i = 0; i < kBatch; turn -= shares[i++]) {
        if (base + i < tokens) turns[(first + int64_t(base + i) * problem.heads) * problem.angles + angle] = turn;
      }
    }
  }
}

// Sums over parts, for the queries and for the keys. Sizes count fours of values.
struct PartSums {
  const float4* parts[2];  // [batches, count, part_stride]; may be null
  void* out[2];            // [batches, out_stride]
  int64_t batches, count, size, part_stride, out_stride;
};

__device__ __forceinline__ void add_to(float4& sum, const float4& term) {
  sum = {sum.x + term.x, sum.y + term.y, sum.z + term.z, sum.w + term.w};
}

// The gradients of b and c have few parts, so a thread sums four values. Those of the biases have many, so eight
// threads do.
template <class T>
__global__ void __launch_bounds__(kWarps* kWarpSize)
    add_parts(const __grid_constant__ PartSums vectors, const __grid_constant__ PartSums biases, int bias_blocks,
              bool keep_biases) {
  follow_previous_kernel();
  const int side = blockIdx.x % 2, block = blockIdx.x / 2;
  float4 sum{};
  if (block < bias_blocks) {
    constexpr int kSharers = 8, kPerWarp = kWarpSize / kSharers;
    const int lane = threadIdx.x % kWarpSize;
    const int64_t at = (int64_t(block) * kWarps + threadIdx.x / kWarpSize) * kPerWarp + lane % kPerWarp;
    if (!biases.parts[side] || at >= biases.size) return;  // the size is a multiple of kPerWarp
#pragma unroll 8
    for (int64_t part = lane / kPerWarp; part < biases.count; part += kSharers) {
      add_to(sum, biases.parts[side][part * biases.part_stride + at]);
    }
    for (float* value : {&sum.x, &sum.y, &sum.z, &sum.w}) *value = warp_sum<kWarpSize, kPerWarp>(*value);
    if (lane >= kPerWarp) return;
    float4& out = static_cast<float4*>(biases.out[side])[at];
    if (keep_biases) add_to(sum, out);
    out = sum;
  } else {
    const int64_t index = int64_t(block - bias_blocks) * blockDim.x + threadIdx.x;
    const int64_t batch = index / vectors.size, at = index % vectors.size;
    if (batch >= vectors.batches) return;
    for (int part = 0; part < vectors.count; ++part) {
      add_to(sum, vectors.parts[side][(batch * vectors.count + part) * vectors.part_stride + at]);
    }
    static_cast<uint2*>(vectors.out[side])[batch * vectors.out_stride + at] = {pack<T>(sum.x, sum.y),
                                                                               pack<T>(sum.z, sum.w)};
  }
}

}  // namespace

void finish_window(const Launcher& launch, const Problem& problem, Dtype dtype, const PairGrads& pairs,
                   const ScanGrads& grads) {
  constexpr int kThreads = kWarps * kWarpSize;
  const Window& window = pairs.window;
  launch(finish_tokens, {ceil_div(problem.all_heads() * window.count, kWarps), kThreads}, problem, pairs,
         grads.per_token, grads.turns);

  const auto fours = [](const float* values) { return reinterpret_cast<const float4*>(values); };
  const int64_t token_size = int64_t(problem.rank) * problem.groups * problem.states / 4;
  const int64_t first = window.first * problem.chunk_tokens(), tokens = window.count * problem.chunk_tokens();
  const PartSums vectors{
      .parts = {fours(pairs.queries.vectors), fours(pairs.keys.vectors)},
      .out = {static_cast<uint2*>(grads.c) + first * token_size, static_cast<uint2*>(grads.b) + first * token_size},
      .batches = problem.batch,
      .count = pairs.splits,
      .size = std::min(tokens, problem.length - first) * token_size,
      .part_stride = tokens * token_size,
      .out_stride = problem.length * token_size};
  const int64_t bias_size = int64_t(problem.heads) * problem.rank * problem.states / 4;
  const PartSums biases{.parts = {fours(pairs.queries.bias), fours(pairs.keys.bias)},
                        .out = {grads.per_head.c_bias, grads.per_head.b_bias},
                        .count = int64_t(problem.batch) * window.count,
                        .size = bias_size,
                        .part_stride = bias_size};
  const int bias_blocks = pairs.queries.bias || pairs.keys.bias ? ceil_div(8 * bias_size, kThreads) : 0;
  const int64_t blocks = 2 * (bias_blocks + ceil_div(vectors.batches * vectors.size, kThreads));
  with_half_type(dtype, [&](auto type) {
    launch(add_parts<decltype(type)>, {blocks, kThreads}, vectors, biases, bias_blocks,
           window.first + window.count < problem.chunks);
  });
}

}  // namespace hk::ssm::mimo
