// One token. A thread block streams the state of one head through its registers once.
#include "common/cuda/launch.cuh"
#include "views.cuh"

namespace hk::ssm {
namespace mimo {
namespace {

constexpr int kWarps = 8, kThreads = kWarps * kWarpSize;
constexpr int kPatchRows = 8, kPatchCols = 4;  // of the state, in a thread

// The token's vectors in shared memory, each [rank, padded size]. The padding is zero.
struct Vectors {
  int width, states;
  float *q, *k, *k_prev;
  float *v, *v_prev;  // times their weights in the trapezoid rule
  float* o;

  HK_HOST_DEVICE Vectors(const Sizes& sizes, float* memory)
      : width(round_up(int(sizes.width), kPatchRows)), states(round_up(int(sizes.states), kPatchCols)) {
    const int keys = sizes.rank * states, values = sizes.rank * width;
    q = memory, k = q + keys, k_prev = k + keys, v = k_prev + keys, v_prev = v + values, o = v_prev + values;
  }

  HK_HOST_DEVICE int floats(int rank) const { return 3 * rank * (width + states); }
};

class HeadStep {
 public:
  __device__ __forceinline__ HeadStep(const Step& step, const StepState& state, float* memory)
      : step_(step),
        state_(state),
        vectors_(step.sizes, memory),
        rank_(step.sizes.rank),
        width_(step.sizes.width),
        states_(step.sizes.states),
        sample_(blockIdx.x / unsigned(step.sizes.heads)),
        head_(blockIdx.x % unsigned(step.sizes.heads)) {}

  __device__ __forceinline__ void run(void* y) {
    Patch first;
    load(first, warp() * kPatchRows, lane() * kPatchCols);
    const float decay = expf(value_at(step_.log_decay, sample_, head_)), dt = value_at(step_.dt, sample_, head_);
    const float now = step_.trap.data ? 1 / (1 + expf(-value_at(step_.trap, sample_, head_))) : 1;
    make_values(now * dt, (1 - now) * dt * decay);
    make_keys(dt);
    __syncthreads();
    for (int row = warp() * kPatchRows; row < width_; row += kWarps * kPatchRows) {
      for (int base = 0; base < states_; base += kWarpSize * kPatchCols) {
        const int col = base + lane() * kPatchCols;
        if (base > 0 || row >= kWarps * kPatchRows) load(first, row, col);
        update(first, row, col, decay);
        read_out(first, row, col);
      }
    }
    __syncthreads();
    finish(y, dt);
  }

 private:
  using Patch = float[kPatchRows][kPatchCols];

  static __device__ __forceinline__ int warp() { return threadIdx.x / kWarpSize; }
  static __device__ __forceinline__ int lane() { return threadIdx.x % kWarpSize; }

  __device__ __forceinline__ float weight(const View& weights, int rank, int col, float absent) const {
    return weights.data ? value_at(weights, head_, rank, col) : absent;
  }

  __device__ __forceinline__ uint32_t new_phase(int angle, float dt) const {
    return to_fixed(phase(angle) / kPi) + to_fixed(tanhf(value_at(step_.omega, sample_, head_, angle)) * dt);
  }

  __device__ __forceinline__ float& phase(int angle) const {
    return state_.phase[blockIdx.x * step_.sizes.angles + angle];
  }
  __device__ __forceinline__ float* x_prev() const { return state_.x_prev + int64_t(blockIdx.x) * width_; }

  __device__ __forceinline__ void make_values(float now, float before) {
    for (int i = threadIdx.x; i < rank_ * vectors_.width; i += kThreads) {
      const int rank = i / vectors_.width, col = i % vectors_.width;
      float v = 0, v_prev = 0, o = 0;
      if (col < width_) {
        const float w_x = weight(step_.w_x, rank, col, 1), projected = w_x * value_at(step_.x, sample_, head_, col);
        v = now * projected;
        if (step_.trap.data) v_prev = before * w_x * x_prev()[col];
        if (step_.skip.data) o = value_at(step_.skip, head_) * projected;
      }
      vectors_.v[i] = v, vectors_.v_prev[i] = v_prev, vectors_.o[i] = o;
    }
  }

