// The walk through the chunks, with the state in registers.
//
// The outputs are made transposed, [width, rows], so that the state can be the left side of their product. An
// `Outputs` class from outputs.cuh takes them from there.
#pragma once

#include "decays.cuh"
#include "state.cuh"
#include "vectors.cuh"

namespace hk::ssm::mimo {

struct SweepMemory {
  VectorStage stages[2];
  Tile<kRows> pairs;
  Tile<kWidth> values;     // x by token, or o's gradient by row
  Tile<kWidth> extras[2];  // for the Outputs; the first has a row for each token
  ColumnSums column_sums;
  sm90::Barrier stage_filled[2], values_filled, extra_filled[2];
  Decays decays[kWarps];  // a launch has room only for those that it uses

  static constexpr int bytes(bool mapped) {
    return offsetof(SweepMemory, decays) + decays_at_once(mapped) * sizeof(Decays);
  }

  struct Tables {
    RotationTable rotation;
    PairTable pairs;
  };

  // They take the room that a paired form's few tokens leave.
  __device__ __forceinline__ Tables& tables() {
    return *reinterpret_cast<Tables*>(extras[0].bytes + kMimoTokens * kSwizzleBytes);
  }
};
static_assert(SweepMemory::bytes(false) <= 99 * 1024);

// A chunk's results leave from the room of its own vectors, which it has done with by then.
using ResultTiles = Tile<kWidth>[kStates / kWidth];

// Makes v from x.
template <class T>
class Projection {
 public:
  __device__ __forceinline__ explicit Projection(const Chunk& chunk) : weighted_(chunk.weighted) {
    ByRank w_x = ByRank::weights(chunk.problem.per_head.w_x, chunk);
    repeat<2>([&](int half) { weights_[half] = opaque(pack<T>(w_x.at(half, 0), w_x.at(half, 1))); });
  }

  __device__ __forceinline__ Operand<T, kRows> operator()(Operand<T, kRows> columns) const {
    if (weighted_)
      columns.for_each_pair([&](uint32_t& pair, int half, int) { pair = Packed<T>::mul(pair, weights_[half]); });
    return columns;
  }

 private:
  bool weighted_;
  uint32_t weights_[2];
};

// A thread's copies form three groups a round: the gate's inputs, the next chunk's b and c, and its values.
template <class T, Model kModel, class Outputs>
class Sweeper {
  static constexpr Side kSide = Outputs::kSide;
  static constexpr bool kForward = kSide == Side::kQueries;
  static constexpr bool kMapped = kHasMaps<kModel>;
  static constexpr int kDecays = decays_at_once(kMapped);
  using Stage = VectorStage;
  using Values = Operand<T, kRows>;

 public:
  __device__ __forceinline__ Sweeper(SweepMemory& memory, const Problem& problem, const Sweep& sweep,
                                     const typename Outputs::Arguments& arguments)
      : memory_(memory),
        problem_(problem),
        sweep_(sweep),
        warp_(uniform(warp_in_group())),
        sample_(uniform(blockIdx.x / problem.heads % problem.batch)),
        head_(uniform(blockIdx.x % problem.heads)),
        order_(uniform(blockIdx.x / problem.heads / problem.batch)),
        piece_(kForward ? order_ : sweep.pieces - 1 - order_),
        first_(sweep.window.first + piece_ * sweep.piece_chunks),
        count_(min(sweep.piece_chunks, sweep.window.first + sweep.window.count - first_)),
        vectors_(memory.stages, memory.stage_filled, chunk_at(0)),
        value_loader_(kForward ? problem.x : sweep.grad_o, chunk_at(0), kForward ? By::kToken : By::kRow,
                      memory.values_filled, Mover::kValues),
        angle_reader_(chunk_at(0)),
        own_bias_{bias(kForward, 0), bias(kForward, 1)},
        other_bias_{bias(!kForward, 0), bias(!kForward, 1)},
        project_(chunk_at(0)),
        skip_(problem.per_head.skip ? problem.per_head.skip[head_] : 0),
        outputs_(memory, sweep, arguments, chunk_at(0)),
        table_angles_(chunk_at(0)) {}

