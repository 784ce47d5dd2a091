// The walk through the chunks, with the state in registers.
//
// The outputs are made transposed, [width, rows], so that the state can be the left side of their product. An
// `Outputs` class from outputs.cuh takes them from there.
#pragma once

#include "decays.cuh"
#include "rotation.cuh"
#include "state.cuh"

namespace hk::ssm::mimo {

using OutputRows = Staging<kWidth, 4>;

struct SweepMemory {
  struct Stage {
    union {
      Tile<kStates> own;
      OutputRows outputs;
    };
    Tile<kStates> other;
    Tile<kWidth> values;
  } stages[2];
  Tile<kRows> pairs;
  Decays decays;
};
static_assert(sizeof(SweepMemory) <= 99 * 1024);

template <class T, class Outputs>
class Sweeper {
  static constexpr Side kSide = Outputs::kSide;
  static constexpr bool kForward = kSide == Side::kQueries;
  using Stage = SweepMemory::Stage;

 public:
  __device__ __forceinline__ Sweeper(SweepMemory& memory, Form form, const Problem& problem, const Sweep& sweep)
      : memory_(memory), form_(form), problem_(problem), sweep_(sweep) {
    const unsigned all_heads = problem.all_heads();
    order_ = blockIdx.x / all_heads, head_ = blockIdx.x % all_heads;
    piece_ = kForward ? order_ : sweep.pieces - 1 - order_;
  }

  __device__ __forceinline__ void run(const typename Outputs::Arguments& arguments) {
    const int first = sweep_.window.first + piece_ * sweep_.piece_chunks;
    const int count = min(sweep_.piece_chunks, sweep_.window.first + sweep_.window.count - first);
    const int sample = head_ / problem_.heads, head = head_ % problem_.heads,
              group = head / (problem_.heads / problem_.groups);
    const auto chunk_at = [&](int step) {
      return Chunk{form_, problem_, sample, head, kForward ? first + step : first + count - 1 - step};
    };

    fetch(memory_.stages[0], chunk_at(0), group);
    TokenScalars scalars(chunk_at(0));
    const float skip = problem_.per_head.skip ? problem_.per_head.skip[head] : 0;
    Outputs outputs(arguments, sweep_);
    start_state(chunk_at(0));

    float log_decay = 0;
#pragma unroll 1
    for (int step = 0; step < count; ++step) {
      const Chunk chunk = chunk_at(step);
      Stage& stage = memory_.stages[step % 2];
      prepare(stage, chunk, scalars);
      warpgroup::share_tiles();
      if (step + 1 < count) {
        fetch(memory_.stages[(step + 1) % 2], chunk_at(step + 1), group);
        scalars = TokenScalars(chunk_at(step + 1));
      }
      log_decay += memory_.decays.log_total();
      if constexpr (Outputs::kWanted) {
        advance_with_outputs(stage, chunk, skip, outputs);
      } else {
        keep_state(chunk);
        start_update(stage, Operand<T, kRows>::template read<Major::kWidth>(stage.values));
        warpgroup::finish(state_);
        __syncthreads();
      }
    }
    outputs.finish(memory_.stages[count % 2].outputs, Chunk{form_, problem_, sample, head, first});
    finish_state(chunk_at(count - 1), log_decay);
  }

 private:
  __device__ __forceinline__ void fetch(Stage& stage, const Chunk& chunk, int group) const {
    if (Outputs::kWanted) copy_vectors<T>(stage.own, kForward ? problem_.c : problem_.b, chunk, group);
    copy_vectors<T>(stage.other, kForward ? problem_.b : problem_.c, chunk, group);
    copy_values<T>(stage.values, kForward ? problem_.x : sweep_.grad_o, chunk);
    Rotation::announce(chunk);
  }

  __device__ __forceinline__ void prepare(Stage& stage, const Chunk& chunk, const TokenScalars& scalars) const {
    const float *b_bias = problem_.per_head.b_bias, *c_bias = problem_.per_head.c_bias;
    Rotation rotation(chunk);
    memory_.decays.set(scalars);
    wait_for_copies();
    if (kForward) project_values<T>(stage.values, chunk);
    if (problem_.angles == 0 && !b_bias && !c_bias) return;
    for_own_rows([&](int i) {
      rotation.move_to(i);
      if (Outputs::kWanted) prepare_row<T>(stage.own, stage.own, kForward ? c_bias : b_bias, rotation, chunk, i);
      prepare_row<T>(stage.other, stage.other, kForward ? b_bias : c_bias, rotation, chunk, i);
    });
  }

