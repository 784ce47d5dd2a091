// The small sums that turn the results of pair_grads into gradients.
#include <algorithm>

#include "kernels.cuh"

namespace hk::ssm::mimo {
namespace {

constexpr int kWarps = 4, kThreads = kWarps * kWarpSize;

// The sum over the rows before each of a lane's two, or with kFromOn, over that row and those after it.
template <bool kFromOn>
__device__ __forceinline__ float2 partial_sums(float2 rows) {
  const int lane = own_lane();
  const auto mirror = [&](float value) {
    return kFromOn ? __shfl_sync(kAllLanes, value, kWarpSize - 1 - lane) : value;
  };
  const float lower = __shfl_up_sync(kAllLanes, warp_prefix_sum(mirror(rows.x + rows.y)), 1);
  const float others = mirror(lane ? lower : 0);
  return kFromOn ? float2{others + rows.y + rows.x, others + rows.y} : float2{others, others + rows.x};
}

// One chunk of one head, for a warp.
struct Tokens {
  int64_t number;  // in [all heads, window.count]
  int64_t first;   // in a dense [batch, length, heads]
  int count;

  __device__ __forceinline__ Tokens(const Problem& problem, const Window& window, unsigned number) : number(number) {
    const unsigned head = number / window.count;
    const int first_token = (window.first + number % window.count) * problem.chunk_tokens();
    count = min(problem.chunk_tokens(), problem.length - first_token);
    first = (int64_t(head / problem.heads) * problem.length + first_token) * problem.heads + head % problem.heads;
  }
};

// A token's decay touches the pairs that straddle it, the later reads of U, the earlier writes, and U itself. Summing
// just these, and not a difference over the whole chunk, keeps the gradient accurate however strong the decay is.
__device__ __forceinline__ void finish_scalars(const Problem& problem, const ChunkGrads& chunk, const Tokens& tokens,
                                               const PerToken<float>& grads) {
  const int lane = own_lane();
  const auto rows = [&](const float* by_row) { return reinterpret_cast<const float2*>(by_row)[lane]; };
  const auto place = [&](int row) { return tokens.first + int64_t(row >> problem.rank_shift) * problem.heads; };
  const auto exists = [&](int row) { return row >> problem.rank_shift < tokens.count; };
  const auto later_of = [&](int row) { return exists(row) ? problem.per_token.later[place(row)] : 0; };
  // A token's first row gets the sum over its rows.
  const auto by_token = [&](float2 terms) {
    if (problem.rank_shift >= 1) terms.x += terms.y;
    if (problem.rank_shift >= 2) terms.x += __shfl_xor_sync(kAllLanes, terms.x, 1);
    if (problem.rank_shift >= 3) terms.x += __shfl_xor_sync(kAllLanes, terms.x, 2);
    return terms;
  };
  const float2 later{later_of(2 * lane), later_of(2 * lane + 1)};
  const float2 as_query = rows(chunk.as_query), as_key = rows(chunk.later_in_pairs), now = rows(chunk.now);
  const float2 read = rows(chunk.through_state[0]), written = rows(chunk.through_state[1]);
  const float total = warp_sum(chunk.total[lane]);
  const float2 from_on =
      partial_sums<true>({as_query.x - later.x * as_key.x + read.x, as_query.y - later.y * as_key.y + read.y});
  const float2 before = partial_sums<false>({later.x * written.x, later.y * written.y});
  const float2 grad_now = by_token(now), grad_later = by_token({as_key.x + written.x, as_key.y + written.y});

  const auto store = [&](int row, float log_decay, float now, float later) {
    if (row % (1 << problem.rank_shift) != 0 || !exists(row)) return;
    grads.log_decay[place(row)] = log_decay + total, grads.now[place(row)] = now, grads.later[place(row)] = later;
  };
  store(2 * lane, from_on.x + before.x, grad_now.x, grad_later.x);
  store(2 * lane + 1, from_on.y + before.y, grad_now.y, grad_later.y);
}

__device__ __forceinline__ void finish_turns(const Problem& problem, const PairGrads& pairs, const Tokens& tokens,
                                             float* turns) {
  constexpr int kBatch = 16;
  const ChunkGrads& chunk = pairs.chunks[tokens.number];
  for (int angle = own_lane(); angle < problem.angles; angle += kWarpSize) {
    const int64_t first = tokens.number * problem.chunk_tokens() * problem.angles + angle;
    float turn = chunk.turn[0][angle] + chunk.turn[1][angle];
    for (int base = 0; base < tokens.count; base += kBatch) {
      float shares[kBatch];
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        const int at = min(base + i, tokens.count - 1) * problem.angles;
        shares[i] = (pairs.queries.phases + first)[at] + (pairs.keys.phases + first)[at];
      }
#pragma unroll
      for (int i = 0; i < kBatch; turn -= shares[i++]) {
        if (base + i < tokens.count)
          turns[(tokens.first + int64_t(base + i) * problem.heads) * problem.angles + angle] = turn;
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

constexpr int kSharers = 8;

// The gradients of the biases have many parts, so kSharers threads sum four values.
__device__ __forceinline__ void add_bias_parts(const PartSums& biases, int side, int block, bool keep) {
  constexpr int kPerWarp = kWarpSize / kSharers;
  const int lane = own_lane();
  const int64_t at = (int64_t(block) * kWarps + threadIdx.x / kWarpSize) * kPerWarp + lane % kPerWarp;
  if (!biases.parts[side] || at >= biases.size) return;  // the size is a multiple of kPerWarp
  float4& out = static_cast<float4*>(biases.out[side])[at];
  float4 sum = keep && lane < kPerWarp ? out : float4{};
#pragma unroll 8
  for (int64_t part = lane / kPerWarp; part < biases.count; part += kSharers) {
    add_to(sum, biases.parts[side][part * biases.part_stride + at]);
  }
  for (float* value : {&sum.x, &sum.y, &sum.z, &sum.w}) *value = warp_sum<kWarpSize, kPerWarp>(*value);
  if (lane < kPerWarp) out = sum;
}

constexpr int kFoursPerThread = 2;

// Those of b and c have few, so each thread has its own values.
template <class T>
__device__ __forceinline__ void add_vector_parts(const PartSums& vectors, int side, int block) {
  const int64_t index = (int64_t(block) * kThreads + threadIdx.x) * kFoursPerThread;
  const int64_t batch = index / vectors.size, at = index % vectors.size;
  if (batch >= vectors.batches) return;
  float4 sums[kFoursPerThread] = {};
  for (int part = 0; part < vectors.count; ++part) {
    const float4* terms = vectors.parts[side] + (batch * vectors.count + part) * vectors.part_stride + at;
    add_to(sums[0], terms[0]), add_to(sums[1], terms[1]);
  }
  store_vector(static_cast<uint2*>(vectors.out[side]) + batch * vectors.out_stride + at,
               narrow<T>(reinterpret_cast<Floats&>(sums)));
}

// How many thread blocks each job gets. All mostly wait for memory, so they share a launch.
struct Jobs {
  int biases, turns, scalars;
};

template <class T>
__global__ void __launch_bounds__(kThreads)
    finish_jobs(const __grid_constant__ Problem problem, const __grid_constant__ PairGrads pairs,
                const __grid_constant__ ScanGrads grads, const __grid_constant__ PartSums vectors,
                const __grid_constant__ PartSums biases, const Jobs jobs) {
  follow_previous_kernel();
  const Window& window = pairs.window;
  int block = blockIdx.x;
  if (block < jobs.biases)
    return add_bias_parts(biases, block % 2, block / 2, window.first + window.count < problem.chunks);
  block -= jobs.biases;
  if (block < jobs.turns + jobs.scalars) {
    const unsigned number = block % jobs.scalars * kWarps + threadIdx.x / kWarpSize;
    if (number >= problem.all_heads() * window.count) return;
    const Tokens tokens(problem, window, number);
    return block < jobs.turns ? finish_turns(problem, pairs, tokens, grads.turns)
                              : finish_scalars(problem, pairs.chunks[number], tokens, grads.per_token);
  }
  block -= jobs.turns + jobs.scalars;
  add_vector_parts<T>(vectors, block % 2, block / 2);
}

}  // namespace

void finish_window(const Launcher& launch, const Problem& problem, Dtype dtype, const PairGrads& pairs,
                   const ScanGrads& grads) {
  const Window& window = pairs.window;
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
  const int chunk_blocks = ceil_div(problem.all_heads() * window.count, kWarps);
  const Jobs jobs{
      .biases = pairs.queries.bias || pairs.keys.bias ? 2 * int(ceil_div(kSharers * bias_size, kThreads)) : 0,
      .turns = problem.angles ? chunk_blocks : 0,
      .scalars = chunk_blocks};
  const int64_t vector_blocks = 2 * ceil_div(vectors.batches * vectors.size, kThreads * kFoursPerThread);
  with_half_type(dtype, [&](auto type) {
    launch(finish_jobs<decltype(type)>, {jobs.biases + jobs.turns + jobs.scalars + vector_blocks, kThreads}, problem,
           pairs, grads, vectors, biases, jobs);
  });
}

}  // namespace hk::ssm::mimo
