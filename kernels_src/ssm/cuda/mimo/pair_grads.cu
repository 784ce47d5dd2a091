// The gradients of q and k, and of all that they are made of. With G = grad_o @ v.T,
//
//   grad_q = from_start * (grad_o @ U) + (M * G) @ k          grad_k = later * to_end * (v @ grad_U) + (M * G).T @ q
//
// A thread block takes one chunk, with a team for each side. It goes through the heads of a group, which share b and c,
// and keeps the sums of their gradients in registers. Those are transposed, so each head's q and k are made in
// registers as well.
#include <utility>

#include "pair_operands.cuh"

namespace hk::ssm::mimo {
namespace {

// The two sides come here from different places in the code.
__device__ __forceinline__ void meet() { asm volatile("bar.sync 1, %0;" ::"n"(kSides * kThreads) : "memory"); }

template <class T, Model kModel, Side kSide>
class SideOfChunk {
  static constexpr bool kQueries = kSide == Side::kQueries;
  static constexpr int kOwn = int(kSide), kOther = 1 - kOwn;
  static constexpr int kDecays = decays_at_once(kHasMaps<kModel>);

 public:
  // `first` is of the first head.
  __device__ __forceinline__ SideOfChunk(PairMemory& memory, const PairGrads& pairs, const Chunk& first)
      : memory_(memory),
        problem_(first.problem),
        pairs_(pairs),
        results_(kQueries ? pairs.queries : pairs.keys),
        first_(first),
        operands_(memory, pairs, first),
        angle_reader_(first),
        table_angles_(first) {}

  __device__ __forceinline__ void run(int end, int split) {
    if (makes_decays(first_)) load_scalars(first_.head, end);
    load_angles(first_);
    operands_.fetch(first_, chunk_of(min(first_.head + 1, end - 1)));
    load_vectors(first_);
    wait_for_copies();
    make_tables(first_, end);
#pragma unroll 1
    for (int head = first_.head; head < end; ++head) {
      const Chunk chunk = chunk_of(head);
      operands_.land(chunk);
      meet();

      if (head > first_.head) store_through_state(chunk_of(head - 1));
      const LoadedBiases loaded = operands_.load_weights(chunk, chunk_of(min(head + 1, end - 1)));
      Columns grads[kBands];
      multiply_values(grads, chunk);
      const auto& [of] = loaded;
      const Biases biases = {{of[0][0], of[0][1]}, {of[1][0], of[1][1]}};
      operands_.round_weights();
      if (kQueries) publish_tiles();
      make_tables(chunk_of(head + 1), end);
      meet();

      if (head + 1 < end) operands_.fetch(chunk_of(head + 1), chunk_of(min(head + 2, end - 1)));
      add_bands(grads, biases, chunk, end);
    }
    meet();
    store_through_state(chunk_of(end - 1));
    store_sums(first_, split);
  }

 private:
  using Biases = Bias<T>[kBands][kSides];

  // What a band's last steps need of its first.
  struct Started {
    Band<T> own;
    Rotation<T> rotation;
  };

  __device__ __forceinline__ Chunk chunk_of(int head) const {
    return {static_cast<const Form&>(first_), problem_, first_.sample, head, first_.index, first_.warp};
  }
  __device__ __forceinline__ Decays& decays(int head) const { return memory_.decays[unsigned(head) % (2 * kDecays)]; }
  __device__ __forceinline__ RotationTable& rotations(const Chunk& chunk) const {
    return memory_.rotations[chunk.head & 1];
  }
  __device__ __forceinline__ ChunkGrads& found(const Chunk& chunk) const {
    return pairs_.chunks[chunk.number_in(pairs_.window)];
  }
  __device__ __forceinline__ void load_vectors(const Chunk& chunk) {
    Tile<kStates>& tile = memory_.vectors[kOwn];
    VectorReader<T>(kQueries ? problem_.c : problem_.b, chunk).copy(tile, chunk);
    if (!chunk.adjacent) return;
    wait_for_copies();
    meet();
    repeat<kBands>([&](int band) { write_band(tile, chunk, band, read_interleaved_band<T>(tile, band)); });
  }

  __device__ __forceinline__ bool makes_decays(const Chunk& chunk) const {
    return kQueries && unsigned(chunk.head - first_.head) % kDecays == 0 && (kDecays == kWarps || chunk.warp < kDecays);
  }

