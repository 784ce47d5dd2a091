// The gradients of q, k, g and beta, from the sweeps' traces. A thread takes one channel in a run of 16 tokens, and
// goes through all columns of the state, so that the sums over those are its own. Four lanes cover a chunk.
#include "operands.cuh"

namespace hk::delta::recurrent {
namespace {

constexpr int kRuns = 4, kRunLength = kChunkLength / kRuns;
constexpr int kChannels = kThreads / kRuns, kCols = kWarpSize;  // that a block has at one time

using Run = float[kRunLength];

struct Job {
  Rule rule;
  Backward call;
  Vectors vectors;
  Trace forward, backward;
};

// Some columns of a chunk. Runs are padded to spread them over the banks.
struct Columns {
  using ByToken = float[kCols][kRuns * (kRunLength + 4) + 4];

  alignas(16) ByToken updates, grad_y, grad_v;
  float states[kCols][kChannels], grad_states[kCols][kChannels];

  static __device__ __forceinline__ int place(int token) { return token + token / kRunLength * 4; }

  // What lies outside the operands becomes zero.
  __device__ __forceinline__ void load(const Job& job, const Span& chunk, int slot, int head, int first_channel,
                                       int first_col) {
    const Rule& rule = job.rule;
    const int lane = own_lane(), warp = threadIdx.x / kWarpSize;
#pragma unroll 4
    for (int token = warp; token < kChunkLength; token += kWarps) {
      const bool inside = token < count_of(chunk) && first_col + lane < rule.value_width;
      const int position = chunk.begin + (inside ? token : 0), col = inside ? first_col + lane : 0;
      const int64_t gate = rule.token_index(chunk.row, position) * rule.heads + head,
                    at = gate * rule.value_width + col;
      const float beta = rule.beta[gate], residual = job.forward.tokens[at], grad_update = job.backward.tokens[at];
      const Heads& grad = job.call.grad_y;
      const float grad_output = load_value(grad.data, rule.dtype, grad.index(chunk.row, position, head) + col);
      updates[lane][place(token)] = inside ? beta * residual : 0;
      grad_v[lane][place(token)] = inside ? beta * grad_update : 0;
      grad_y[lane][place(token)] = inside ? grad_output : 0;
    }
#pragma unroll 4
    for (int col = warp; col < kCols; col += kWarps) {
      const bool inside = first_col + col < rule.value_width && first_channel + lane < rule.key_width;
      const int64_t at = rule.state_index(slot, head) + (first_col + col) * rule.key_width + first_channel + lane;
      states[col][lane] = inside ? job.forward.states[at] : 0;
      grad_states[col][lane] = inside ? job.backward.states[at] : 0;
    }
  }
};

struct Channel {
  Run q, k, decay;
  Run grad_q = {}, grad_k = {}, grad_g;
  float whole_decay;

  __device__ __forceinline__ void add_column(const Columns& columns, int col) {
    const int run = threadIdx.x % kRuns;
    Run updates, grad_y, grad_v, decayed;
    read(updates, columns.updates[col]), read(grad_y, columns.grad_y[col]), read(grad_v, columns.grad_v[col]);

    // What this run adds to a state of zero gives the others their starts.
    float added = 0, grad_added = 0;
    repeat<kRunLength>([&](int t) {
      const int back = kRunLength - 1 - t;
      added = decay[t] * added + k[t] * updates[t];
      grad_added = decay[back] * (grad_added + q[back] * grad_y[back] - k[back] * grad_v[back]);
    });
    float state = columns.states[col][threadIdx.x / kRuns], grad = columns.grad_states[col][threadIdx.x / kRuns];
    repeat<kRuns - 1>([&](int) {
      const float earlier = __shfl_up_sync(kAllLanes, whole_decay * state + added, 1);
      const float later = __shfl_down_sync(kAllLanes, whole_decay * grad + grad_added, 1);
      state = run > 0 ? earlier : state, grad = run < kRuns - 1 ? later : grad;
    });

    repeat<kRunLength>([&](int t) {
      decayed[t] = decay[t] * state;
      state = decayed[t] + k[t] * updates[t];
      grad_q[t] += state * grad_y[t], grad_k[t] -= decayed[t] * grad_v[t];
    });
    repeat<kRunLength>([&](int step) {
      const int t = kRunLength - 1 - step;
      grad += q[t] * grad_y[t];
      grad_k[t] += grad * updates[t];
      grad -= k[t] * grad_v[t];
      grad_g[t] += grad * decayed[t];
      grad *= decay[t];
    });
  }

