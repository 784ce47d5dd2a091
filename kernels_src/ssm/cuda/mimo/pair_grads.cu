// The gradients of q and k, and of all that they and M are made of. With G = grad_o @ v.T,
//
//   grad_q = from_start * (grad_o @ U) + (M * G) @ k          grad_k = later * to_end * (v @ grad_U) + (M * G).T @ q
//
// A thread block takes one side of one chunk. It goes through the heads of a group, which share b and c, and keeps the
// sum of their gradients in registers.
#include <utility>

#include "decays.cuh"
#include "rotation.cuh"
#include "state.cuh"

namespace hk::ssm::mimo {
namespace {

struct PairMemory {
  Tile<kStates> own_copy, other_copy, own;
  struct Factors {
    Tile<kStates> other, state;
    Tile<kWidth> own_values, other_values;
  };
  union {
    Factors factors;
    Staging<kStates, 8> grads;
  };
  Decays decays;
};
static_assert(sizeof(PairMemory) <= 99 * 1024);

template <class T, Side kSide>
class SideOfChunk {
  static constexpr bool kQueries = kSide == Side::kQueries;
  using RoundedState = Operand<T, kStates>;

 public:
  __device__ __forceinline__ SideOfChunk(PairMemory& memory, Form form, const Problem& problem, const PairGrads& pairs)
      : memory_(memory),
        form_(form),
        problem_(problem),
        pairs_(pairs),
        results_(kQueries ? pairs.queries : pairs.keys) {}

  __device__ __forceinline__ void run(int sample, int index, int group, int split) {
    const int group_heads = problem_.heads / problem_.groups, first = group * group_heads;
    const int begin = first + group_heads * split / pairs_.splits,
              end = first + group_heads * (split + 1) / pairs_.splits;
    const Chunk any_head{form_, problem_, sample, begin, index};
    copy_vectors<T>(memory_.own_copy, kQueries ? problem_.c : problem_.b, any_head, group);
    copy_vectors<T>(memory_.other_copy, kQueries ? problem_.b : problem_.c, any_head, group);
    wait_for_copies();
#pragma unroll 1
    for (int head = begin; head < end; ++head) {
      const Chunk chunk{form_, problem_, sample, head, index};
      ChunkGrads& scalars = pairs_.chunks[head_number(chunk) * pairs_.window.count + index - pairs_.window.first];
      prepare(chunk, scalars);
      if (head + 1 < end) announce({form_, problem_, sample, head + 1, index});
      multiply(scalars);
      turn_back(chunk);
      __syncthreads();
      if (results_.bias) store_bias_grad(chunk);
    }
    store_sums(any_head, group, split);
  }

 private:
  __device__ __forceinline__ int64_t head_number(const Chunk& chunk) const {
    return int64_t(chunk.sample) * problem_.heads + chunk.head;
  }
  __device__ __forceinline__ int window_tokens() const { return pairs_.window.count * problem_.chunk_tokens(); }
  __device__ __forceinline__ int token_in_window(const Chunk& chunk, int i) const {
    return chunk.token(i) - pairs_.window.first * problem_.chunk_tokens();
  }

  __device__ __forceinline__ const uint4* state_before(const Chunk& chunk) const {
    return pairs_.states + chunk_state_offset(chunk, pairs_.window, chunk.index);
  }

  // Before the chunk for the queries, and after it for the keys.
  __device__ __forceinline__ const uint4* grad_state(const Chunk& chunk) const {
    return pairs_.grad_states + chunk_state_offset(chunk, pairs_.window, chunk.index + !kQueries);
  }

  __device__ __forceinline__ void announce(const Chunk& chunk) const {
    prefetch((kQueries ? state_before(chunk) : grad_state(chunk)) + threadIdx.x * kStateVectors / kThreads);
    Rotation::announce(chunk);
    const int i = threadIdx.x % kLanesPerTileRow;
    if (i < kOwnRows && chunk.has_row(i)) prefetch(chunk.row<T>(kQueries ? pairs_.grad_o : problem_.x, i, chunk.head));
  }