  __device__ __forceinline__ void load_scalars(int head, int end) {
    scalars_.load(chunk_of(min(head + first_.warp, end - 1)));
  }

  __device__ __forceinline__ void load_angles(const Chunk& chunk) {
    if (kQueries && chunk.paired) table_angles_.load(chunk), table_angles_.next_head(chunk);
  }

  // The queries' side has time for this, while the keys' compares the states. What it uses was loaded a round ago.
  // Within a round, the compiler would move the use up to the load.
  __device__ __forceinline__ void make_tables(const Chunk& chunk, int end) {
    if (kQueries && chunk.paired) table_angles_.fill<T>(rotations(chunk));
    if (makes_decays(chunk)) {
      decays(chunk.head + chunk.warp).template set<Side::kQueries>(scalars_, chunk);
      load_scalars(chunk.head + kDecays, end);
    }
    if (chunk.head + 1 < end) load_angles(chunk);
  }

  // Leaves in `grads` the product of the own values and the state. Meanwhile, the queries' side makes M * G.
  __device__ __forceinline__ void multiply_values(Columns (&grads)[kBands], const Chunk& chunk) {
    Sums<kRows> pairs;
    if (kQueries) start_from_tiles<T>(pairs, memory_.values[kOwn], memory_.values[kOther]);
    const Band<T> state[kBands] = {memory_.states[kOwn].template band<T>(chunk, 0),
                                   memory_.states[kOwn].template band<T>(chunk, 1)};
    if constexpr (!kQueries) compare_states(state, chunk);
    repeat<kBands>([&](int band) { start<Major::kDepth>(grads[band], state[band], memory_.values[kOwn]); });
    if constexpr (kQueries) {
      const PairWeights<kSide, kModel> weights(decays(chunk.head), memory_.pair_table, chunk);
      finish<kBands>(pairs);
      weights.weigh(pairs, 0, Unwatched{});
      Operand<T, kRows>::rounded(pairs).write(memory_.pairs);
    }
    finish(grads[0], grads[1]);
  }

  // The gradients that come from carrying U through the chunk.
  __device__ __forceinline__ void compare_states(const Band<T> (&grad_state)[kBands], const Chunk& chunk) const {
    const float total = decays(chunk.head).total();
    float carried = 0;
    repeat<kBands>([&](int band) {
      const RowDots parts(grad_state[band], memory_.states[kOther].template band<T>(chunk, band));
      carried += parts.dots[0][0] + parts.dots[1][1];
      if (turns(chunk, band) && parts.in_this_lane())
        store_turn(band, total * (parts.dots[0][1] - parts.dots[1][0]), chunk);
    });
    if (RowDots::in_this_lane()) found(chunk).total[first_angle(0) + lane_row()] = carried * total;
  }

  __device__ __forceinline__ void store_turn(int band, float share, const Chunk& chunk) const {
    found(chunk).turn[kOwn][first_angle(band) + lane_row()] = share;
  }

  // A known model turns at most one band, and so has the registers to work on one during the other's product.
  __device__ __forceinline__ void add_bands(Columns (&grads)[kBands], const Biases& biases, const Chunk& chunk,
                                            int end) {
    float through_state[kRows / 4] = {};
    const auto begin = [&](int band) { return start_band(band, grads[band], biases[band], through_state, chunk); };
    const auto put_sums = [&] {
      const Decays& own = decays(chunk.head);
      const float2 factors = reinterpret_cast<const float2*>(kQueries ? own.from_start : own.to_end)[own_lane()];
      const float2 sums = ColumnSums::within_warp(through_state, chunk.paired);
      memory_.column_sums[kOwn].put({sums.x * factors.x, sums.y * factors.y});
    };
    if (chunk.known) {
      Started second = begin(1);
      Started first = begin(0);
      put_sums();
      finish<1>(grads[1]), end_band(1, grads[1], second, chunk);
      finish(grads[0]), end_band(0, grads[0], first, chunk);
    } else {
      repeat<kBands>([&](int band) {
        Started started = begin(band);
        finish(grads[band]), end_band(band, grads[band], started, chunk);
      });
      put_sums();
    }
    angle_reader_.next_head(chunk);
    if (!chunk.paired && chunk.head + 1 < end) angle_reader_.announce(chunk);
  }

