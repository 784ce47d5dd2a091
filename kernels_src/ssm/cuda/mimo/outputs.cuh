// What each kind of sweep does with its rows of outputs.
//
// `Inputs` starts the loads that take() needs while the last product runs. finish() follows the last chunk.
#pragma once

#include "sweep.cuh"

namespace hk::ssm::mimo {

template <Side kOwnSide>
struct NoOutputs {
  static constexpr Side kSide = kOwnSide;
  static constexpr bool kWanted = false, kCheckpoints = false;
  struct Arguments {};

  __device__ __forceinline__ NoOutputs(const Arguments&, const Sweep&) {}
  __device__ __forceinline__ void finish(OutputRows&, const Chunk&) {}
};

// The thread's columns of a token in a dense [batch, length, heads, width].
template <class T>
__device__ __forceinline__ void store_token(void* out, const Chunk& chunk, int i, const Floats& values) {
  if (!chunk.has_width()) return;
  store_vector(static_cast<T*>(out) + chunk.dense(chunk.token(i)) * chunk.problem.width + own_col(), narrow<T>(values));
}

// One row on its way from o to y. Rows that don't exist are zero.
struct GatedRow {
  float inverse_rms = 1;
  Floats unit, normed;  // o over its root mean square, and that times norm_w; without a norm, both are o
  Floats norm_w, w_z, w_o, gate, gate_slope;

  __device__ __forceinline__ GatedRow(const Floats& o, const Floats& z, const Chunk& chunk, int i) {
    const Problem& problem = chunk.problem;
    unit = normed = chunk.has_row(i) ? o : Floats{};
    if (problem.per_head.norm_w) {
      inverse_rms = rsqrtf(mean(dot(unit, unit), problem) + kNormEpsilon);
      norm_w = load_floats(problem.per_head.norm_w + chunk.head * problem.width + (chunk.has_width() ? own_col() : 0));
      unit = each([&](int j) { return unit[j] * inverse_rms; });
      normed = each([&](int j) { return unit[j] * norm_w[j]; });
    }
    w_o = chunk.weight(problem.per_head.w_o, i);
    w_z = chunk.weight(problem.per_head.w_z, i);
    gate = gate_slope = each([](int) { return 1.0f; });
    if (!problem.z.data) return;
#pragma unroll
    for (int j = 0; j < kVectorSize; ++j) {
      const float input = w_z[j] * z[j], sigmoid = fast_sigmoid(input);
      gate[j] = input * sigmoid;
      gate_slope[j] = fmaf(gate[j], 1 - sigmoid, sigmoid);
    }
  }

  static __device__ __forceinline__ float mean(float own_sum, const Problem& problem) {
    return warp_sum<kLanesPerTileRow>(own_sum) * problem.inverse_norm_width;
  }
};

template <class T>
struct WriteY {
  static constexpr Side kSide = Side::kQueries;
  static constexpr bool kWanted = true, kCheckpoints = true;
  using Arguments = void*;
  void* y;

  struct Inputs {
    TokenVectors<T> z;
    __device__ __forceinline__ Inputs(const WriteY&, const Chunk& chunk) : z(chunk.problem.z, chunk) {}
  };

  __device__ __forceinline__ WriteY(void* y, const Sweep&) : y(y) {}

  __device__ __forceinline__ void take(OutputRows& rows, Tile<kWidth>&, Inputs& inputs, const Chunk& chunk) {
    RankSum sum;
    for_own_rows([&](int i) {
      const GatedRow row(rows.read(own_row(i), own_col()), inputs.z[i], chunk, i);
      sum.add(chunk, i, each([&](int j) { return row.w_o[j] * row.normed[j] * row.gate[j]; }),
              [&](const Floats& total) { store_token<T>(y, chunk, i, total); });
    });
  }

  __device__ __forceinline__ void finish(OutputRows&, const Chunk&) {}
};

// Sums a parameter's gradient over the threads, and stores this piece's share. `first` is the piece's first chunk.
__device__ __forceinline__ void store_share(const Shares& shares, const Floats (&sums)[kOwnRows], OutputRows& staging,
                                            const Chunk& first) {
  if (!shares.data) return;
  const Problem& problem = first.problem;
  __syncthreads();
  for_own_rows([&](int i) { staging.write(own_row(i), own_col(), sums[i]); });
  __syncthreads();
  if (threadIdx.x >= problem.width) return;
  const int64_t part = int64_t(first.sample) * ceil_div(problem.chunks, kSpan) + first.index / kSpan;
  float* column = shares.data + part * problem.heads * problem.rank * problem.width + first.head * shares.head_stride +
                  threadIdx.x * shares.col_stride;
  sum_over_tokens(staging, first, threadIdx.x, [&](int rank, float sum) { column[rank * shares.rank_stride] = sum; });
}

// From y's gradient back to o's.
template <class T>
struct BackThroughGate {
  static constexpr Side kSide = Side::kQueries;
  static constexpr bool kWanted = true, kCheckpoints = false;
  using Arguments = GateGrads;
  const GateGrads& grads;
  const Rows& grad_o;
  Floats w_z[kOwnRows] = {}, w_o[kOwnRows] = {}, norm_w = {};

