// The gradients of q and k, and of all that they are made of. With G = grad_o @ v.T,
//
//   grad_q = from_start * (grad_o @ U) + (M * G) @ k          grad_k = later * to_end * (v @ grad_U) + (M * G).T @ q
//
// A thread block takes one side of one chunk. It goes through the heads of a group, which share b and c, and keeps the
// sum of their gradients in registers. Those are transposed, so each head's q and k are made in registers as well.
#include <utility>

#include "decays.cuh"
#include "rotation.cuh"
#include "state.cuh"

namespace hk::ssm::mimo {
namespace {

struct PairMemory {
  Tile<kStates> own, other;                     // c and b, or b and c
  Tile<64> state[kBands], other_state[kBands];  // U and its gradient, or the other way round
  Tile<kWidth> own_values, other_values;
  Tile<kRows> pairs;
  Decays decays;
  ColumnSums column_sums;
};
static_assert(sizeof(PairMemory) <= 99 * 1024);

template <class T, Side kSide>
class SideOfChunk {
  static constexpr bool kQueries = kSide == Side::kQueries;
  using OwnBias = Bias<T, true>;

 public:
  // `first` is of the first head.
  __device__ __forceinline__ SideOfChunk(PairMemory& memory, const PairGrads& pairs, const Chunk& first)
      : memory_(memory),
        problem_(first.problem),
        pairs_(pairs),
        results_(kQueries ? pairs.queries : pairs.keys),
        first_(first),
        x_reader_(RowReader<T>::by_row(problem_.x, first, CopyShare::of_block())),
        grad_o_reader_(RowReader<T>::by_row(pairs.grad_o, first, CopyShare::of_block())),
        angle_reader_(first) {}

  __device__ __forceinline__ void run(int end, int group, int split) {
    fetch(first_);
    TokenScalars scalars(first_);
    load_w_x(first_);
    load_vectors(first_);
#pragma unroll 1
    for (int head = first_.head; head < end; ++head) {
      const Chunk chunk = chunk_of(head);
      ChunkGrads& found = pairs_.chunks[chunk.head_number() * pairs_.window.count + chunk.index - pairs_.window.first];
      memory_.decays.set(scalars);
      wait_for_copies();
      project_values();
      share_tiles();

      // Unless rows are paired, the angles are too many to hold during the products.
      Angles angles = chunk.paired ? angle_reader_.read(chunk, 0) : Angles{};
      const OwnBias own_bias(kQueries ? problem_.per_head.c_bias : problem_.per_head.b_bias, chunk);
      const OwnBias other_bias(kQueries ? problem_.per_head.b_bias : problem_.per_head.c_bias, chunk);
      compare_states(chunk, found);
      Columns grads[kBands];
      multiply_values(grads, chunk);
      share_tiles();

      if (!chunk.paired) angles = angle_reader_.read(chunk, 0);
      const Chunk next = chunk_of(min(head + 1, end - 1));
      if (head + 2 < end) announce(chunk_of(head + 2));
      x_reader_.move(problem_.x.head_stride), grad_o_reader_.move(pairs_.grad_o.head_stride);
      if (head + 1 < end) fetch(next);
      float through_state[kRows / 4] = {};
      add_band(0, grads[0], angles, own_bias, other_bias, through_state, chunk);
      scalars = TokenScalars(next), load_w_x(next);
      add_band(1, grads[1], angle_reader_.read(chunk, 1), own_bias, other_bias, through_state, chunk);
      angle_reader_.next_head(chunk);
      if (head + 1 < end) angle_reader_.announce(next);
      const float* decays = kQueries ? memory_.decays.from_start : memory_.decays.to_end;
      memory_.column_sums.put(through_state, chunk.paired, [&](int row) { return decays[row]; });
      __syncthreads();
      memory_.column_sums.store(found.through_state[int(kSide)]);
    }
    store_sums(first_, group, split);
  }

 private:
  __device__ __forceinline__ Chunk chunk_of(int head) const {
    return {static_cast<const Form&>(first_), problem_, first_.sample, head, first_.index};
  }
  __device__ __forceinline__ int window_tokens() const { return pairs_.window.count * problem_.chunk_tokens(); }
  __device__ __forceinline__ int first_in_window(const Chunk& chunk) const {
    return (chunk.index - pairs_.window.first) * chunk.token(kRows);
  }
  __device__ __forceinline__ Tile<kWidth>& values() const {
    return kQueries ? memory_.other_values : memory_.own_values;
  }