  // Makes a band of q and k, and starts adding the pairs' share to its gradient.
  __device__ __forceinline__ Started start_band(int band, Columns& grads, const Bias<T> (&biases)[kSides],
                                                float (&through_state)[kRows / 4], const Chunk& chunk) {
    const Angles angles = chunk.paired ? Angles{} : angle_reader_.read(chunk, band);
    Band<T> own = read_band<T, true>(memory_.vectors[kOwn], chunk, band),
            other = read_band<T, true>(memory_.vectors[kOther], chunk, band);
    if (!chunk.known || chunk.biased) biases[kOwn].add_to(own), biases[kOther].add_to(other);
    Rotation<T> rotation;
    if (turns(chunk, band)) {
      rotation = chunk.paired ? Rotation<T>::template read<true>(rotations(chunk)) : Rotation<T>(angles);
      rotation.turn(own), rotation.turn(other);
    }
    grads.for_each([&](float& grad, int part, int i) {
      const int same = chunk.paired ? i / 2 * 2 : i;
      through_state[same] = fmaf(grad, own.at(part, i), through_state[same]);
      grad *= decays(chunk.head).factor(kSide, chunk, i);
    });
    if (kQueries && turns(chunk, band)) {
      float sums[2] = {};
      repeat<kRows / 4>([&](int i) { sums[i % 2] = turning(grads, own, i, sums[i % 2]); });
      store_turn(band, warp_sum<kLanesPerRow>(sums[0] + sums[1]), chunk);
    }
    start<kQueries ? Major::kDepth : Major::kWidth>(grads, other, memory_.pairs);
    return {own, rotation};
  }

  // Takes a band's gradient back through the rotation and the bias.
  __device__ __forceinline__ void end_band(int band, Columns& grads, Started& started, const Chunk& chunk) {
    if (turns(chunk, band)) {
      store_phase_grads(band, grads, started.own, chunk);
      started.rotation.turn_back(grads, chunk);
    }
    if (chunk.known ? chunk.biased : results_.bias != nullptr) store_bias_grad(band, grads, chunk);
    grads.for_each([&](float grad, int part, int i) { sums_[band].at(part, i) += grad; });
  }

  // sum + the gradient of turning Columns::col(i) further.
  static __device__ __forceinline__ float turning(Columns& grads, Band<T>& own, int i, float sum = -0.0f) {
    return fmaf(grads.at(1, i), own.at(0, i), fmaf(-grads.at(0, i), own.at(1, i), sum));
  }

  __device__ __forceinline__ void store_through_state(const Chunk& chunk) const {
    memory_.column_sums[kOwn].store(found(chunk).through_state[kOwn]);
  }

  __device__ __forceinline__ void store_phase_grads(int band, Columns& grads, Band<T>& own, const Chunk& chunk) const {
    float* first = results_.phases + chunk.number_in(pairs_.window) * (chunk.token(kRows) * chunk.angles) +
                   (chunk.token(lane_col()) * chunk.angles + first_angle(band) + lane_row());
    const auto of_two = [&](int n) { return turning(grads, own, 2 * n + 1, turning(grads, own, 2 * n)); };
    if (chunk.paired) {
      return repeat<kRows / 16>([&](int slice) {
        float sums[2] = {of_two(2 * slice), of_two(2 * slice + 1)};
        (first + chunk.token(own_lane() % 2 * 8) * chunk.angles)[chunk.token(16 * slice) * chunk.angles] =
            scattered_sum<1>(sums);
      });
    }
    repeat<kRows / 8>([&](int n) {
      float* target = first + chunk.token(8 * n) * chunk.angles;
      if (chunk.rank_shift == 0) {
        *target = turning(grads, own, 2 * n), target[chunk.angles] = turning(grads, own, 2 * n + 1);
        return;
      }
      float sum = of_two(n);
      if (chunk.rank_shift >= 2) sum += __shfl_xor_sync(kAllLanes, sum, 1);
      if (chunk.rank_shift >= 3) sum += __shfl_xor_sync(kAllLanes, sum, 2);
      if (chunk.rank(lane_col()) == 0) *target = sum;
    });
  }