  __device__ __forceinline__ void advance_with_outputs(Stage& stage, const Chunk& chunk, float skip, Outputs& outputs) {
    const Decays& decays = memory_.decays;
    Sums<kRows> pairs, sums;
    warpgroup::start<Major::kDepth>(pairs, Operand<T, kStates>::read(stage.own), stage.other);
    warpgroup::finish(pairs);
    warpgroup::start<Major::kDepth>(sums, keep_state(chunk), stage.own);

    // The skip connection is a weight of each row on itself.
    decays.for_each_pair<kSide>(pairs, form_.rank_shift, [&](float& dot, int half, int i, Decays::Pair pair) {
      dot = fmaf(dot, pair.weight, pairs.row(half) == pairs.col(i) ? skip : 0);
    });
    Operand<T, kRows>::rounded(pairs).write(memory_.pairs);
    const auto values = Operand<T, kRows>::template read<Major::kWidth>(stage.values);
    warpgroup::finish(sums);
    sums.for_each([&](float& sum, int, int i) { sum *= Decays::of_col(decays.factors(kSide), i); });
    start_update(stage, values);

    warpgroup::share_tiles();
    warpgroup::start<Major::kDepth>(sums, values, memory_.pairs);
    typename Outputs::Inputs inputs(outputs, chunk);
    warpgroup::finish(state_, sums);
    stage.outputs.write_transposed(sums);
    __syncthreads();
    outputs.take(stage.outputs, stage.values, inputs, chunk);
  }

  __device__ __forceinline__ void start_update(Stage& stage, Operand<T, kRows> values) {
    const float* factors = memory_.decays.factors(kForward ? Side::kKeys : Side::kQueries);
    values.for_each_pair([&](uint32_t& pair, int, int i) {
      const float2 both = unpack<T>(pair);
      pair = pack<T>(both.x * Decays::of_col(factors, i), both.y * Decays::of_col(factors, i + 1));
    });
    const float total = memory_.decays.total();
    state_.for_each([&](float& value, int, int) { value *= total; });
    warpgroup::start<Major::kWidth>(state_, values, stage.other);
  }

  // Stores what the caller wants of the state that the chunk meets, and returns it in 16 bits.
  __device__ __forceinline__ Operand<T, kStates> keep_state(const Chunk& chunk) {
    if (Outputs::kCheckpoints && sweep_.checkpoints && chunk.index % kSpan == 0) {
      const int64_t number = int64_t(head_) * ceil_div(problem_.chunks, kSpan) + chunk.index / kSpan;
      store_state(state_, chunk, sweep_.checkpoints + number * problem_.state_size());
    }
    return keep_rounded(chunk, kForward ? chunk.index : chunk.index + 1);
  }

  __device__ __forceinline__ Operand<T, kStates> keep_rounded(const Chunk& chunk, int boundary) {
    const auto rounded = Operand<T, kStates>::rounded(state_);
    if (sweep_.chunk_states) {
      store_rounded(rounded, sweep_.chunk_states + chunk_state_offset(chunk, sweep_.window, boundary));
    }
    return rounded;
  }

  __device__ __forceinline__ void start_state(const Chunk& first) {
    if (sweep_.first_pass) return;
    const int earlier = sweep_.piece_states ? order_ : 0;
#pragma unroll 1
    for (int order = sweep_.origin ? -1 : 0; order < earlier; ++order) {
      const int64_t number = order * problem_.all_heads() + head_;
      const float* stored =
          order < 0 ? sweep_.origin + head_ * sweep_.origin_head_stride + piece_ * sweep_.origin_piece_stride
                    : sweep_.piece_states + number * problem_.state_size();
      carry_state(state_, first, order < 0 ? 0 : fast_exp2(sweep_.piece_decays[number]), stored);
    }
  }

  __device__ __forceinline__ void finish_state(const Chunk& last, float log_decay) {
    float* stored = nullptr;
    if (sweep_.first_pass) {
      stored = sweep_.piece_states + blockIdx.x * problem_.state_size();
      if (threadIdx.x == 0) sweep_.piece_decays[blockIdx.x] = log_decay;
    } else if (order_ == sweep_.pieces - 1) {
      if (sweep_.end) stored = sweep_.end + head_ * problem_.state_size();
      if (!kForward) keep_rounded(last, last.index);
    }
    if (stored) store_state(state_, last, stored);
  }

  SweepMemory& memory_;
  const Form form_;
  const Problem& problem_;
  const Sweep& sweep_;
  int head_;           // over the whole batch
  int piece_, order_;  // counted in time, and in the sweep's direction
  State state_;
};

template <class T, class Outputs, bool kUsual>
__global__ void __launch_bounds__(kThreads, 2)
    sweep_chunks(const __grid_constant__ Problem problem, const __grid_constant__ Sweep sweep,
                 const __grid_constant__ typename Outputs::Arguments arguments) {
  extern __shared__ __align__(1024) char shared_memory[];
  follow_previous_kernel();
  Sweeper<T, Outputs>(*reinterpret_cast<SweepMemory*>(shared_memory), Form::of<kUsual>(problem), problem, sweep)
      .run(arguments);
}

// The last piece has no first pass: nothing comes after it.
template <class T, class Outputs>
void launch_sweep(const Launcher& launch, const Problem& problem, const Sweep& sweep,
                  const typename Outputs::Arguments& arguments) {
  const int64_t blocks = problem.all_heads() * (sweep.pieces - sweep.first_pass);
  launch(Form::is_usual(problem) ? sweep_chunks<T, Outputs, true> : sweep_chunks<T, Outputs, false>,
         {blocks, kThreads, sizeof(SweepMemory)}, problem, sweep, arguments);
}

}  // namespace hk::ssm::mimo