  static __device__ __forceinline__ void read(Run& values, const float* by_token) {
    const float4* first = reinterpret_cast<const float4*>(by_token + Columns::place(threadIdx.x % kRuns * kRunLength));
    repeat<kRunLength / 4>([&](int i) {
      const float4 four = first[i];
      repeat<4>([&](int e) { values[4 * i + e] = (&four.x)[e]; });
    });
  }
};

// Each of the vectors is replaced by its gradient, and the decay by that of its logarithm.
__global__ void __launch_bounds__(kThreads, 2) row_gradients(const __grid_constant__ Job job) {
  __shared__ Columns columns;
  const Rule& rule = job.rule;
  const int tiles = ceil_div(rule.key_width, kChannels), first_channel = blockIdx.x % tiles * kChannels;
  const int key_head = blockIdx.x / tiles % rule.key_heads, slot = blockIdx.x / tiles / rule.key_heads;
  follow_previous_kernel();
  const Span chunk = chunk_in(rule, slot);
  if (count_of(chunk) <= 0) return;

  // Calls function(t, index) for the run's tokens that exist, with their place in vectors of so many heads.
  const auto for_each_token = [&](int heads, int head, auto function) {
    const int first = chunk.begin + threadIdx.x % kRuns * kRunLength, channel = first_channel + threadIdx.x / kRuns;
    repeat<kRunLength>([&](int t) {
      if (first + t < chunk.end && channel < rule.key_width)
        function(t, (rule.token_index(chunk.row, first + t) * heads + head) * rule.key_width + channel);
    });
  };
  Channel own{};
  for_each_token(rule.key_heads, key_head,
                 [&](int t, int64_t at) { own.q[t] = job.vectors.q[at], own.k[t] = job.vectors.k[at]; });
  for (int head = key_head * rule.group(); head < (key_head + 1) * rule.group(); ++head) {
    repeat<kRunLength>([&](int t) { own.decay[t] = 1, own.grad_g[t] = 0; });
    for_each_token(rule.heads, head, [&](int t, int64_t at) { own.decay[t] = job.vectors.decay[at]; });
    own.whole_decay = 1;
    repeat<kRunLength>([&](int t) { own.whole_decay *= own.decay[t]; });
    for (int first_col = 0; first_col < rule.value_width; first_col += kCols) {
      __syncthreads();
      columns.load(job, chunk, slot, head, first_channel, first_col);
      __syncthreads();
#pragma unroll 1
      for (int col = 0; col < min(kCols, rule.value_width - first_col); ++col) own.add_column(columns, col);
    }
    float* grad_g = rule.channel_decay ? job.call.gradients.g : job.vectors.decay;
    for_each_token(rule.heads, head, [&](int t, int64_t at) { grad_g[at] = own.grad_g[t]; });
  }
  for_each_token(rule.key_heads, key_head,
                 [&](int t, int64_t at) { job.vectors.q[at] = own.grad_q[t], job.vectors.k[at] = own.grad_k[t]; });
}

// A warp sums over the columns of one token and head for beta, and over its channels for a g that they share.
__global__ void __launch_bounds__(kThreads) gate_gradients(const __grid_constant__ Job job, int64_t count) {
  const Rule& rule = job.rule;
  const int64_t gate = int64_t(blockIdx.x) * kWarps + threadIdx.x / kWarpSize;
  follow_previous_kernel();
  if (gate >= count) return;
  float grad_beta = 0, grad_g = 0;
  for (int col = own_lane(); col < rule.value_width; col += kWarpSize) {
    grad_beta += job.forward.tokens[gate * rule.value_width + col] * job.backward.tokens[gate * rule.value_width + col];
  }
  for (int channel = own_lane(); channel < rule.key_width && !rule.channel_decay; channel += kWarpSize) {
    grad_g += job.vectors.decay[gate * rule.key_width + channel];
  }
  grad_beta = warp_sum(grad_beta), grad_g = warp_sum(grad_g);
  if (own_lane() != 0) return;
  job.call.gradients.beta[gate] = grad_beta;
  if (!rule.channel_decay) job.call.gradients.g[gate] = grad_g;
}

}  // namespace

void find_gradients(const Launcher& launch, const Rule& rule, const Backward& call, const Vectors& vectors,
                    const Trace& forward, const Trace& backward) {
  const Job job{rule, call, vectors, forward, backward};
  launch(row_gradients, {slot_count(rule) * rule.key_heads * ceil_div(rule.key_width, kChannels), kThreads}, job);
  const int64_t gates = token_count(rule) * rule.heads;
  launch(gate_gradients, {ceil_div(gates, kWarps), kThreads}, job, gates);
  through_norms(launch, rule, vectors, call.gradients);
}

}  // namespace hk::delta::recurrent