  __device__ __forceinline__ void store_bias_grad(int band, Columns& grads, const Chunk& chunk) const {
    ByRank sums;
    grads.for_each([&](float grad, int part, int i) { sums.at(part, i) = i < 2 ? grad : sums.at(part, i) + grad; });
    const unsigned number =
        (chunk.sample * pairs_.window.count + chunk.index - pairs_.window.first) * problem_.heads + chunk.head;
    float* own = results_.bias + size_t(number) * (chunk.ranks * chunk.states) +
                 stored_col(chunk, first_angle(0) + lane_row(), 0);
    sums.reduce(chunk, [&](int part, int rank, float sum) {
      if (2 * (first_angle(band) + lane_row()) < chunk.states)
        (own + (rank * chunk.states + stored_col(chunk, 0, part)))[stored_col(chunk, 32 * band, 0)] = sum;
    });
  }

  __device__ __forceinline__ void store_sums(const Chunk& chunk, int split) {
    const int64_t part = int64_t(chunk.sample) * pairs_.splits + split;
    const int64_t first = (part * pairs_.window.count + chunk.index - pairs_.window.first) * chunk.token(kRows);
    const int group = group_of(chunk);
    repeat<kRows / 4>([&](int i) {
      const int token = chunk.token(Columns::col(i)), rank = chunk.rank(Columns::col(i));
      float* row = results_.vectors + (((first + token) * chunk.ranks + rank) * problem_.groups + group) * chunk.states;
      repeat<2 * kBands>([&](int n) {
        const int band = n / 2, part = n % 2, angle = first_angle(band) + lane_row();
        if (rank < chunk.ranks && 2 * angle < chunk.states)
          row[stored_col(chunk, angle, part)] = sums_[band].at(part, i);
      });
    });
  }

  PairMemory& memory_;
  const Problem& problem_;
  const PairGrads& pairs_;
  const SideGrads& results_;
  const Chunk first_;
  HeadOperands<T, kSide, kHasMaps<kModel>> operands_;
  AngleReader<true> angle_reader_;
  TableAngles table_angles_;
  TokenScalars scalars_;
  Columns sums_[kBands];
};

template <class T, Model kModel>
__global__ void __launch_bounds__(kSides* kThreads, 1)
    chunk_grads(const __grid_constant__ Problem problem, const __grid_constant__ PairGrads pairs) {
  extern __shared__ __align__(1024) char shared_memory[];
  auto& memory = *reinterpret_cast<PairMemory*>(shared_memory);
  unsigned rest = blockIdx.x;
  const auto take = [&](unsigned count) { return int(std::exchange(rest, rest / count) % count); };
  const int index = pairs.window.first + take(pairs.window.count), split = take(pairs.splits),
            group = take(problem.groups);
  const int group_heads = problem.heads / problem.groups;
  const auto first_head = [&](int split) { return uniform(group * group_heads + group_heads * split / pairs.splits); };
  const Chunk first{Form::of<kModel>(problem), problem,        uniform(rest),
                    first_head(split),         uniform(index), uniform(warp_in_group())};
  if constexpr (kHasMaps<kModel>) {
    if (threadIdx.x == 0 && threadIdx.y == 0) memory.filled.init(kSides);
    share_tiles();
  }
  follow_previous_kernel();
  if (uniform(threadIdx.y) == 0) {
    SideOfChunk<T, kModel, Side::kQueries>(memory, pairs, first).run(first_head(split + 1), split);
  } else {
    SideOfChunk<T, kModel, Side::kKeys>(memory, pairs, first).run(first_head(split + 1), split);
  }
}

}  // namespace

void pair_grads(const Launcher& launch, const Problem& problem, Dtype dtype, const PairGrads& pairs) {
  const int64_t blocks = int64_t(problem.batch) * problem.groups * pairs.splits * pairs.window.count;
  with_half_type(dtype, [&](auto type) {
    using T = decltype(type);
    const Grid grid{.blocks = blocks,
                    .threads = kThreads,
                    .shared_bytes = PairMemory::bytes(is_mapped(launch, problem.model)),
                    .teams = kSides};
    with_model<T>(problem.model, [&]<Model kModel>() { launch(chunk_grads<T, kModel>, grid, problem, pairs); });
  });
}

}  // namespace hk::ssm::mimo