  __device__ __forceinline__ void prepare(const Chunk& chunk, ChunkGrads& scalars) {
    Tile<kWidth>& values = kQueries ? memory_.factors.other_values : memory_.factors.own_values;
    copy_values<T>(values, problem_.x, chunk);
    copy_values<T>(kQueries ? memory_.factors.own_values : memory_.factors.other_values, pairs_.grad_o, chunk);
    const TokenScalars token_scalars(chunk);
    Rotation rotation(chunk);
    RoundedState state = load_rounded<T>(state_before(chunk));
    RoundedState grad = !kQueries || problem_.angles ? load_rounded<T>(grad_state(chunk)) : RoundedState{};

    const float *b_bias = problem_.per_head.b_bias, *c_bias = problem_.per_head.c_bias;
    for_own_rows([&](int i) {
      rotation.move_to(i);
      prepare_row<T>(memory_.own, memory_.own_copy, kQueries ? c_bias : b_bias, rotation, chunk, i);
      prepare_row<T>(memory_.factors.other, memory_.other_copy, kQueries ? b_bias : c_bias, rotation, chunk, i);
    });
    memory_.decays.set(token_scalars);
    (kQueries ? state : grad).write(memory_.factors.state);
    float carried = 0;
    if constexpr (kQueries) {
      store_turn(state, grad, scalars);
    } else {
      state.for_each_pair([&](uint32_t pair, int half, int i) { carried += pair_dot(pair, grad.pair(half, i)); });
      carried = warp_sum(carried);
    }
    wait_for_copies();
    project_values<T>(values, chunk);
    warpgroup::share_tiles();
    if (!kQueries && threadIdx.x % kWarpSize == 0) {
      scalars.total[threadIdx.x / kWarpSize] = carried * memory_.decays.total();
    }
  }

  static __device__ __forceinline__ float pair_dot(uint32_t a, uint32_t b) {
    const float2 first = unpack<T>(a), second = unpack<T>(b);
    return fmaf(first.x, second.x, first.y * second.y);
  }

  __device__ __forceinline__ void store_turn(RoundedState& state, RoundedState& grad, ChunkGrads& scalars) const {
    constexpr int kPartner = kStates / 8;
#pragma unroll
    for (int i = 0; i < kPartner; i += 2) {
      if (4 * i >= problem_.angles) break;
      float2 sum{};
      for (int half : {0, 1}) {
        const float2 e = unpack<T>(state.pair(half, i)), f = unpack<T>(state.pair(half, i + kPartner));
        const float2 grad_e = unpack<T>(grad.pair(half, i)), grad_f = unpack<T>(grad.pair(half, i + kPartner));
        sum.x += grad_e.x * f.x - grad_f.x * e.x;
        sum.y += grad_e.y * f.y - grad_f.y * e.y;
      }
      sum = {warp_sum<kWarpSize, kLanesPerRow>(sum.x), warp_sum<kWarpSize, kLanesPerRow>(sum.y)};
      if (threadIdx.x % kWarpSize < kLanesPerRow) {
        reinterpret_cast<float2&>(scalars.turn[threadIdx.x / kWarpSize][State::col(i)]) = sum;
      }
    }
  }

  // Leaves the gradient of the own rows in memory_.grads.
  __device__ __forceinline__ void multiply(ChunkGrads& scalars) {
    const Decays& decays = memory_.decays;
    const auto values = Operand<T, kWidth>::read(memory_.factors.own_values);
    Sums<kRows> dots, grad_dots;
    warpgroup::start<Major::kDepth>(dots, RoundedState::read(memory_.own), memory_.factors.other);
    warpgroup::start<Major::kDepth>(grad_dots, values, memory_.factors.other_values);
    warpgroup::finish(dots, grad_dots);

    float across_tokens[2] = {}, within_token[2] = {}, through_state[2] = {};
    decays.for_each_pair<kSide>(grad_dots, form_.rank_shift, [&](float& grad, int half, int i, Decays::Pair pair) {
      const float grad_weight = grad * dots.at(half, i);
      if (pair.same_token) {
        within_token[half] += grad_weight;
      } else {
        across_tokens[half] = fmaf(grad_weight, kQueries ? pair.weight : pair.decay, across_tokens[half]);
      }
      grad *= pair.weight;
    });
    const auto weighted = Operand<T, kRows>::rounded(grad_dots);

    Sums<kStates> grads;
    warpgroup::start<Major::kWidth>(grads, values, memory_.factors.state);
    RoundedState own = RoundedState::read(memory_.own);
    const float own_factors[2] = {decays.factors(kSide)[grads.row(0)], decays.factors(kSide)[grads.row(1)]};
    warpgroup::finish(grads);
    grads.for_each([&](float& grad, int half, int i) {
      const float2 both = unpack<T>(own.pair(half, i));
      through_state[half] = fmaf(grad, i % 2 ? both.y : both.x, through_state[half]);
      grad *= own_factors[half];
    });
    warpgroup::start<Major::kWidth>(grads, weighted, memory_.factors.other);

    for (int half : {0, 1}) {
      const int row = grads.row(half);
      const float across = warp_sum<kLanesPerRow>(across_tokens[half]),
                  through = warp_sum<kLanesPerRow>(through_state[half]);
      if constexpr (kQueries) {
        scalars.as_query[row] = across + through * own_factors[half];
      } else {
        scalars.as_key[row] = -across * decays.later[row];
        scalars.as_write[row] = through * own_factors[half];
        scalars.later[row] = across + through * decays.to_end[row];
        scalars.now[row] = warp_sum<kLanesPerRow>(within_token[half]);
      }
    }
    warpgroup::finish(grads);
    __syncthreads();
    memory_.grads.write(grads);
  }

