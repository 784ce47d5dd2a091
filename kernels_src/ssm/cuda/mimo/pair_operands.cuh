// The shared memory of pair_grads.cu, and how each head's operands get there.
#pragma once

#include "decays.cuh"
#include "state.cuh"
#include "vectors.cuh"

namespace hk::ssm::mimo {

constexpr int kSides = 2;

struct PairMemory {
  Tile<kStates> vectors[kSides];  // c and b
  Tile<kWidth> values[kSides];    // o's gradient and v
  Tile<kRows> pairs;              // M * G
  RoundedState states[kSides];    // U and its gradient
  RotationTable rotations[2];     // the heads take turns
  PairTable pair_table;
  ColumnSums column_sums[kSides];
  sm90::Barrier filled;
  Decays decays[2 * kWarps];  // without maps, a launch has room only for the first two, and for nothing after them
  float biases[kSides][kMimoRanks * kStates], w_x[kMimoRanks * kWidth];
  alignas(1024) char x[kMimoTokens * kSwizzleBytes];  // the first rows of a Tile

  static constexpr int bytes(bool mapped) {
    return mapped ? sizeof(PairMemory) : offsetof(PairMemory, decays) + 2 * decays_at_once(false) * sizeof(Decays);
  }
};
static_assert(PairMemory::bytes(false) <= 99 * 1024);

struct LoadedBiases {
  LoadedBias<true> of[kBands][kSides];

  __device__ __forceinline__ LoadedBiases(const float* c_bias, const float* b_bias, const Chunk& chunk)
      : of{{{c_bias, chunk, 0}, {b_bias, chunk, 0}}, {{c_bias, chunk, 1}, {b_bias, chunk, 1}}} {}
};

// The weights for a thread's share of v, from a head's [ranks, width].
__device__ __forceinline__ Floats load_w_x(const float* w_x, const Chunk& chunk) {
  const CopyShare share = CopyShare::of_block();
  const unsigned rank = min(chunk.rank(share.row), chunk.ranks - 1), col = min(int(share.tile_col), chunk.width - 8);
  const float4* first = reinterpret_cast<const float4*>(w_x + (rank * chunk.width + col));
  const float4 low = first[0], high = first[1];
  return {{low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w}};
}

// Writes the thread's share of v. x_of(i) gives the x of its row number i.
template <class T, class X>
__device__ __forceinline__ void project_values(Tile<kWidth>& v, const uint4& w_x, X x_of) {
  using Math = Packed<T>;
  uint4 rows[kRows / 16];
  repeat<kRows / 16>([&](int i) { rows[i] = x_of(i); });
  repeat<kRows / 16>([&](int i) {
    const uint4& x = rows[i];
    store_vector(v.bytes + CopyShare::of_block().offset() + i * kShareBytes,
                 {Math::mul(x.x, w_x.x), Math::mul(x.y, w_x.y), Math::mul(x.z, w_x.z), Math::mul(x.w, w_x.w)});
  });
}

template <Side kSide>
__device__ __forceinline__ const MappedRows& values_of(const PairGrads& pairs, const Chunk& chunk) {
  return kSide == Side::kQueries ? pairs.grad_o : chunk.problem.x;
}

template <Side kSide>
__device__ __forceinline__ const RoundedState& state_of(const PairGrads& pairs, const Chunk& chunk) {
  return (kSide == Side::kQueries ? pairs.states : pairs.grad_states)[chunk.number_in(pairs.window)];
}

// A side's values and state, for one head after another. A head takes these calls:
//
//   fetch(chunk, next)         starts on its operands, and brings those of the head after it to L2
//   land(chunk)                waits for them, and makes v. Both sides then meet
//   load_weights(chunk, next)  starts to load the biases
//   round_weights()            follows once there was time for those loads
template <class T, Side kSide, bool kMapped>
class HeadOperands {
 public:
  __device__ __forceinline__ HeadOperands(PairMemory& memory, const PairGrads& pairs, const Chunk& first)
      : memory_(memory),
        pairs_(pairs),
        values_(values_of<kSide>(pairs, first), first, By::kRow, CopyShare::of_block()),
        w_x_(narrow<T>(w_x_of(first))) {}

  __device__ __forceinline__ void fetch(const Chunk& chunk, const Chunk& next) {
    values_.copy(memory_.values[int(kSide)], chunk);
    values_.move(values_of<kSide>(pairs_, chunk).head_stride);
    memory_.states[int(kSide)].copy_from(state_of<kSide>(pairs_, chunk));
    prefetch_lines(&state_of<kSide>(pairs_, next), sizeof(RoundedState) / 128);
  }

