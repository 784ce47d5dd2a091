// The walk through the chunks, with the state in registers.
//
// The outputs are made transposed, [width, rows], so that the state can be the left side of their product. An
// `Outputs` class from outputs.cuh takes them from there.
#pragma once

#include "decays.cuh"
#include "rotation.cuh"
#include "state.cuh"

namespace hk::ssm::mimo {

struct SweepMemory {
  struct Stage {
    Tile<kStates> own, other;
  } stages[2];
  Tile<kRows> pairs;
  Tile<kWidth> values;     // x by token, or o's gradient by row
  Tile<kWidth> extras[2];  // for the Outputs
  Decays decays;
  ColumnSums column_sums;
};
static_assert(sizeof(SweepMemory) <= 99 * 1024);

// Makes v from x.
template <class T>
class Projection {
 public:
  __device__ __forceinline__ explicit Projection(const Chunk& chunk) {
    ByRank w_x = ByRank::weights(chunk.problem.per_head.w_x, chunk);
    repeat<2>([&](int half) { weights_[half] = opaque(pack<T>(w_x.at(half, 0), w_x.at(half, 1))); });
  }

  __device__ __forceinline__ Operand<T, kRows> operator()(Operand<T, kRows> columns) const {
    columns.for_each_pair([&](uint32_t& pair, int half, int) { pair = Packed<T>::mul(pair, weights_[half]); });
    return columns;
  }

 private:
  uint32_t weights_[2];
};

// A thread's copies form three groups a round: the gate's inputs, the next chunk's b and c, and its values.
template <class T, class Outputs>
class Sweeper {
  static constexpr Side kSide = Outputs::kSide;
  static constexpr bool kForward = kSide == Side::kQueries;
  using Stage = SweepMemory::Stage;
  using Values = Operand<T, kRows>;

 public:
  __device__ __forceinline__ Sweeper(SweepMemory& memory, Form form, const Problem& problem, const Sweep& sweep,
                                     const typename Outputs::Arguments& arguments)
      : memory_(memory),
        form_(form),
        problem_(problem),
        sweep_(sweep),
        sample_(uniform(blockIdx.x / problem.heads % problem.batch)),
        head_(uniform(blockIdx.x % problem.heads)),
        order_(uniform(blockIdx.x / problem.heads / problem.batch)),
        piece_(kForward ? order_ : sweep.pieces - 1 - order_),
        first_(sweep.window.first + piece_ * sweep.piece_chunks),
        count_(min(sweep.piece_chunks, sweep.window.first + sweep.window.count - first_)),
        own_reader_(kForward ? problem.c : problem.b, chunk_at(0)),
        other_reader_(kForward ? problem.b : problem.c, chunk_at(0)),
        value_reader_(kForward ? RowReader<T>::by_token(problem.x, chunk_at(0))
                               : RowReader<T>::by_row(sweep.grad_o, chunk_at(0), CopyShare::of_warp())),
        angle_reader_(chunk_at(0)),
        own_bias_(kForward ? problem.per_head.c_bias : problem.per_head.b_bias, chunk_at(0)),
        other_bias_(kForward ? problem.per_head.b_bias : problem.per_head.c_bias, chunk_at(0)),
        project_(chunk_at(0)),
        skip_(problem.per_head.skip ? problem.per_head.skip[head_] : 0),
        outputs_(memory, sweep, arguments, chunk_at(0)),
        scalars_(chunk_at(0)),
        angles_(angle_reader_.read(chunk_at(0), 0)) {}

  __device__ __forceinline__ void run() {
    fetch_vectors(0);
    fetch_values(0);
    start_state(chunk_at(0));
    memory_.decays.set(scalars_);

    float log_decay = 0;
#pragma unroll 1
    for (int step = 0; step < count_; ++step) {
      wait_for_copy_groups<1>();
      __syncthreads();
      if (!Outputs::kWanted) fetch_vectors(step + 1);  // no product is long enough to hide this behind
      prepare(step);
      log_decay += memory_.decays.log_total();
      wait_for_copy_groups<Outputs::kWanted ? 0 : 1>();
      __syncwarp();
      const Values values = kForward ? project_(read_tokens<T>(memory_.values, form_))
                                     : Values::template read<Major::kWidth>(memory_.values);
      if constexpr (Outputs::kWanted) {
        advance_with_outputs(step, values);
      } else {
        advance(step, values);
      }
    }
    outputs_.finish(chunk_at(0));
    finish_state(chunk_at(count_ - 1), log_decay);
  }

