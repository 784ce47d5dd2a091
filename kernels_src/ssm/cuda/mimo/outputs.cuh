// What each kind of sweep does with its outputs.
#pragma once

#include "sweep.cuh"

namespace hk::ssm::mimo {

// Everything that a sweep calls, in the order of a chunk. The other kinds replace what they need.
template <Side kOwnSide>
struct NoOutputs {
  static constexpr Side kSide = kOwnSide;
  static constexpr bool kWanted = false;
  static constexpr bool kCheckpoints = false;  // it stores those, and not each chunk's state
  struct Arguments {};
  SweepMemory& memory;

  __device__ __forceinline__ NoOutputs(SweepMemory& memory, const Sweep&, const Arguments&, const Chunk&)
      : memory(memory) {}

  // Starts copying to memory.extras what begin() reads, and brings the next chunk's to L2.
  __device__ __forceinline__ void fetch_with_values(const Chunk&, const Chunk&) {}

  template <class T>
  __device__ __forceinline__ void begin(const Operand<T, kRows>&, const Projection<T>&, const Chunk&) {}

  // Follows the start of the pairs' dot products.
  __device__ __forceinline__ void start_pairs() {}

  // Waits for those, and multiplies them by M.
  __device__ __forceinline__ void weigh(Sums<kRows>& pairs, const PairWeights<kSide>& weights, float skip,
                                        const Chunk&) {
    warpgroup::finish(pairs);
    weights.weigh(pairs, skip);
  }

  // The same for what take() reads.
  __device__ __forceinline__ void fetch_gate(const Chunk&, const Chunk&) {}

  __device__ __forceinline__ void take(Columns&, const Chunk&) {}

  // Follows the last chunk.
  __device__ __forceinline__ void finish(const Chunk&) {}
};

// What the two sweeps that make y from o share.
template <class T>
struct Gate : NoOutputs<Side::kQueries> {
  static constexpr bool kWanted = true;
  const RowCopier<T> z_reader;
  ByRank half_w_z, w_out;  // the second is w_o * norm_w

  __device__ __forceinline__ Gate(SweepMemory& memory, const Sweep& sweep, const Chunk& chunk)
      : NoOutputs(memory, sweep, {}, chunk),
        z_reader(RowCopier<T>::by_token(chunk.problem.z, chunk)),
        half_w_z(ByRank::weights(chunk.problem.per_head.w_z, chunk)),
        w_out(ByRank::weights(chunk.problem.per_head.w_o, chunk)) {
    half_w_z.for_each([](float& weight, int, int) { weight *= 0.5f; });
    ByRank norm_w = norm_weights(chunk);
    w_out.for_each([&](float& weight, int half, int i) { weight *= norm_w.at(half, i); });
  }

  static __device__ __forceinline__ ByRank norm_weights(const Chunk& chunk) {
    return ByRank::weights(chunk.problem.per_head.norm_w, chunk, false);
  }

  __device__ __forceinline__ void fetch_gate(const Chunk& chunk, const Chunk& next) {
    if (!chunk.gated) return;
    z_reader.copy(memory.extras[0], chunk);
    z_reader.announce(next);
  }

  // means[i] = the mean of a * b down Columns::col(i).
  __device__ __forceinline__ void average(float (&means)[kRows / 4], Columns& a, Columns& b, const Chunk& chunk) {
    repeat<kRows / 4>([&](int i) { means[i] = fmaf(a.at(0, i), b.at(0, i), a.at(1, i) * b.at(1, i)); });
    __syncthreads();
    memory.column_sums.put(means);
    __syncthreads();
    repeat<kRows / 4>(
        [&](int i) { means[i] = memory.column_sums.at(Columns::col(i)) * chunk.problem.inverse_norm_width; });
  }

  __device__ __forceinline__ void normalize(Columns& o, float (&inverse_rms)[kRows / 4], const Chunk& chunk) {
    average(inverse_rms, o, o, chunk);
    for (float& value : inverse_rms) value = rsqrtf(value + kNormEpsilon);
    o.for_each([&](float& value, int, int i) { value *= inverse_rms[i]; });
  }

  struct Silu {
    float value, slope;
  };

  __device__ __forceinline__ Silu silu(float z, int half, int i) {
    const float half_input = half_w_z.at(half, i) * z, tanh = fast_tanh(half_input);
    const float value = fmaf(half_input, tanh, half_input), sigmoid = fmaf(0.5f, tanh, 0.5f);
    return {value, fmaf(value, 1 - sigmoid, sigmoid)};
  }
};

template <class T>
struct WriteY : Gate<T> {
  static constexpr bool kCheckpoints = true;
  using Arguments = void*;
  const TokenWriter<T> y;

  __device__ __forceinline__ WriteY(SweepMemory& memory, const Sweep& sweep, void* y, const Chunk& chunk)
      : Gate<T>(memory, sweep, chunk), y(y, chunk) {}