  __device__ __forceinline__ void run() {
    if constexpr (kMapped) {
      if (threadIdx.x < 2) memory_.stage_filled[threadIdx.x].init(1 + Outputs::kWanted);
      if (threadIdx.x < 2) memory_.extra_filled[threadIdx.x].init(1);
      if (threadIdx.x == 0) memory_.values_filled.init(1);
      share_tiles();
    }
    fetch_vectors(0);
    fetch_values(0);
    if (makes_decays(0)) fetch_scalars(0);
    fetch_table_angles(0);
    fetch_angles(0);
    start_state(chunk_at(0));
    make_tables(0);

    float log_decay = 0;
#pragma unroll 1
    for (int step = 0; step < count_; ++step) {
      vectors_.wait(step);
      if (!Outputs::kWanted) fetch_vectors(step + 1);  // no product is long enough to hide this behind
      prepare(step);
      if (!Outputs::kWanted) log_decay += decays(step).log_total();
      wait_for_copy_groups<Outputs::kWanted ? 0 : 1>();
      __syncwarp();
      value_loader_.wait(chunk_at(step));
      const Values values = kForward ? project_(read_tokens<T>(memory_.values, form()))
                                     : Values::template read<Major::kWidth>(memory_.values);
      if constexpr (Outputs::kWanted) {
        advance_with_outputs(step, values);
      } else {
        advance(step, values);
      }
    }
    if constexpr (kMapped && Outputs::kWanted) {
      share_tiles();
      outputs_.send(results(count_ - 1), chunk_at(count_ - 1));
    }
    outputs_.finish(sweep_, chunk_at(0));
    finish_state(chunk_at(count_ - 1), log_decay);
    if constexpr (kMapped) sm90::wait_for_store_reads();
  }

 private:
  __device__ __forceinline__ Form form() const { return Form::of<kModel>(problem_); }

  __device__ __forceinline__ Chunk chunk_at(int step) const {
    return {form(), problem_, sample_, head_, kForward ? first_ + step : first_ + count_ - 1 - step, warp_};
  }

  __device__ __forceinline__ Bias<T> bias(bool of_queries, int band) const {
    const PerHead<const float>& all = problem_.per_head;
    return Bias<T>(LoadedBias<false>(head_bias(of_queries ? all.c_bias : all.b_bias, chunk_at(0)), chunk_at(0), band));
  }

  __device__ __forceinline__ ResultTiles& results(int step) const {
    return reinterpret_cast<ResultTiles&>(memory_.stages[uniform(step % 2)].own);
  }

  __device__ __forceinline__ void fetch_vectors(int step) {
    if (step < count_) {
      vectors_.fetch(step, chunk_at(step));
      if (Outputs::kWanted && !form().paired) angle_reader_.announce(chunk_at(step));
    }
    end_copy_group();
  }

  __device__ __forceinline__ void fetch_values(int step) {
    if (step < count_) {
      const Chunk chunk = chunk_at(step), next = chunk_at(min(step + 1, count_ - 1));
      value_loader_.start(memory_.values, chunk, next);
      outputs_.fetch_with_values(chunk, next);
    }
    end_copy_group();
  }

  __device__ __forceinline__ void fetch_gate(int step) {
    outputs_.fetch_gate(chunk_at(step), chunk_at(min(step + 1, count_ - 1)));
    end_copy_group();
  }

  // After the last chunk, these four take that chunk's again.
  __device__ __forceinline__ void fetch_scalars(int step) { scalars_.load(chunk_at(min(step + warp_, count_ - 1))); }

  __device__ __forceinline__ void fetch_table_angles(int step) {
    if (form().paired) table_angles_.load(chunk_at(min(step, count_ - 1)));
  }

  __device__ __forceinline__ void fetch_angles(int step) {
    if (!form().paired) angles_ = angle_reader_.read(chunk_at(min(step, count_ - 1)), 0);
  }

  // What it uses was loaded a round ago. Within a round, the compiler would move the use up to the load.
  __device__ __forceinline__ void make_tables(int step) {
    if (form().paired) table_angles_.fill<T>(memory_.tables().rotation);
    if (makes_decays(step)) {
      memory_.decays[warp_].set<kSide>(scalars_, chunk_at(min(step + warp_, count_ - 1)));
      fetch_scalars(step + kDecays);
    }
    fetch_table_angles(step + 1);
    __syncwarp();
  }

