// The passes along a sequence. A block takes 64 values of one head. It works on the transposes, [values, keys] and
// [values, tokens], so that the state and all that follows from it stay in registers, as the left sides of products.
#include "operands.cuh"

namespace hk::delta::chunked {
namespace {

constexpr int kMostStages = 3;

using State = Sums<kKeys>;

struct Stage {
  Tile<kKeys> q, k;
  Tile<kChunkLength> values, scores, solved_transposed;  // the first has v, or y's gradient
  Factors factors;
  Tile<kKeys> decayed_writes;  // has room only with a decay for each channel
};

// Results pass through these on their way to global memory. The stages follow.
struct Staging {
  Tile<kKeys> state;
  Tile<kValues> tokens;
};

static_assert(sizeof(Staging) + sizeof(Stage) <= kLeastSharedBytes);

struct Pass {
  Rule rule;
  Prepared* prepared;
  Decayed* decayed;
  int stage_bytes, stages;
};

class Sweep {
 public:
  __device__ __forceinline__ Sweep(const Pass& pass, int index, char* shared_memory)
      : pass_(pass),
        rule_(pass.rule),
        staging_(*reinterpret_cast<Staging*>(shared_memory)),
        tile_(index % value_tiles(rule_)),
        head_(index / value_tiles(rule_) % rule_.heads),
        number_(index / value_tiles(rule_) / rule_.heads),
        sequence_(rule_, number_) {}

  // Calls work(stage, chunk index, prefetch) for each chunk. That must call prefetch(), best while products run.
  template <bool kReversed, bool kWithQueries, class Work>
  __device__ __forceinline__ void run(State& state, const Ends& ends, const Heads& values, Work work) const {
    const int chunks = sequence_.chunks(), stages = pass_.stages;
    const auto stage = [&](int place) -> Stage& {
      return *reinterpret_cast<Stage*>(reinterpret_cast<char*>(&staging_ + 1) + place * pass_.stage_bytes);
    };
    const auto index = [&](int step) { return kReversed ? chunks - 1 - step : step; };
    const auto fetch = [&](int step, int place) {
      if (step < chunks) copy_chunk<kWithQueries>(stage(place), index(step), values);
      end_copy_group();
    };
#pragma unroll 1
    for (int step = 0; step < max(stages - 1, 1); ++step) fetch(step, step);
    if (ends.start) for_each_entry(state, [&](float& value, int64_t at) { value = ends.start[at]; });
#pragma unroll 1
    for (int step = 0, place = 0, before = stages - 1; step < chunks; ++step) {
      stages == kMostStages ? wait_for_copy_groups<kMostStages - 2>() : wait_for_copy_groups<0>();
      share_tiles();
      work(stage(place), index(step), [&] {
        if (stages > 1) fetch(step + stages - 1, before);
      });
      if (stages == 1) __syncthreads(), fetch(step + 1, 0);
      before = place, place = place + 1 == stages ? 0 : place + 1;
    }
    if (ends.finish) for_each_entry(state, [&](float& value, int64_t at) { ends.finish[at] = value; });
  }

  __device__ __forceinline__ const Tile<kKeys>& writing_keys(const Stage& stage) const {
    return pass_.decayed ? stage.decayed_writes : stage.k;
  }

  // To a dense [batch, length, heads, value_width].
  __device__ __forceinline__ void store_result(const SquareOperand& values, void* result, int index) const {
    const Span chunk = sequence_.chunk(index);
    const int64_t first = (rule_.token_index(chunk.row, chunk.begin) * rule_.heads + head_) * rule_.value_width;
    store_tokens(values, static_cast<T*>(result) + first + tile_ * kValues, int64_t(rule_.heads) * rule_.value_width,
                 count_of(chunk), rule_.value_width - tile_ * kValues);
  }

  __device__ __forceinline__ void trace_state(const Operand<T, kKeys>& state, Trace* traces, int index) const {
    store_rows(state, staging_.state, trace_of(traces, index).state);
  }

  __device__ __forceinline__ void trace_tokens(const SquareOperand& values, Trace* traces, int index) const {
    store_tokens(values, trace_of(traces, index).tokens, kValues, kChunkLength, kValues);
  }

 private:
  __device__ __forceinline__ int64_t slot_and_head(int index) const {
    return int64_t(sequence_.first_slot + index) * rule_.heads + head_;
  }

  __device__ __forceinline__ Trace& trace_of(Trace* traces, int index) const {
    return traces[slot_and_head(index) * value_tiles(rule_) + tile_];
  }