  __device__ __forceinline__ void take(Columns& o, const Chunk& chunk) {
    float inverse_rms[kRows / 4];
    if (chunk.normed) this->normalize(o, inverse_rms, chunk);
    if (chunk.gated) {
      auto z = read_tokens<T>(this->memory.extras[0], chunk);
      o.for_each(
          [&](float& value, int half, int i) { value *= this->silu(token_value(z, chunk, half, i), half, i).value; });
    }
    o.for_each([&](float& value, int half, int i) { value *= this->w_out.at(half, i); });
    y.write(Operand<T, kRows>::rounded(o), this->memory.extras[1], chunk);
  }
};

// Stores a piece's share of a parameter's gradient. `chunk` is any of the piece's.
__device__ __forceinline__ void store_share(const Shares& shares, ByRank sums, const Chunk& chunk) {
  if (!shares.data) return;
  const Problem& problem = chunk.problem;
  const int64_t part = int64_t(chunk.sample) * ceil_div(problem.chunks, kSpan) + chunk.index / kSpan;
  float* own = shares.data + part * problem.heads * chunk.ranks * chunk.width + chunk.head * shares.head_stride;
  sums.reduce(chunk, [&](int half, int rank, float sum) {
    const int col = Columns::row(half);
    if (col < chunk.width) own[rank * shares.rank_stride + col * shares.col_stride] = sum;
  });
}

// From y's gradient back to o's.
template <class T>
struct BackThroughGate : Gate<T> {
  using Arguments = GateGrads;
  using Gate<T>::memory, Gate<T>::w_out;
  const GateGrads& grads;
  const Window& window;
  const RowCopier<T> grad_y_reader;
  const TokenWriter<T> grad_z_writer;
  ByRank grad_w_out, grad_w_z;  // the second lacks a factor of w_out

  __device__ __forceinline__ BackThroughGate(SweepMemory& memory, const Sweep& sweep, const GateGrads& grads,
                                             const Chunk& chunk)
      : Gate<T>(memory, sweep, chunk),
        grads(grads),
        window(sweep.window),
        grad_y_reader(RowCopier<T>::by_token(grads.grad_y, chunk)),
        grad_z_writer(grads.z, chunk) {}

  __device__ __forceinline__ void fetch_gate(const Chunk& chunk, const Chunk& next) {
    Gate<T>::fetch_gate(chunk, next);
    grad_y_reader.copy(memory.extras[1], chunk);
    grad_y_reader.announce(next);
  }

  __device__ __forceinline__ void take(Columns& o, const Chunk& chunk) {
    float inverse_rms[kRows / 4], along[kRows / 4];
    if (chunk.normed) this->normalize(o, inverse_rms, chunk);
    auto grad_y = read_tokens<T>(memory.extras[1], chunk);
    Columns grad;
    grad.for_each([&](float& value, int half, int i) { value = token_value(grad_y, chunk, half, i); });
    if (chunk.gated) back_through_silu(grad, o, chunk);
    grad.for_each([&](float& value, int half, int i) {
      grad_w_out.at(half, i) = fmaf(value, o.at(half, i), grad_w_out.at(half, i));
      value *= w_out.at(half, i);
    });
    if (chunk.normed) {
      this->average(along, grad, o, chunk);
      grad.for_each(
          [&](float& value, int half, int i) { value = inverse_rms[i] * (value - along[i] * o.at(half, i)); });
    }
    T* grad_o = static_cast<T*>(grads.o) + chunk.number_in(window) * (kRows * kWidth);
    write_rows(Operand<T, kRows>::rounded(grad), memory.extras[1], grad_o);
  }

  __device__ __forceinline__ void back_through_silu(Columns& grad, Columns& o, const Chunk& chunk) {
    auto z = read_tokens<T>(memory.extras[0], chunk);
    Operand<T, kRows> grad_z;
    grad_z.for_each_pair([&](uint32_t& pair, int half, int first) {
      float shares[2];
      for (int i : {first, first + 1}) {
        const float input = token_value(z, chunk, half, i);
        const auto [value, slope] = this->silu(input, half, i);
        const float grad_input = grad.at(half, i) * o.at(half, i) * slope;
        grad_w_z.at(half, i) = fmaf(grad_input, input, grad_w_z.at(half, i));
        shares[i % 2] = grad_input * (2 * this->half_w_z.at(half, i) * w_out.at(half, i));
        grad.at(half, i) *= value;
      }
      pair = pack<T>(shares[0], shares[1]);
    });
    grad_z_writer.write(grad_z, memory.extras[0], chunk);
  }

  __device__ __forceinline__ void finish(const Chunk& chunk) {
    const auto times = [](ByRank sums, ByRank factors) {
      sums.for_each([&](float& sum, int half, int i) { sum *= factors.at(half, i); });
      return sums;
    };
    store_share(grads.w_z, times(grad_w_z, w_out), chunk);
    store_share(grads.w_o, times(grad_w_out, this->norm_weights(chunk)), chunk);
    store_share(grads.norm_w, times(grad_w_out, ByRank::weights(chunk.problem.per_head.w_o, chunk)), chunk);
  }
};

// From v's gradient back to x's. This sweep has the pairs' dot products, so it also finds the gradient of M.
template <class T>
struct BackThroughValues : NoOutputs<Side::kKeys> {
  static constexpr bool kWanted = true;
  using Arguments = ValueGrads;
  const ValueGrads& grads;
  const Window& window;
  const RowCopier<T> x_reader;
  const TokenWriter<T> grad_x_writer;
  ByRank w_x, grad_w_x;
  float grad_skip[2] = {};
  Operand<T, kRows> x;  // of the chunk
  Sums<kRows> grad_pairs;
  float now[2], later[2];  // their gradients from its pairs, for the thread's two keys