  __device__ __forceinline__ void load_vectors(const Chunk& chunk) {
    VectorReader<T>(kQueries ? problem_.c : problem_.b, chunk).copy(memory_.own, chunk);
    VectorReader<T>(kQueries ? problem_.b : problem_.c, chunk).copy(memory_.other, chunk);
    if (!chunk.adjacent) return;
    wait_for_copies();
    __syncthreads();
    for (Tile<kStates>* tile : {&memory_.own, &memory_.other}) {
      repeat<kBands>([&](int band) { write_band(*tile, band, read_interleaved_band<T>(*tile, band)); });
    }
  }

  // U is the one before the chunk. So is its gradient for the queries, and for the keys that is the one after.
  __device__ __forceinline__ void fetch(const Chunk& chunk) {
    const uint4* state = pairs_.states + chunk_state_offset(chunk, pairs_.window, chunk.index);
    const uint4* grad = pairs_.grad_states + chunk_state_offset(chunk, pairs_.window, chunk.index + !kQueries);
    x_reader_.copy(values(), chunk);
    grad_o_reader_.copy(kQueries ? memory_.own_values : memory_.other_values, chunk);
    copy_rounded(memory_.state, kQueries ? state : grad, kBands);
    copy_rounded(memory_.other_state, kQueries ? grad : state, kQueries ? ceil_div(chunk.angles, 32) : kBands);
  }

  // The largest operand comes to L2 a round ahead. The other side brings the other state.
  __device__ __forceinline__ void announce(const Chunk& chunk) const {
    const uint4* all = kQueries ? pairs_.states : pairs_.grad_states;
    const int64_t first = chunk_state_offset(chunk, pairs_.window, chunk.index + !kQueries);
    prefetch(all + first + threadIdx.x * (kStateVectors / kThreads));
  }

  __device__ __forceinline__ void load_w_x(const Chunk& chunk) {
    if (!problem_.per_head.w_x) return;
    const CopyShare share = CopyShare::of_block();
    const unsigned rank = min(chunk.rank(share.row), chunk.ranks - 1), col = min(int(share.tile_col), chunk.width - 8);
    const float* first = problem_.per_head.w_x + (unsigned(chunk.head * chunk.ranks + rank) * chunk.width + col);
    repeat<2>([&](int i) { w_x_[i] = reinterpret_cast<const float4*>(first)[i]; });
  }

  // Turns the thread's own copies of x into v.
  __device__ __forceinline__ void project_values() {
    if (!problem_.per_head.w_x) return;
    const CopyShare share = CopyShare::of_block();
    const auto times = [](uint32_t pair, float low, float high) { return Packed<T>::mul(pair, pack<T>(low, high)); };
    const auto& [low, high] = w_x_;
    repeat<kRows / 16>([&](int i) {
      uint4& x = values().template at<uint4>(share.row + 16 * i, share.tile_col);
      x = {times(x.x, low.x, low.y), times(x.y, low.z, low.w), times(x.z, high.x, high.y), times(x.w, high.z, high.w)};
    });
  }

  // The gradients that depend on U and its gradient alone.
  __device__ __forceinline__ void compare_states(const Chunk& chunk, ChunkGrads& found) const {
    float carried = 0;
    repeat<kBands>([&](int band) {
      if (kQueries && !turns(chunk, band)) return;
      const RowDots parts(Band<T>::template read<Major::kWidth>(memory_.other_state[band]),
                          Band<T>::template read<Major::kWidth>(memory_.state[band]));
      carried += parts.dots[0][0] + parts.dots[1][1];
      if (kQueries && parts.in_this_lane())
        found.turn[first_angle(band) + lane_row()] = parts.dots[0][1] - parts.dots[1][0];
    });
    if (!kQueries) found.total[warp()] = warp_sum(carried) * memory_.decays.total();
  }

  // Leaves M * G in memory_.pairs, and in `grads` the product of the own values and the state.
  __device__ __forceinline__ void multiply_values(Columns (&grads)[kBands], const Chunk& chunk) {
    Sums<kRows> pairs;
    start_from_tiles<T, Major::kDepth>(pairs, memory_.own_values, memory_.other_values);
    repeat<kBands>(
        [&](int band) { start_from_tiles<T, Major::kWidth>(grads[band], memory_.state[band], memory_.own_values); });
    finish<kBands>(pairs);
    memory_.decays.weigh<kSide>(pairs, chunk);
    Operand<T, kRows>::rounded(pairs).write(memory_.pairs);
    finish(grads[0], grads[1]);
  }