  __device__ __forceinline__ void land(const Chunk& chunk) const {
    wait_for_copies();
    Tile<kWidth>& tile = memory_.values[int(kSide)];
    if (projects(chunk)) {
      project_values<T>(tile, w_x_, [&](int i) {
        return load_vector(tile.bytes + CopyShare::of_block().offset() + i * kShareBytes);
      });
    }
    publish_tiles();
  }

  __device__ __forceinline__ LoadedBiases load_weights(const Chunk& chunk, const Chunk& next) {
    const PerHead<const float>& all = chunk.problem.per_head;
    const LoadedBiases biases(head_bias(all.c_bias, chunk), head_bias(all.b_bias, chunk), chunk);
    next_w_x_ = w_x_of(next);
    return biases;
  }

  __device__ __forceinline__ void round_weights() { w_x_ = narrow<T>(next_w_x_); }

 private:
  static __device__ __forceinline__ bool projects(const Chunk& chunk) {
    return kSide == Side::kKeys && (chunk.known ? chunk.weighted : chunk.problem.per_head.w_x != nullptr);
  }

  static __device__ __forceinline__ Floats w_x_of(const Chunk& chunk) {
    if (!projects(chunk)) return {};
    return load_w_x(chunk.problem.per_head.w_x + unsigned(chunk.head * chunk.ranks * chunk.width), chunk);
  }

  PairMemory& memory_;
  const PairGrads& pairs_;
  RowCopier<T> values_;
  uint4 w_x_;
  Floats next_w_x_;
};

// The same through TMA, which brings the weights too. One barrier counts the bytes of both sides.
template <class T, Side kSide>
class HeadOperands<T, kSide, true> {
  static constexpr bool kQueries = kSide == Side::kQueries;
  static constexpr int kOwn = int(kSide);

 public:
  __device__ __forceinline__ HeadOperands(PairMemory& memory, const PairGrads& pairs, const Chunk& first)
      : memory_(memory), pairs_(pairs), first_head_(first.head) {}

  __device__ __forceinline__ void fetch(const Chunk& chunk, const Chunk& next) const {
    in_mover(kQueries ? Mover::kValues : Mover::kOtherVectors, chunk, [&] {
      const PerHead<const float>& all = chunk.problem.per_head;
      const MappedRows& values = values_of<kSide>(pairs_, chunk);
      const int bias_bytes = chunk.biased * chunk.ranks * kStates * sizeof(float);
      const int value_bytes = projects(chunk) ? sizeof(memory_.x) + sizeof(memory_.w_x) : sizeof(Tile<kWidth>);
      sm90::Barrier& filled = memory_.filled;
      filled.arrive_expecting(sizeof(RoundedState) + value_bytes + bias_bytes);
      sm90::load_bytes(&memory_.states[kOwn], &state_of<kSide>(pairs_, chunk), sizeof(RoundedState), filled);
      sm90::load_box_5d(projects(chunk) ? shared_address(memory_.x) : memory_.values[kOwn].address(), values.map,
                        Corner(values, chunk).at, filled);
      if (chunk.biased)
        sm90::load_bytes(memory_.biases[kOwn], head_bias(kQueries ? all.c_bias : all.b_bias, chunk), bias_bytes,
                         filled);
      if (projects(chunk))
        sm90::load_bytes(memory_.w_x, all.w_x + unsigned(chunk.head * kMimoRanks * kWidth), sizeof(memory_.w_x),
                         filled);
      prefetch_bytes(&state_of<kSide>(pairs_, next), sizeof(RoundedState));
      sm90::prefetch_box_5d(values.map, Corner(values, next).at);
    });
  }

  __device__ __forceinline__ void land(const Chunk& chunk) const {
    memory_.filled.wait((chunk.head ^ first_head_) & 1);
    if (!projects(chunk)) return;
    const CopyShare share = CopyShare::of_block();
    project_values<T>(memory_.values[kOwn], narrow<T>(load_w_x(memory_.w_x, chunk)), [&](int i) {
      const uint32_t first = Tile<kWidth>::offset(chunk.token(share.row), share.tile_col);
      return load_vector(memory_.x + Tile<kWidth>::moved(first, chunk.token(16 * i), 0));
    });
    publish_tiles();
  }

  __device__ __forceinline__ LoadedBiases load_weights(const Chunk& chunk, const Chunk&) const {
    return {memory_.biases[0], memory_.biases[1], chunk};
  }

  __device__ __forceinline__ void round_weights() const {}

 private:
  static __device__ __forceinline__ bool projects(const Chunk& chunk) { return !kQueries && chunk.weighted; }

  PairMemory& memory_;
  const PairGrads& pairs_;
  int first_head_;
};

}  // namespace hk::ssm::mimo
