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
  __device__ __forceinline__ void weigh(Sums<kRows>& pairs, const auto& weights, float skip, const Chunk&) {
    warpgroup::finish(pairs);
    weights.weigh(pairs, skip, Unwatched{});
  }

  // The same for what take() reads.
  __device__ __forceinline__ void fetch_gate(const Chunk&, const Chunk&) {}

  __device__ __forceinline__ void take(Columns&, ResultTiles&, const Chunk&) {}

  // Follows take() and the next barrier.
  __device__ __forceinline__ void send(const ResultTiles&, const Chunk&) {}

  // Follows the last chunk.
  __device__ __forceinline__ void finish(const Sweep&, const Chunk&) {}
};

// What the two sweeps that make y from o share.
template <class T, Model kModel>
struct Gate : NoOutputs<Side::kQueries> {
  static constexpr bool kWanted = true;
  const TileLoader<T, kHasMaps<kModel>> z_loader;
  ByRank half_w_z, w_out;  // the second is w_o * norm_w

  __device__ __forceinline__ Gate(SweepMemory& memory, const Sweep& sweep, const Chunk& chunk)
      : NoOutputs(memory, sweep, {}, chunk),
        z_loader(chunk.problem.z, chunk, By::kToken, memory.extra_filled[0], Mover::kExtras),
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
    if (chunk.gated) z_loader.start(memory.extras[0], chunk, next);
  }

  __device__ __forceinline__ Operand<T, kRows> read_z(const Chunk& chunk) const {
    z_loader.wait(chunk);
    return read_tokens<T>(memory.extras[0], chunk);
  }

  // means[i] = the mean of a * b down Columns::col(i).
  __device__ __forceinline__ void average(float (&means)[kRows / 4], Columns& a, Columns& b, const Chunk& chunk) {
    repeat<kRows / 4>([&](int i) { means[i] = fmaf(a.at(0, i), b.at(0, i), a.at(1, i) * b.at(1, i)); });
    __syncthreads();
    memory.column_sums.put(ColumnSums::within_warp(means, false));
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

template <class T, Model kModel>
struct WriteY : Gate<T, kModel> {
  static constexpr bool kCheckpoints = true;
  using Arguments = MappedRows;
  const TileStorer<T, kHasMaps<kModel>> y;

  __device__ __forceinline__ WriteY(SweepMemory& memory, const Sweep& sweep, const MappedRows& y, const Chunk& chunk)
      : Gate<T, kModel>(memory, sweep, chunk), y(y, chunk, By::kToken) {}

  __device__ __forceinline__ void take(Columns& o, ResultTiles& results, const Chunk& chunk) {
    float inverse_rms[kRows / 4];
    if (chunk.normed) this->normalize(o, inverse_rms, chunk);
    if (chunk.gated) {
      auto z = this->read_z(chunk);
      o.for_each(
          [&](float& value, int half, int i) { value *= this->silu(token_value(z, chunk, half, i), half, i).value; });
    }
    o.for_each([&](float& value, int half, int i) { value *= this->w_out.at(half, i); });
    y.put(Operand<T, kRows>::rounded(o), results[0], chunk);
  }

  __device__ __forceinline__ void send(const ResultTiles& results, const Chunk& chunk) { y.send(results[0], chunk); }
};

// The number of a piece's share of a gradient. `chunk` is any of the piece's.
__device__ __forceinline__ int64_t share_number(const Sweep& sweep, const Chunk& chunk) {
  return int64_t(chunk.sample) * ceil_div(chunk.problem.chunks, sweep.piece_chunks) + chunk.index / sweep.piece_chunks;
}

__device__ __forceinline__ void store_share(const Shares& shares, int64_t number, ByRank sums, const Chunk& chunk) {
  if (!chunk.weighted || !shares.data) return;
  float* own = shares.data + number * chunk.problem.heads * chunk.ranks * chunk.width + chunk.head * shares.head_stride;
  sums.reduce(chunk, [&](int half, int rank, float sum) {
    const int col = Columns::row(half);
    if (col < chunk.width) own[rank * shares.rank_stride + col] = sum;
  });
}

// From y's gradient back to o's.
template <class T, Model kModel>
struct BackThroughGate : Gate<T, kModel> {
  using Base = Gate<T, kModel>;
  using Arguments = GateGrads;
  using Base::memory, Base::w_out;
  const GateGrads& grads;
  const TileLoader<T, kHasMaps<kModel>> grad_y_loader;
  const TileStorer<T, kHasMaps<kModel>> grad_o_storer, grad_z_storer;
  ByRank grad_w_out, grad_w_z;  // the second lacks a factor of w_out

  __device__ __forceinline__ BackThroughGate(SweepMemory& memory, const Sweep& sweep, const GateGrads& grads,
                                             const Chunk& chunk)
      : Base(memory, sweep, chunk),
        grads(grads),
        grad_y_loader(grads.grad_y, chunk, By::kToken, memory.extra_filled[1], Mover::kValues),
        grad_o_storer(sweep.grad_o, chunk, By::kRow),
        grad_z_storer(grads.z, chunk, By::kToken) {}

  __device__ __forceinline__ void fetch_gate(const Chunk& chunk, const Chunk& next) {
    Base::fetch_gate(chunk, next);
    grad_y_loader.start(memory.extras[1], chunk, next);
  }

  __device__ __forceinline__ void take(Columns& o, ResultTiles& results, const Chunk& chunk) {
    float inverse_rms[kRows / 4], along[kRows / 4];
    if (chunk.normed) this->normalize(o, inverse_rms, chunk);
    grad_y_loader.wait(chunk);
    auto grad_y = read_tokens<T>(memory.extras[1], chunk);
    Columns grad;
    grad.for_each([&](float& value, int half, int i) { value = token_value(grad_y, chunk, half, i); });
    if (chunk.gated) grad_z_storer.put(back_through_silu(grad, o, chunk), results[1], chunk);
    grad.for_each([&](float& value, int half, int i) {
      grad_w_out.at(half, i) = fmaf(value, o.at(half, i), grad_w_out.at(half, i));
      value *= w_out.at(half, i);
    });
    if (chunk.normed) {
      this->average(along, grad, o, chunk);
      grad.for_each(
          [&](float& value, int half, int i) { value = inverse_rms[i] * (value - along[i] * o.at(half, i)); });
    }
    grad_o_storer.put(Operand<T, kRows>::rounded(grad), results[0], chunk);
  }

  __device__ __forceinline__ void send(const ResultTiles& results, const Chunk& chunk) {
    grad_o_storer.send(results[0], chunk);
    if (chunk.gated) grad_z_storer.send(results[1], chunk);
  }

  // Returns each row's share of z's gradient.
  __device__ __forceinline__ Operand<T, kRows> back_through_silu(Columns& grad, Columns& o, const Chunk& chunk) {
    auto z = this->read_z(chunk);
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
    return grad_z;
  }

  __device__ __forceinline__ void finish(const Sweep& sweep, const Chunk& chunk) {
    const int64_t number = share_number(sweep, chunk);
    const auto times = [](ByRank sums, ByRank factors) {
      sums.for_each([&](float& sum, int half, int i) { sum *= factors.at(half, i); });
      return sums;
    };
    store_share(grads.w_z, number, times(grad_w_z, w_out), chunk);
    store_share(grads.w_o, number, times(grad_w_out, this->norm_weights(chunk)), chunk);
    store_share(grads.norm_w, number, times(grad_w_out, ByRank::weights(chunk.problem.per_head.w_o, chunk)), chunk);
  }
};

// From v's gradient back to x's. This sweep has the pairs' dot products, so it also finds the gradient of M.
template <class T, Model kModel>
struct BackThroughValues : NoOutputs<Side::kKeys> {
  static constexpr bool kWanted = true;
  using Arguments = ValueGrads;
  const ValueGrads& grads;
  const Window& window;
  const TileLoader<T, kHasMaps<kModel>> x_loader;
  const TileStorer<T, kHasMaps<kModel>> grad_x_storer;
  Tile<kWidth>& v_tile;  // without weights, that of x
  ByRank w_x, grad_w_x;
  float grad_skip = 0;
  Operand<T, kRows> x;  // of the chunk
  Sums<kRows> grad_pairs;
  float now[2], later[2];  // their gradients from its pairs, for the thread's two keys

  __device__ __forceinline__ BackThroughValues(SweepMemory& memory, const Sweep& sweep, const ValueGrads& grads,
                                               const Chunk& chunk)
      : NoOutputs(memory, sweep, {}, chunk),
        grads(grads),
        window(sweep.window),
        x_loader(chunk.problem.x, chunk, By::kToken, memory.extra_filled[0], Mover::kExtras),
        grad_x_storer(grads.x, chunk, By::kToken),
        v_tile(memory.extras[chunk.weighted]),
        w_x(ByRank::weights(chunk.problem.per_head.w_x, chunk)) {}

  __device__ __forceinline__ void fetch_with_values(const Chunk& chunk, const Chunk& next) {
    x_loader.start(memory.extras[0], chunk, next);
  }

  __device__ __forceinline__ void begin(const Operand<T, kRows>& grad_o, const Projection<T>& project,
                                        const Chunk& chunk) {
    x_loader.wait(chunk);
    x = read_tokens<T>(memory.extras[0], chunk);
    const Operand<T, kRows> v = project(x);
    if (chunk.weighted) v.write_transposed(v_tile);
    const RowDots own(grad_o, v);
    grad_skip += own.dots[0][0] + own.dots[1][1];
  }

  __device__ __forceinline__ void start_pairs() {
    grad_pairs = {};
    start_from_tiles<T>(grad_pairs, v_tile, memory.values);
  }

  __device__ __forceinline__ void weigh(Sums<kRows>& pairs, const auto& weights, float skip, const Chunk& chunk) {
    warpgroup::finish(pairs, grad_pairs);

    float as_query[kRows / 4] = {};
    repeat<2>([&](int half) { now[half] = later[half] = 0; });
    weights.weigh(pairs, skip, [&](int half, int i, Pair pair) {
      float grad = pairs.at(half, i) * grad_pairs.at(half, i);
      if (chunk.paired) grad = fmaf(pairs.at(half, i | 1), grad_pairs.at(half, i | 1), grad);
      if (pair.same_token) now[half] += grad;
      later[half] = fmaf(grad, pair.decay, later[half]);
      as_query[i] = fmaf(grad, pair.decay * pair.later, as_query[i]);
    });
    memory.column_sums.put(ColumnSums::within_warp(as_query, chunk.paired));
  }

  __device__ __forceinline__ void take(Columns& grad_v, ResultTiles& results, const Chunk& chunk) {
    ChunkGrads& found = grads.chunks[chunk.number_in(window)];
    memory.column_sums.store(found.as_query);
    float own[4] = {now[0], now[1], later[0], later[1]};
    (lane_col() < 4 ? found.now : found.later_in_pairs)[Columns::row(own_lane() % 2)] = scattered_sum<1>(own);
    grad_v.for_each([&](float& grad, int half, int i) {
      grad_w_x.at(half, i) = fmaf(grad, token_value(x, chunk, half, i), grad_w_x.at(half, i));
      grad *= w_x.at(half, i);
    });
    grad_x_storer.put(Operand<T, kRows>::rounded(grad_v), results[0], chunk);
  }

  __device__ __forceinline__ void send(const ResultTiles& results, const Chunk& chunk) {
    grad_x_storer.send(results[0], chunk);
  }

  __device__ __forceinline__ void finish(const Sweep& sweep, const Chunk& chunk) {
    const int64_t number = share_number(sweep, chunk);
    store_share(grads.w_x, number, grad_w_x, chunk);
    const float sum = warp_sum(grad_skip);
    if (grads.skip && own_lane() == 0)
      grads.skip[(number * kWarps + warp_in_group()) * chunk.problem.heads + chunk.head] = sum;
  }
};

template <class T>
void Sweeps<T>::states(const Launcher& launch, const Problem& problem, const Sweep& sweep) {
  with_model<T>(problem.model, [&]<Model kModel>() {
    launch_sweep<T, kModel, NoOutputs<Side::kQueries>>(launch, problem, sweep, {});
  });
}

template <class T>
void Sweeps<T>::grad_states(const Launcher& launch, const Problem& problem, const Sweep& sweep) {
  with_model<T>(problem.model,
                [&]<Model kModel>() { launch_sweep<T, kModel, NoOutputs<Side::kKeys>>(launch, problem, sweep, {}); });
}

template <class T>
void Sweeps<T>::outputs(const Launcher& launch, const Problem& problem, const Sweep& sweep, const MappedRows& y) {
  with_model<T>(problem.model,
                [&]<Model kModel>() { launch_sweep<T, kModel, WriteY<T, kModel>>(launch, problem, sweep, y); });
}

template <class T>
void Sweeps<T>::gate_grads(const Launcher& launch, const Problem& problem, const Sweep& sweep, const GateGrads& grads) {
  with_model<T>(problem.model, [&]<Model kModel>() {
    if constexpr (kModel != Model::kMamba2)  // which has no gate
      launch_sweep<T, kModel, BackThroughGate<T, kModel>>(launch, problem, sweep, grads);
  });
}

template <class T>
void Sweeps<T>::value_grads(const Launcher& launch, const Problem& problem, const Sweep& sweep,
                            const ValueGrads& grads) {
  with_model<T>(problem.model, [&]<Model kModel>() {
    launch_sweep<T, kModel, BackThroughValues<T, kModel>>(launch, problem, sweep, grads);
  });
}

}  // namespace hk::ssm::mimo