  // A thread makes the two columns of a pair. An odd last column, and the padding, pair among themselves.
  __device__ __forceinline__ void make_keys(float dt) {
    const int group = head_ / int(step_.sizes.heads / step_.sizes.groups), pairs = vectors_.states / 2,
              half = states_ / 2;
    for (int i = threadIdx.x; i < rank_ * pairs; i += kThreads) {
      const int rank = i / pairs, pair = i % pairs;
      const bool split = step_.pairing == Pairing::kSplit && pair < half;
      const int cols[2] = {split ? pair : 2 * pair, split ? pair + half : 2 * pair + 1};
      float* stored = state_.k_prev + ((int64_t(sample_) * rank_ + rank) * step_.sizes.heads + head_) * states_;
      float q[2] = {}, k[2] = {}, k_prev[2] = {}, sin = 0, cos = 1;
      for (int j : {0, 1}) {
        if (cols[j] >= states_) continue;
        q[j] = value_at(step_.c, sample_, rank, group, cols[j]) + weight(step_.c_bias, rank, cols[j], 0);
        k[j] = value_at(step_.b, sample_, rank, group, cols[j]) + weight(step_.b_bias, rank, cols[j], 0);
        if (step_.trap.data) k_prev[j] = stored[cols[j]];
      }
      if (pair < step_.sizes.angles) sincospif(int(new_phase(pair, dt)) * 0x1p-31f, &sin, &cos);
      for (int j : {0, 1}) {
        const int at = rank * vectors_.states + cols[j];
        const float other = j ? sin : -sin, key = k[j] * cos + k[1 - j] * other;
        vectors_.q[at] = q[j] * cos + q[1 - j] * other, vectors_.k[at] = key, vectors_.k_prev[at] = k_prev[j];
        if (state_.k_prev && cols[j] < states_) stored[cols[j]] = key;
      }
    }
  }

  // Calls whole(i, float4&) for a row of the patch if it can be moved at once, and else single(i, j, float&).
  template <class Whole, class Single>
  __device__ __forceinline__ void for_each_stored(int row, int col, Whole whole, Single single) const {
    const bool aligned = states_ % kPatchCols == 0 && reinterpret_cast<uintptr_t>(state_.state) % sizeof(float4) == 0;
    float* corner = state_.state + (int64_t(blockIdx.x) * width_ + row) * states_ + col;
    if (aligned) {
#pragma unroll
      for (int i = 0; i < kPatchRows; ++i) {
        if (row + i < width_ && col < states_) whole(i, reinterpret_cast<float4&>(corner[i * states_]));
      }
    } else {
#pragma unroll
      for (int n = 0; n < kPatchRows * kPatchCols; ++n) {
        const int i = n / kPatchCols, j = n % kPatchCols;
        if (row + i < width_ && col + j < states_) single(i, j, corner[i * states_ + j]);
      }
    }
  }

  __device__ __forceinline__ void load(Patch& patch, int row, int col) const {
    for (auto& values : patch) reinterpret_cast<float4&>(values) = {};
    for_each_stored(
        row, col, [&](int i, const float4& stored) { reinterpret_cast<float4&>(patch[i]) = stored; },
        [&](int i, int j, float stored) { patch[i][j] = stored; });
  }

  __device__ __forceinline__ void add_outer(Patch& patch, const float* values, const float* keys) const {
    const float4 key = reinterpret_cast<const float4&>(*keys);
    const float4 halves[2] = {reinterpret_cast<const float4*>(values)[0], reinterpret_cast<const float4*>(values)[1]};
#pragma unroll
    for (int i = 0; i < kPatchRows; ++i) {
#pragma unroll
      for (int j = 0; j < kPatchCols; ++j) patch[i][j] = fmaf((&halves[i / 4].x)[i % 4], (&key.x)[j], patch[i][j]);
    }
  }