  __device__ __forceinline__ BackThroughValues(SweepMemory& memory, const Sweep& sweep, const ValueGrads& grads,
                                               const Chunk& chunk)
      : NoOutputs(memory, sweep, {}, chunk),
        grads(grads),
        window(sweep.window),
        x_reader(RowCopier<T>::by_token(chunk.problem.x, chunk)),
        grad_x_writer(grads.x, chunk),
        w_x(ByRank::weights(chunk.problem.per_head.w_x, chunk)) {}

  __device__ __forceinline__ void fetch_with_values(const Chunk& chunk, const Chunk& next) {
    x_reader.copy(memory.extras[0], chunk);
    x_reader.announce(next);
  }

  __device__ __forceinline__ void begin(const Operand<T, kRows>& grad_o, const Projection<T>& project,
                                        const Chunk& chunk) {
    x = read_tokens<T>(memory.extras[0], chunk);
    const Operand<T, kRows> v = project(x);
    v.write_transposed(memory.extras[1]);
    const RowDots own(grad_o, v);
    repeat<2>([&](int half) { grad_skip[half] += own.dots[half][half]; });
  }

  __device__ __forceinline__ void start_pairs() {
    grad_pairs = {};
    start_from_tiles<T>(grad_pairs, memory.extras[1], memory.values);
  }

  __device__ __forceinline__ void weigh(Sums<kRows>& pairs, const PairWeights<kSide>& weights, float skip,
                                        const Chunk& chunk) {
    warpgroup::finish(pairs, grad_pairs);

    float as_query[kRows / 4] = {};
    repeat<2>([&](int half) { now[half] = later[half] = 0; });
    weights.weigh(pairs, skip, [&](int half, int i, PairWeights<kSide>::Pair pair) {
      float grad = pairs.at(half, i) * grad_pairs.at(half, i);
      if (chunk.usual) grad = fmaf(pairs.at(half, i | 1), grad_pairs.at(half, i | 1), grad);
      if (pair.same_token) now[half] += grad;
      later[half] = fmaf(grad, pair.decay, later[half]);
      as_query[i] = fmaf(grad, pair.decay * pair.later, as_query[i]);
    });
    memory.column_sums.put(as_query, chunk.usual);
  }

  __device__ __forceinline__ void take(Columns& grad_v, const Chunk& chunk) {
    ChunkGrads& found = grads.chunks[chunk.number_in(window)];
    memory.column_sums.store(found.as_query);
    float own[4] = {now[0], now[1], later[0], later[1]};
    (lane_col() < 4 ? found.now : found.later_in_pairs)[Columns::row(own_lane() % 2)] = scattered_sum<1>(own);
    grad_v.for_each([&](float& grad, int half, int i) {
      grad_w_x.at(half, i) = fmaf(grad, token_value(x, chunk, half, i), grad_w_x.at(half, i));
      grad *= w_x.at(half, i);
    });
    grad_x_writer.write(Operand<T, kRows>::rounded(grad_v), memory.extras[1], chunk);
  }

  __device__ __forceinline__ void finish(const Chunk& chunk) {
    store_share(grads.w_x, grad_w_x, chunk);
    ByRank skip;
    repeat<2>([&](int half) {
      const float sum = warp_sum<kLanesPerRow>(grad_skip[half]);
      if (lane_col() == 0) skip.at(half, 0) = sum;
    });
    store_share(grads.skip, skip, chunk);
  }
};

template <class T>
void Sweeps<T>::states(const Launcher& launch, const Problem& problem, const Sweep& sweep) {
  launch_sweep<T, NoOutputs<Side::kQueries>>(launch, problem, sweep, {});
}

template <class T>
void Sweeps<T>::grad_states(const Launcher& launch, const Problem& problem, const Sweep& sweep) {
  launch_sweep<T, NoOutputs<Side::kKeys>>(launch, problem, sweep, {});
}

template <class T>
void Sweeps<T>::outputs(const Launcher& launch, const Problem& problem, const Sweep& sweep, void* y) {
  launch_sweep<T, WriteY<T>>(launch, problem, sweep, y);
}

template <class T>
void Sweeps<T>::gate_grads(const Launcher& launch, const Problem& problem, const Sweep& sweep, const GateGrads& grads) {
  launch_sweep<T, BackThroughGate<T>>(launch, problem, sweep, grads);
}

template <class T>
void Sweeps<T>::value_grads(const Launcher& launch, const Problem& problem, const Sweep& sweep,
                            const ValueGrads& grads) {
  launch_sweep<T, BackThroughValues<T>>(launch, problem, sweep, grads);
}

}  // namespace hk::ssm::mimo