 private:
  __device__ __forceinline__ Chunk chunk_at(int step) const {
    return {form_, problem_, sample_, head_, kForward ? first_ + step : first_ + count_ - 1 - step};
  }

  __device__ __forceinline__ void fetch_vectors(int step) {
    if (step < count_) {
      const Chunk chunk = chunk_at(step);
      Stage& stage = memory_.stages[step % 2];
      if (Outputs::kWanted) own_reader_.copy(stage.own, chunk);
      other_reader_.copy(stage.other, chunk);
      if (Outputs::kWanted) angle_reader_.announce(chunk);
    }
    end_copy_group();
  }

  __device__ __forceinline__ void fetch_values(int step) {
    if (step < count_) {
      const Chunk chunk = chunk_at(step);
      value_reader_.copy(memory_.values, chunk);
      outputs_.fetch_with_values(chunk);
    }
    end_copy_group();
  }

  __device__ __forceinline__ void fetch_gate(int step) {
    outputs_.fetch_gate(chunk_at(step), chunk_at(min(step + 1, count_ - 1)));
    end_copy_group();
  }

  // After the last chunk, these two load that chunk's again.
  __device__ __forceinline__ void fetch_scalars(int step) { scalars_ = TokenScalars(chunk_at(min(step, count_ - 1))); }
  __device__ __forceinline__ void fetch_angles(int step) {
    angles_ = angle_reader_.read(chunk_at(min(step, count_ - 1)), 0);
  }

  // Turns b and c into k and q, in place.
  __device__ __forceinline__ void prepare(int step) {
    if (form_.angles == 0 && !problem_.per_head.b_bias && !problem_.per_head.c_bias) return;
    Stage& stage = memory_.stages[step % 2];
    if (kForward && form_.normed) return prepare_for_norm(stage, chunk_at(step));
    repeat<kBands>([&](int band) {
      const auto biased = [&](Tile<kStates>& tile, const Bias<T, false>& bias) {
        Band<T> values = read_copied(tile, band);
        bias.add_to(values, band);
        return values;
      };
      Band<T> other = biased(stage.other, other_bias_), own{};
      if (Outputs::kWanted) own = biased(stage.own, own_bias_);
      if (turns(form_, band)) {
        const Rotation<T> rotation(band == 0 ? angles_ : angle_reader_.read(chunk_at(step), band));
        rotation.turn(other);
        if (Outputs::kWanted) rotation.turn(own);
      }
      write_band(stage.other, band, other);
      if (Outputs::kWanted) write_band(stage.own, band, own);
    });
  }

  __device__ __forceinline__ void prepare_for_norm(Stage& stage, const Chunk& chunk) {
#pragma unroll 1
    for (int n = 0; n < kBands * (1 + Outputs::kWanted); ++n) {
      const int band = n % kBands, queries = n / kBands;
      Tile<kStates>& tile = queries ? stage.own : stage.other;
      Band<T> values = read_copied(tile, band);
      const float* bias = queries ? problem_.per_head.c_bias : problem_.per_head.b_bias;
      prepare_in_fp32(values, bias, angle_reader_.read(chunk, band), chunk, band);
      write_band(tile, band, values);
    }
  }

  __device__ __forceinline__ Band<T> read_copied(Tile<kStates>& tile, int band) const {
    return form_.adjacent ? read_interleaved_band<T>(tile, band) : read_band<T, false>(tile, band);
  }

  __device__ __forceinline__ void advance(int step, const Values& values) {
    publish_tiles();
    __syncwarp();
    fetch_values(step + 1);
    fetch_scalars(step + 1);
    fetch_angles(step + 1);
    keep_state(chunk_at(step));
    const Values scaled = prepare_update(values);
    __syncthreads();
    start<Major::kWidth>(state_, scaled, memory_.stages[step % 2].other);
    memory_.decays.set(scalars_);
    finish(state_);
  }