  // Completes a band's gradient, and takes it back through the rotation and the bias.
  __device__ __forceinline__ void add_band(int band, Columns& grads, const Angles& angles, const OwnBias& own_bias,
                                           const OwnBias& other_bias, float (&through_state)[kRows / 4],
                                           const Chunk& chunk) {
    Band<T> own = read_band<T, true>(memory_.own, band), other = read_band<T, true>(memory_.other, band);
    own_bias.add_to(own, band), other_bias.add_to(other, band);
    Rotation<T> rotation;
    if (turns(chunk, band)) {
      rotation = Rotation<T>(angles);
      rotation.turn(own), rotation.turn(other);
    }
    grads.for_each([&](float& grad, int part, int i) {
      const int same = chunk.paired ? i / 2 * 2 : i;
      through_state[same] = fmaf(grad, own.at(part, i), through_state[same]);
      grad *= Decays::of_col(memory_.decays.factors(kSide), same);
    });
    start<Major::kDepth>(grads, other, memory_.pairs);
    finish(grads);

    if (turns(chunk, band)) {
      store_phase_grads(band, grads, own, chunk);
      rotation.turn_back(grads, chunk);
    }
    if (results_.bias) store_bias_grad(band, grads, chunk);
    grads.for_each([&](float grad, int part, int i) { sums_[band].at(part, i) += grad; });
  }

  __device__ __forceinline__ void store_phase_grads(int band, Columns& grads, Band<T>& own, const Chunk& chunk) const {
    const int64_t token = chunk.head_number() * window_tokens() + first_in_window(chunk) + chunk.token(lane_col());
    float* first = results_.phases + token * chunk.angles + first_angle(band) + lane_row();
    const auto share = [&](int i) { return fmaf(grads.at(1, i), own.at(0, i), -grads.at(0, i) * own.at(1, i)); };
    repeat<kRows / 8>([&](int n) {
      float* target = first + chunk.token(8 * n) * chunk.angles;
      float sum = share(2 * n);
      if (chunk.rank_shift == 0) {
        target[chunk.angles] = share(2 * n + 1);
      } else {
        sum += share(2 * n + 1);
      }
      if (chunk.rank_shift >= 2) sum += __shfl_xor_sync(kAllLanes, sum, 1);
      if (chunk.rank_shift >= 3) sum += __shfl_xor_sync(kAllLanes, sum, 2);
      if (chunk.rank(lane_col()) == 0) *target = sum;
    });
  }

  __device__ __forceinline__ void store_bias_grad(int band, Columns& grads, const Chunk& chunk) const {
    ByRank sums;
    grads.for_each([&](float grad, int part, int i) { sums.at(part, i) = i < 2 ? grad : sums.at(part, i) + grad; });
    const int64_t number = int64_t(chunk.sample) * pairs_.window.count + chunk.index - pairs_.window.first;
    const int angle = first_angle(band) + lane_row();
    float* own = results_.bias + (number * problem_.heads + chunk.head) * (chunk.ranks * chunk.states) +
                 unsigned(lane_col() * chunk.states + stored_col(chunk, first_angle(0) + lane_row(), 0));
    sums.reduce(chunk, [&](int part, int rank, float sum) {
      if (2 * angle < chunk.states)
        own[int(rank - lane_col()) * chunk.states + stored_col(chunk, 32 * band, part)] = sum;
    });
  }

  __device__ __forceinline__ void store_sums(const Chunk& chunk, int group, int split) {
    const int64_t first = (int64_t(chunk.sample) * pairs_.splits + split) * window_tokens() + first_in_window(chunk);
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
  RowReader<T> x_reader_, grad_o_reader_;
  AngleReader<true> angle_reader_;
  float4 w_x_[2] = {};
  Columns sums_[kBands];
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
  const int group_heads = problem.heads / problem.groups;
  const auto first_head = [&](int split) { return uniform(group * group_heads + group_heads * split / pairs.splits); };
  const Chunk first{Form::of<kUsual>(problem), problem, uniform(rest), first_head(split), uniform(index)};
  follow_previous_kernel();
  if (blockIdx.x % 2 == 0) {
    SideOfChunk<T, Side::kQueries>(memory, pairs, first).run(first_head(split + 1), group, split);
  } else {
    SideOfChunk<T, Side::kKeys>(memory, pairs, first).run(first_head(split + 1), group, split);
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