  // Takes the gradient back through the rotation.
  __device__ __forceinline__ void turn_back(const Chunk& chunk) {
    Rotation rotation(chunk);
    RankSum grad_phase;
    __syncthreads();
    for_own_rows([&](int i) {
      Pairs grad{memory_.grads.read(own_row(i), own_col()), memory_.grads.read(own_row(i), own_col() + 64)};
      if (problem_.angles) {
        const Pairs own = read_pairs<T>(memory_.own, i);
        const Floats share = each([&](int j) { return grad.second[j] * own.first[j] - grad.first[j] * own.second[j]; });
        grad_phase.add(chunk, i, share, [&](const Floats& sum) {
          const int64_t token = head_number(chunk) * window_tokens() + token_in_window(chunk, i);
          if (chunk.has_angles()) store_floats(results_.phases + token * problem_.angles + own_col(), sum);
        });
        rotation.move_to(i);
        rotation.turn<-1>(grad);
        if (results_.bias && chunk.has_angles()) {
          memory_.grads.write(own_row(i), own_col(), grad.first);
          memory_.grads.write(own_row(i), own_col() + 64, grad.second);
        }
      }
      add_scaled(sums_[i].first, 1, grad.first);
      add_scaled(sums_[i].second, 1, grad.second);
    });
  }

  __device__ __forceinline__ void store_bias_grad(const Chunk& chunk) {
    const int angle = threadIdx.x % 64, part = threadIdx.x / 64;
    const int col = form_.adjacent ? 2 * angle + part : angle + part * problem_.states / 2;
    const int64_t number = int64_t(chunk.sample) * pairs_.window.count + chunk.index - pairs_.window.first;
    float* column = results_.bias + (number * problem_.heads + chunk.head) * problem_.rank * problem_.states + col;
    sum_over_tokens(memory_.grads, chunk, threadIdx.x, [&](int rank, float sum) {
      if (2 * angle < problem_.states) column[rank * problem_.states] = sum;
    });
    __syncthreads();
  }

  __device__ __forceinline__ void store_sums(const Chunk& chunk, int group, int split) const {
    for_own_rows([&](int i) {
      if (!chunk.has_row(i) || !chunk.has_states()) return;
      const int64_t token =
          (int64_t(chunk.sample) * pairs_.splits + split) * window_tokens() + token_in_window(chunk, i);
      float* row =
          results_.vectors + ((token * problem_.rank + chunk.rank(i)) * problem_.groups + group) * problem_.states;
      const Pairs ordered = form_.adjacent ? sums_[i].interleaved() : sums_[i];
      store_floats(row + chunk.state_col(0), ordered.first);
      store_floats(row + chunk.state_col(1), ordered.second);
    });
  }

  PairMemory& memory_;
  const Form form_;
  const Problem& problem_;
  const PairGrads& pairs_;
  const SideGrads& results_;
  Pairs sums_[kOwnRows] = {};
};

// Neighbouring thread blocks read the same states, and meet in L2.
template <class T, bool kUsual>
__global__ void __launch_bounds__(kThreads, 2)
    chunk_side_grads(const __grid_constant__ Problem problem, const __grid_constant__ PairGrads pairs) {
  extern __shared__ __align__(1024) char shared_memory[];
  auto& memory = *reinterpret_cast<PairMemory*>(shared_memory);
  unsigned rest = blockIdx.x / 2;
  const auto take = [&](unsigned count) { return int(std::exchange(rest, rest / count) % count); };
  const int index = pairs.window.first + take(pairs.window.count), split = take(pairs.splits),
            group = take(problem.groups);
  follow_previous_kernel();
  if (blockIdx.x % 2 == 0) {
    SideOfChunk<T, Side::kQueries>(memory, Form::of<kUsual>(problem), problem, pairs).run(rest, index, group, split);
  } else {
    SideOfChunk<T, Side::kKeys>(memory, Form::of<kUsual>(problem), problem, pairs).run(rest, index, group, split);
  }
}

}  // namespace

void pair_grads(const Launcher& launch, const Problem& problem, Dtype dtype, const PairGrads& pairs) {
  const int64_t blocks = int64_t(2) * problem.batch * problem.groups * pairs.splits * pairs.window.count;
  with_half_type(dtype, [&](auto type) {
    using T = decltype(type);
    launch(Form::is_usual(problem) ? chunk_side_grads<T, true> : chunk_side_grads<T, false>,
           {blocks, kThreads, sizeof(PairMemory)}, problem, pairs);
  });
}

}  // namespace hk::ssm::mimo