  template <bool kWithQueries>
  __device__ __forceinline__ void copy_chunk(Stage& stage, int index, const Heads& values) const {
    const Span chunk = sequence_.chunk(index);
    const Prepared& prepared = pass_.prepared[slot_and_head(index)];
    if (pass_.decayed) {
      const Decayed& decayed = pass_.decayed[slot_and_head(index)];
      copy_tile(stage.k, decayed.reads);
      copy_tile(stage.decayed_writes, decayed.writes);
      if constexpr (kWithQueries) copy_tile(stage.q, decayed.queries);
    } else {
      copy_head(stage.k, rule_.k, chunk, key_head_, rule_.key_width);
      if constexpr (kWithQueries) copy_head(stage.q, rule_.q, chunk, key_head_, rule_.key_width);
    }
    copy_head(stage.values, values, chunk, head_, rule_.value_width, tile_ * kValues);
    copy_tile(stage.solved_transposed, prepared.solved_transposed);
    copy_factors(stage.factors, prepared.factors);
    if constexpr (kWithQueries) copy_tile(stage.scores, prepared.scores);
  }

  template <class Function>
  __device__ __forceinline__ void for_each_entry(State& state, Function function) const {
    const int64_t first = rule_.state_index(number_, head_);
    state.for_each([&](float& value, int half, int i) {
      const int key = State::col(i), col = tile_ * kValues + State::row(half);
      if (key < rule_.key_width && col < rule_.value_width) function(value, first + key * rule_.value_width + col);
    });
  }

  // Writes the transpose. A warp uses its own columns of the staging tile.
  __device__ __forceinline__ void store_tokens(const SquareOperand& values, T* first, int64_t stride, int rows,
                                               int cols) const {
    Tile<kValues>& tile = staging_.tokens;
    __syncwarp();
    values.write_transposed(tile);
    __syncwarp();
    repeat<kChunkLength / 16>([&](int i) {
      const int row = 16 * i + own_lane() % 16, col = 16 * warp_in_group() + own_lane() / 16 * kVectorSize;
      const uint4 vector = load_shared(tile.address() + tile.offset(row, col));
      if (row < rows && col < cols) store_vector(first + row * stride + col, vector);
    });
  }