  __device__ __forceinline__ void update(Patch& patch, int row, int col, float decay) const {
    if (col >= states_) return;
    for (auto& values : patch) {
      for (float& value : values) value *= decay;
    }
    for (int rank = 0; rank < rank_; ++rank) {
      const int value_at = rank * vectors_.width + row, key_at = rank * vectors_.states + col;
      add_outer(patch, vectors_.v + value_at, vectors_.k + key_at);
      if (step_.trap.data) add_outer(patch, vectors_.v_prev + value_at, vectors_.k_prev + key_at);
    }
    for_each_stored(
        row, col, [&](int i, float4& stored) { stored = reinterpret_cast<float4&>(patch[i]); },
        [&](int i, int j, float& stored) { stored = patch[i][j]; });
  }

  __device__ __forceinline__ void read_out(const Patch& patch, int row, int col) const {
    for (int rank = 0; rank < rank_; ++rank) {
      const float4 q =
          col < states_ ? reinterpret_cast<const float4&>(vectors_.q[rank * vectors_.states + col]) : float4{};
      float sums[kPatchRows];
#pragma unroll
      for (int i = 0; i < kPatchRows; ++i)
        sums[i] = patch[i][0] * q.x + patch[i][1] * q.y + patch[i][2] * q.z + patch[i][3] * q.w;
      // Each exchange halves the rows that a lane is left with, until four lanes share one.
#pragma unroll
      for (int count = kPatchRows / 2; count > 0; count /= 2) {
        const bool upper = lane() & 4 * count;
#pragma unroll
        for (int i = 0; i < count; ++i) {
          const float kept = upper ? sums[i + count] : sums[i], given = upper ? sums[i] : sums[i + count];
          sums[i] = kept + __shfl_xor_sync(kAllLanes, given, 4 * count);
        }
      }
      const float sum = warp_sum<4>(sums[0]);
      if (lane() % 4 == 0) vectors_.o[rank * vectors_.width + row + lane() / 4] += sum;
    }
  }

  __device__ __forceinline__ void finish(void* y, float dt) const {
    if (warp() < rank_) gate_row(warp());
    for (int angle = threadIdx.x; angle < step_.sizes.angles; angle += kThreads)
      phase(angle) = to_radians(new_phase(angle, dt));
    __syncthreads();
    for (int col = threadIdx.x; col < width_; col += kThreads) {
      float sum = 0;
      for (int rank = 0; rank < rank_; ++rank) sum += vectors_.o[rank * vectors_.width + col];
      store_value(y, step_.x.dtype, int64_t(blockIdx.x) * width_ + col, sum);
      if (state_.x_prev) x_prev()[col] = value_at(step_.x, sample_, head_, col);
    }
  }

  __device__ __forceinline__ void gate_row(int rank) const {
    float* o = vectors_.o + rank * vectors_.width;
    float inverse_rms = 1;
    if (step_.norm_w.data) {
      float squares = 0;
      for (int col = lane(); col < width_; col += kWarpSize) squares = fmaf(o[col], o[col], squares);
      inverse_rms = rsqrtf(warp_sum(squares) / width_ + kNormEpsilon);
    }
    for (int col = lane(); col < width_; col += kWarpSize) {
      float factor = weight(step_.w_o, rank, col, 1);
      if (step_.norm_w.data) factor *= inverse_rms * value_at(step_.norm_w, head_, col);
      if (step_.z.data) {
        const float input = weight(step_.w_z, rank, col, 1) * value_at(step_.z, sample_, head_, col);
        factor *= input / (1 + expf(-input));
      }
      o[col] *= factor;
    }
  }

  const Step& step_;
  const StepState& state_;
  const Vectors vectors_;
  const int rank_, width_, states_, sample_, head_;
};
static_assert(kMaxRank <= kWarps);

__global__ void __launch_bounds__(kThreads, 3)
    step_head(const __grid_constant__ Step step, const __grid_constant__ StepState state, void* y) {
  extern __shared__ __align__(16) float step_memory[];
  follow_previous_kernel();
  HeadStep(step, state, step_memory).run(y);
}

}  // namespace
}  // namespace mimo

void step(Context& context, const Step& step, const StepState& state, void* y) {
  const Launcher launch(context);
  const int bytes = mimo::Vectors(step.sizes, nullptr).floats(step.sizes.rank) * sizeof(float);
  launch(mimo::step_head, {step.sizes.batch * step.sizes.heads, mimo::kThreads, bytes}, step, state, y);
}

}  // namespace hk::ssm