  __device__ __forceinline__ bool makes_decays(unsigned step) const {
    return step % kDecays == 0 && (kDecays == kWarps || warp_ < kDecays);
  }
  __device__ __forceinline__ const Decays& decays(unsigned step) const { return memory_.decays[step % kDecays]; }

  // Turns b and c into k and q, in place.
  __device__ __forceinline__ void prepare(int step) {
    if (form().angles == 0 && !form().biased) return;
    Stage& stage = memory_.stages[step % 2];
    if (kForward && form().normed) return prepare_for_norm(stage, chunk_at(step));
    repeat<kBands>([&](int band) {
      const auto biased = [&](Tile<kStates>& tile, const Bias<T>& bias) {
        Band<T> values = read_copied(tile, band);
        bias.add_to(values);
        return values;
      };
      Band<T> other = biased(stage.other, other_bias_[band]), own{};
      if (Outputs::kWanted) own = biased(stage.own, own_bias_[band]);
      if (turns(form(), band)) {
        const auto rotation = form().paired
                                  ? Rotation<T>::template read<false>(memory_.tables().rotation)
                                  : Rotation<T>(band == 0 ? angles_ : angle_reader_.read(chunk_at(step), band));
        rotation.turn(other);
        if (Outputs::kWanted) rotation.turn(own);
      }
      write_band(stage.other, form(), band, other);
      if (Outputs::kWanted) write_band(stage.own, form(), band, own);
    });
  }

  __device__ __forceinline__ void prepare_for_norm(Stage& stage, const Chunk& chunk) {
#pragma unroll 1
    for (int n = 0; n < kBands * (1 + Outputs::kWanted); ++n) {
      const int band = n % kBands, queries = n / kBands;
      Tile<kStates>& tile = queries ? stage.own : stage.other;
      Band<T> values = read_copied(tile, band);
      const float* bias = queries ? problem_.per_head.c_bias : problem_.per_head.b_bias;
      prepare_in_fp32(values, head_bias(bias, chunk), angle_reader_.read(chunk, band), chunk, band);
      write_band(tile, chunk, band, values);
    }
  }

  __device__ __forceinline__ Band<T> read_copied(Tile<kStates>& tile, int band) const {
    return form().adjacent ? read_interleaved_band<T>(tile, band) : read_band<T, false>(tile, form(), band);
  }

  __device__ __forceinline__ void advance(int step, const Values& values) {
    publish_tiles();
    __syncwarp();
    if (!kMapped) fetch_values(step + 1);  // a warp copies only what it reads itself
    fetch_angles(step + 1);
    const Operand<T, kStates> rounded = take_state(step);
    if (sweep_.chunk_states) keep(rounded, chunk_at(step));
    const Values scaled = scale_for_update(step, values);
    __syncthreads();
    start<Major::kWidth>(state_, scaled, memory_.stages[step % 2].other);
    if (kMapped) fetch_values(step + 1);
    make_tables(step + 1);
    finish(state_);
  }

  // What needs no product's result is placed where one is under way.
  __device__ __forceinline__ void advance_with_outputs(int step, const Values& values) {
    const Chunk chunk = chunk_at(step);
    const Stage& stage = memory_.stages[uniform(step % 2)];
    outputs_.begin(values, project_, chunk);
    share_tiles();
    Sums<kRows> pairs;
    start_from_tiles<T>(pairs, stage.own, stage.other);
    outputs_.start_pairs();
    if (step > 0) outputs_.send(results(step - 1), chunk_at(step - 1));
    const PairWeights<kSide, kModel> weights(decays(step), memory_.tables().pairs, chunk);
    outputs_.weigh(pairs, weights, skip_, chunk);  // the skip connection is a weight of each row on itself
    Operand<T, kRows>::rounded(pairs).write(memory_.pairs);
    publish_tiles();

    Columns sums;
    const Operand<T, kStates> rounded = take_state(step);
    start<Major::kDepth>(sums, rounded, stage.own);
    fetch_gate(step);
    fetch_vectors(step + 1);
    if (!Outputs::kCheckpoints) keep(rounded, chunk);
    const Values scaled = scale_for_update(step, values);
    finish(sums);
    sums.for_each([&](float& sum, int, int i) { sum *= decays(step).factor(kSide, form(), i); });
    __syncthreads();

    start<Major::kDepth>(sums, values, memory_.pairs);
    start<Major::kWidth>(state_, scaled, stage.other);
    fetch_values(step + 1);
    fetch_angles(step + 1);
    make_tables(step + 1);
    finish(sums, state_);
    wait_for_copy_groups<2>();
    __syncwarp();
    outputs_.take(sums, results(step), chunk);
  }