  __device__ __forceinline__ void advance_with_outputs(int step, const Values& values) {
    const Chunk chunk = chunk_at(step);
    const Stage& stage = memory_.stages[step % 2];
    outputs_.begin(values, project_, chunk);
    share_tiles();
    Sums<kRows> pairs;
    start_from_tiles<T, Major::kDepth>(pairs, stage.own, stage.other);
    outputs_.weigh(pairs, chunk);
    write_pairs(pairs);
    publish_tiles();

    Columns sums;
    fetch_scalars(step + 1);
    start<Major::kDepth>(sums, keep_state(chunk), stage.own);
    fetch_gate(step);
    fetch_vectors(step + 1);
    const Values scaled = prepare_update(values);
    finish(sums);
    sums.for_each([&](float& sum, int, int i) { sum *= factor(kSide, i); });
    __syncthreads();

    start<Major::kDepth>(sums, values, memory_.pairs);
    start<Major::kWidth>(state_, scaled, stage.other);
    fetch_values(step + 1);
    fetch_angles(step + 1);
    memory_.decays.set(scalars_);
    finish(sums, state_);
    wait_for_copy_groups<2>();
    __syncwarp();
    outputs_.take(sums, chunk);
  }

  // The skip connection is a weight of each row on itself.
  __device__ __forceinline__ void write_pairs(Sums<kRows>& pairs) {
    Operand<T, kRows>::rounded(pairs).write(memory_.pairs);
    __syncwarp();
    if (!problem_.per_head.skip || lane() >= 16) return;
    uint16_t& own = memory_.pairs.template at<uint16_t>(16 * warp() + lane(), 16 * warp() + lane());
    own = pack<T>(unpack<T>(own).x + skip_, 0);
  }

  __device__ __forceinline__ float factor(Side side, int i) const {
    return Decays::of_col(memory_.decays.factors(side), form_.paired ? i / 2 * 2 : i);
  }

  // Decays the state, and returns the values as they are to be added to it.
  __device__ __forceinline__ Values prepare_update(Values values) {
    constexpr Side kOther = kForward ? Side::kKeys : Side::kQueries;
    values.for_each_pair([&](uint32_t& pair, int, int i) {
      pair = Packed<T>::mul(pair, pack<T>(factor(kOther, i), factor(kOther, i + 1)));
    });
    const float total = memory_.decays.total();
    state_.for_each([&](float& value, int, int) { value *= total; });
    return values;
  }

  // Stores what the caller wants of the state that the chunk meets, and returns it in 16 bits.
  __device__ __forceinline__ Operand<T, kStates> keep_state(const Chunk& chunk) {
    if (Outputs::kCheckpoints && sweep_.checkpoints && chunk.index % kSpan == 0) {
      const int64_t number = chunk.head_number() * ceil_div(problem_.chunks, kSpan) + chunk.index / kSpan;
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
      const int64_t number = order * problem_.all_heads() + first.head_number();
      const float* stored = order < 0 ? sweep_.origin + first.head_number() * sweep_.origin_head_stride +
                                            piece_ * sweep_.origin_piece_stride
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
      if (sweep_.end) stored = sweep_.end + last.head_number() * problem_.state_size();
      if (!kForward) keep_rounded(last, last.index);
    }
    if (stored) store_state(state_, last, stored);
  }

  SweepMemory& memory_;
  const Form form_;
  const Problem& problem_;
  const Sweep& sweep_;
  const int sample_, head_;
  const int order_, piece_;  // counted in the sweep's direction, and in time
  const int first_, count_;  // of the piece's chunks
  const VectorReader<T> own_reader_, other_reader_;
  const RowReader<T> value_reader_;
  const AngleReader<false> angle_reader_;
  const Bias<T, false> own_bias_, other_bias_;
  const Projection<T> project_;
  const float skip_;
  Outputs outputs_;
  TokenScalars scalars_;
  Angles angles_;  // of the first band
  State state_;
};

template <class T, class Outputs, bool kUsual>
__global__ void __launch_bounds__(kThreads, 2)
    sweep_chunks(const __grid_constant__ Problem problem, const __grid_constant__ Sweep sweep,
                 const __grid_constant__ typename Outputs::Arguments arguments) {
  extern __shared__ __align__(1024) char shared_memory[];
  auto& memory = *reinterpret_cast<SweepMemory*>(shared_memory);
  follow_previous_kernel();
  Sweeper<T, Outputs>(memory, Form::of<kUsual>(problem), problem, sweep, arguments).run();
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