  const Pass& pass_;
  const Rule& rule_;
  Staging& staging_;
  const int tile_, head_, number_, key_head_ = head_ / rule_.group();
  const Sequence sequence_;
};

__device__ __forceinline__ SquareOperand scaled(Square& tokens, const ByColumn<kChunkLength>& factors, float sign = 1) {
  return operand_of<kChunkLength>([&](int half, int i) { return tokens.at(half, i) * (sign * factors[i]); });
}

__device__ __forceinline__ void decay(State& state, const Factors& factors) {
  const ByColumn decays(factors.whole_decay);
  state.for_each([&](float& value, int, int i) { value *= decays[i]; });
}

// Makes y, or else leaves traces.
template <bool kMakesOutput>
__device__ __forceinline__ void sweep_forward(const Sweep& sweep, const Heads& v, const Ends& ends, void* y,
                                              Trace* traces) {
  State state;
  sweep.run<false, kMakesOutput>(state, ends, v, [&](const Stage& stage, int index, auto prefetch) {
    const Factors& factors = stage.factors;
    const auto entering = Operand<T, kKeys>::rounded(state);
    Square tokens, outputs;
    if constexpr (kMakesOutput) finish(tokens, outputs);  // Else the second is zeroed by copying the running first.
    start<Major::kDepth>(tokens, entering, stage.k);
    if constexpr (kMakesOutput) start<Major::kDepth>(outputs, entering, stage.q);
    prefetch();
    decay(state, factors);
    if constexpr (!kMakesOutput) sweep.trace_state(entering, traces, index);
    auto values = SquareOperand::read<Major::kWidth>(stage.values);
    const ByColumn reads(factors.reads), beta(factors.beta);
    kMakesOutput ? finish(tokens, outputs) : finish(tokens);

    tokens.for_each([&](float& value, int half, int i) { value = values.at(half, i) - reads[i] * value; });
    const SquareOperand weighted_errors = scaled(tokens, beta, -1);
    start<Major::kWidth>(tokens, weighted_errors, stage.solved_transposed);
    if constexpr (kMakesOutput) {
      const ByColumn queries(factors.queries);
      outputs.for_each([&](float& value, int, int i) { value *= queries[i]; });
    }
    const ByColumn writes(factors.writes);
    finish(tokens);

    const SquareOperand kept = kMakesOutput ? scaled(tokens, beta) : SquareOperand::rounded(tokens);
    if constexpr (kMakesOutput) start<Major::kDepth>(outputs, kept, stage.scores);
    const auto written =
        operand_of<kChunkLength>([&](int half, int i) { return tokens.at(half, i) * beta[i] * writes[i]; });
    if constexpr (kMakesOutput) finish(outputs);
    start<Major::kWidth>(state, written, sweep.writing_keys(stage));
    if constexpr (kMakesOutput) {
      sweep.store_result(SquareOperand::rounded(outputs), y, index);
    } else {
      sweep.trace_tokens(kept, traces, index);
    }
    finish(state);
  });
}

// The state's gradient goes through the transposes of the same products.
__device__ __forceinline__ void sweep_backward(const Sweep& sweep, const Backward& call, Trace* traces) {
  State state;
  const Ends ends{call.grad_last_state, call.gradients.first_state};
  sweep.run<true, true>(state, ends, call.grad_y, [&](const Stage& stage, int index, auto prefetch) {
    const Factors& factors = stage.factors;
    const auto entering = Operand<T, kKeys>::rounded(state);
    Square tokens;
    start<Major::kDepth>(tokens, entering, sweep.writing_keys(stage));
    prefetch();
    decay(state, factors);
    sweep.trace_state(entering, traces, index);
    auto grad_y = SquareOperand::read<Major::kWidth>(stage.values);
    const ByColumn writes(factors.writes), queries(factors.queries);
    finish(tokens);

    tokens.for_each([&](float& value, int, int i) { value *= writes[i]; });
    start<Major::kWidth>(tokens, grad_y, stage.scores);
    const auto queried = operand_of<kChunkLength>([&](int half, int i) { return grad_y.at(half, i) * queries[i]; });
    const ByColumn beta(factors.beta), reads(factors.reads);
    finish(tokens);

    const SquareOperand weighted = scaled(tokens, beta, -1);
    start<Major::kDepth>(tokens, weighted, stage.solved_transposed);
    start<Major::kWidth>(state, queried, stage.q);
    finish(tokens, state);

    const auto read =
        operand_of<kChunkLength>([&](int half, int i) { return tokens.at(half, i) * beta[i] * -reads[i]; });
    start<Major::kWidth>(state, read, stage.k);
    sweep.trace_tokens(SquareOperand::rounded(tokens), traces, index);
    sweep.store_result(scaled(tokens, beta), call.gradients.v, index);
    finish(state);
  });
}

__global__ void __launch_bounds__(kThreads) output_sweep(const __grid_constant__ Pass pass, const Ends ends, void* y) {
  extern __shared__ __align__(1024) char shared_memory[];
  follow_previous_kernel();
  sweep_forward<true>(Sweep(pass, blockIdx.x, shared_memory), pass.rule.v, ends, y, nullptr);
}

// Neither direction needs the other, so they run side by side.
__global__ void __launch_bounds__(kThreads)
    tracing_sweeps(const __grid_constant__ Pass pass, const __grid_constant__ Backward call, Trace* forward,
                   Trace* backward) {
  extern __shared__ __align__(1024) char shared_memory[];
  follow_previous_kernel();
  const Sweep sweep(pass, blockIdx.x / 2, shared_memory);
  if (blockIdx.x % 2) return sweep_backward(sweep, call, backward);
  sweep_forward<false>(sweep, pass.rule.v, {call.first_state, nullptr}, nullptr, forward);
}

Pass prepared_pass(const Launcher& launch, const Rule& rule) {
  const int64_t count = slot_count(rule) * rule.heads;
  const int stage_bytes = sizeof(Stage) - (rule.channel_decay ? 0 : sizeof(Stage::decayed_writes));
  const Pass pass{rule, launch.context.scratch<Prepared>(count),
                  rule.channel_decay ? launch.context.scratch<Decayed>(count) : nullptr, stage_bytes,
                  fitting_stages(launch, sizeof(Staging), stage_bytes, kMostStages)};
  prepare(launch, rule, pass.prepared, pass.decayed);
  return pass;
}

Grid grid_of(const Pass& pass, int directions) {
  return {int64_t(directions) * pass.rule.sequences * pass.rule.heads * value_tiles(pass.rule), kThreads,
          int(sizeof(Staging)) + pass.stages * pass.stage_bytes};
}

}  // namespace

void forward(const Launcher& launch, const Rule& rule, const Ends& states, void* y) {
  const Pass pass = prepared_pass(launch, rule);
  launch(output_sweep, grid_of(pass, 1), pass, states, y);
}

void backward(const Launcher& launch, const Rule& rule, const Backward& call) {
  const int64_t count = slot_count(rule) * rule.heads * value_tiles(rule);
  Trace* traces = launch.context.scratch<Trace>(2 * count);
  const Pass pass = prepared_pass(launch, rule);
  launch(tracing_sweeps, grid_of(pass, 2), pass, call, traces, traces + count);
  (rule.channel_decay ? find_channel_gradients : find_gradients)(launch, rule, call,
                                                                 {pass.prepared, {traces, traces + count}});
}

}  // namespace hk::delta::chunked