  // Returns the state that the chunk meets, in 16 bits, and decays the one in fp32.
  __device__ __forceinline__ Operand<T, kStates> take_state(int step) {
    if (Outputs::kCheckpoints) keep_checkpoint(chunk_at(step));
    const auto rounded = Operand<T, kStates>::rounded(state_);
    const float total = decays(step).total();
    state_.for_each([&](float& value, int, int) { value *= total; });
    return rounded;
  }

  __device__ __forceinline__ Values scale_for_update(int step, Values values) const {
    const auto factor = [&](int i) { return decays(step).factor(kForward ? Side::kKeys : Side::kQueries, form(), i); };
    values.for_each_pair(
        [&](uint32_t& pair, int, int i) { pair = Packed<T>::mul(pair, pack<T>(factor(i), factor(i + 1))); });
    return values;
  }

  __device__ __forceinline__ void keep(const Operand<T, kStates>& rounded, const Chunk& chunk) const {
    sweep_.chunk_states[chunk.number_in(sweep_.window)].store(rounded);
  }

  __device__ __forceinline__ void keep_checkpoint(const Chunk& chunk) {
    if (!sweep_.checkpoints || chunk.index % kSpan != 0) return;
    const int64_t number = int64_t(chunk.head_number()) * ceil_div(problem_.chunks, kSpan) + chunk.index / kSpan;
    store_state(state_, chunk, sweep_.checkpoints + number * problem_.state_size());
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
    } else if (order_ == sweep_.pieces - 1 && sweep_.end) {
      stored = sweep_.end + last.head_number() * problem_.state_size();
    }
    if (stored) store_state(state_, last, stored);
  }

  SweepMemory& memory_;
  const Problem& problem_;
  const Sweep& sweep_;
  const int warp_, sample_, head_;
  const int order_, piece_;  // counted in the sweep's direction, and in time
  const int first_, count_;  // of the piece's chunks
  const VectorStages<T, kSide, Outputs::kWanted, kMapped> vectors_;
  const TileLoader<T, kMapped> value_loader_;
  const AngleReader<false> angle_reader_;
  const Bias<T> own_bias_[kBands], other_bias_[kBands];
  const Projection<T> project_;
  const float skip_;
  Outputs outputs_;
  TokenScalars scalars_;
  TableAngles table_angles_;
  Angles angles_;  // of the first band, where there is no table
  State state_;
};

template <class T, Model kModel, class Outputs>
__global__ void __launch_bounds__(kThreads, 2)
    sweep_chunks(const __grid_constant__ Problem problem, const __grid_constant__ Sweep sweep,
                 const __grid_constant__ typename Outputs::Arguments arguments) {
  extern __shared__ __align__(1024) char shared_memory[];
  auto& memory = *reinterpret_cast<SweepMemory*>(shared_memory);
  follow_previous_kernel();
  Sweeper<T, kModel, Outputs>(memory, problem, sweep, arguments).run();
}

// The last piece has no first pass: nothing comes after it.
template <class T, Model kModel, class Outputs>
void launch_sweep(const Launcher& launch, const Problem& problem, const Sweep& sweep,
                  const typename Outputs::Arguments& arguments) {
  const int64_t blocks = problem.all_heads() * (sweep.pieces - sweep.first_pass);
  const int bytes = SweepMemory::bytes(is_mapped(launch, kModel));
  launch(sweep_chunks<T, kModel, Outputs>, {blocks, kThreads, bytes}, problem, sweep, arguments);
}

}  // namespace hk::ssm::mimo