  struct Inputs {
    TokenVectors<T> z, grad_y;
    __device__ __forceinline__ Inputs(const BackThroughGate& outputs, const Chunk& chunk)
        : z(chunk.problem.z, chunk), grad_y(outputs.grads.grad_y, chunk) {}
  };

  __device__ __forceinline__ BackThroughGate(const GateGrads& grads, const Sweep& sweep)
      : grads(grads), grad_o(sweep.grad_o) {}

  __device__ __forceinline__ void take(OutputRows& rows, Tile<kWidth>&, Inputs& inputs, const Chunk& chunk) {
    RankSum grad_z;
    for_own_rows([&](int i) {
      const Floats &z = inputs.z[i], &grad_y = inputs.grad_y[i];
      const GatedRow row(rows.read(own_row(i), own_col()), z, chunk, i);
      Floats grad, grad_z_share;
#pragma unroll
      for (int j = 0; j < kVectorSize; ++j) {
        const float grad_product = grad_y[j] * row.w_o[j],
                    grad_input = grad_product * row.normed[j] * row.gate_slope[j];
        w_o[i][j] = fmaf(grad_y[j], row.normed[j] * row.gate[j], w_o[i][j]);
        w_z[i][j] = fmaf(grad_input, z[j], w_z[i][j]);
        grad_z_share[j] = grad_input * row.w_z[j];
        grad[j] = grad_product * row.gate[j];
      }
      if (grads.z) {
        grad_z.add(chunk, i, grad_z_share, [&](const Floats& sum) { store_token<T>(grads.z, chunk, i, sum); });
      }
      if (chunk.problem.per_head.norm_w) {
        norm_w = each([&](int j) { return fmaf(grad[j], row.unit[j], norm_w[j]); });
        const float along = row.mean(dot(grad, row.normed), chunk.problem);
        grad = each([&](int j) { return row.inverse_rms * (grad[j] * row.norm_w[j] - along * row.unit[j]); });
      }
      T* target = const_cast<T*>(chunk.row<T>(grad_o, i, chunk.head)) + own_col();
      if (chunk.has_row(i) && chunk.has_width()) store_vector(target, narrow<T>(grad));
    });
  }

  __device__ __forceinline__ void finish(OutputRows& staging, const Chunk& first) {
    store_share(grads.w_z, w_z, staging, first);
    store_share(grads.w_o, w_o, staging, first);
    store_share(grads.norm_w, {norm_w}, staging, first);
  }
};

// From v's gradient back to x's.
template <class T>
struct BackThroughValues {
  static constexpr Side kSide = Side::kKeys;
  static constexpr bool kWanted = true, kCheckpoints = false;
  using Arguments = ValueGrads;
  const ValueGrads& grads;
  Floats w_x[kOwnRows] = {}, skip = {};

  struct Inputs {
    TokenVectors<T> x;
    __device__ __forceinline__ Inputs(const BackThroughValues&, const Chunk& chunk) : x(chunk.problem.x, chunk) {}
  };

  __device__ __forceinline__ BackThroughValues(const ValueGrads& grads, const Sweep&) : grads(grads) {}

  __device__ __forceinline__ void take(OutputRows& rows, Tile<kWidth>& grad_o, Inputs& inputs, const Chunk& chunk) {
    RankSum grad_x;
    for_own_rows([&](int i) {
      const Floats &x = inputs.x[i], weight = chunk.weight(chunk.problem.per_head.w_x, i);
      const Floats grad_v = chunk.has_row(i) ? rows.read(own_row(i), own_col()) : Floats{};
      const Floats grad_out = widen<T>(grad_o.vector(own_row(i), own_col()));
      w_x[i] = each([&](int j) { return fmaf(grad_v[j], x[j], w_x[i][j]); });
      skip = each([&](int j) { return fmaf(grad_out[j], weight[j] * x[j], skip[j]); });
      grad_x.add(chunk, i, each([&](int j) { return grad_v[j] * weight[j]; }),
                 [&](const Floats& sum) { store_token<T>(grads.x, chunk, i, sum); });
    });
  }

  __device__ __forceinline__ void finish(OutputRows& staging, const Chunk& first) {
    store_share(grads.w_x, w_x, staging, first);
    store_share(grads.skip, {skip}, staging, first);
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
