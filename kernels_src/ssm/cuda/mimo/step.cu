// One token. A thread block streams the state of one head through its registers once.
#include "common/cuda/launch.cuh"
#include "views.cuh"

namespace hk::ssm {
namespace mimo {
namespace {

constexpr int kWarps = 8, kThreads = kWarps * kWarpSize;
constexpr int kPatchRows = 8, kPatchCols = 4;  // of the state, in a thread

// The token's vectors in shared memory, each [rank, padded size]. The padding of q and k is zero.
struct Vectors {
  int width, states;
  float *q, *k, *k_prev;
  float *v, *v_prev;  // times their weights in the trapezoid rule
  float *o, *factor;  // what each o is multiplied by, but for the norm's own scale

  HK_HOST_DEVICE Vectors(const Sizes& sizes, float* memory)
      : width(round_up(int(sizes.width), kPatchRows)), states(round_up(int(sizes.states), kPatchCols)) {
    const int keys = sizes.rank * states, values = sizes.rank * width;
    q = memory, k = q + keys, k_prev = k + keys, v = k_prev + keys, v_prev = v + values, o = v_prev + values;
    factor = o + values;
  }

  HK_HOST_DEVICE int floats(int rank) const { return rank * (4 * width + 3 * states); }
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
    const float log_decay = value_at(step_.log_decay, sample_, head_), dt = value_at(step_.dt, sample_, head_);
    const float trap = value_at(step_.trap, sample_, head_);
    make_keys(dt);
    const float decay = expf(log_decay), now = step_.trap.data ? sigmoid(trap) : 1;
    make_values(now * dt, (1 - now) * dt * decay);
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

  static __device__ __forceinline__ float sigmoid(float x) { return __fdividef(1, 1 + __expf(-x)); }

  // 1 if absent.
  __device__ __forceinline__ float weight(const View& weights, int first, int second = 0) const {
    return value_at(weights, head_, first, second) + !weights.data;
  }

  static __device__ __forceinline__ uint32_t advanced(float phase, float rate, float dt) {
    return to_fixed(phase * (1 / kPi)) + to_fixed(tanhf(rate) * dt);
  }

  __device__ __forceinline__ float& phase(int angle) const {
    return state_.phase[blockIdx.x * step_.sizes.angles + angle];
  }
  __device__ __forceinline__ float* x_prev() const { return state_.x_prev + int64_t(blockIdx.x) * width_; }

  __device__ __forceinline__ void make_values(float now, float before) {
    for (int i = threadIdx.x; i < rank_ * vectors_.width; i += kThreads) {
      const int rank = i / vectors_.width, col = min(i % vectors_.width, width_ - 1);
      const float x = value_at(step_.x, sample_, head_, col), z = value_at(step_.z, sample_, head_, col);
      const float w_x = weight(step_.w_x, rank, col), w_z = weight(step_.w_z, rank, col);
      const float factor = weight(step_.w_o, rank, col) * weight(step_.norm_w, col);
      const float skip = value_at(step_.skip, head_), previous = step_.trap.data ? x_prev()[col] : 0;
      vectors_.v[i] = now * w_x * x, vectors_.v_prev[i] = before * w_x * previous, vectors_.o[i] = skip * w_x * x;
      vectors_.factor[i] = step_.z.data ? factor * w_z * z * sigmoid(w_z * z) : factor;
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
      const bool turns = pair < step_.sizes.angles;
      const float rate = value_at(step_.omega, sample_, head_, turns ? pair : 0), angle = turns ? phase(pair) : 0;
      float q[2], k[2], k_prev[2], sin, cos;
      for (int j : {0, 1}) {
        const int col = min(cols[j], states_ - 1);
        q[j] = value_at(step_.c, sample_, rank, group, col) + value_at(step_.c_bias, head_, rank, col);
        k[j] = value_at(step_.b, sample_, rank, group, col) + value_at(step_.b_bias, head_, rank, col);
        k_prev[j] = step_.trap.data && cols[j] < states_ ? stored[col] : 0;
        if (cols[j] >= states_) q[j] = k[j] = 0;
      }
      sincospif(turns ? int(advanced(angle, rate, dt)) * 0x1p-31f : 0, &sin, &cos);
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
      for (int i = 0; i < kPatchRows; ++i) {
        sums[i] = patch[i][0] * q.x + patch[i][1] * q.y + patch[i][2] * q.z + patch[i][3] * q.w;
      }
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
    if (step_.norm_w.data) {
      if (warp() < rank_) normalize(warp());
      __syncthreads();
    }
    for (int angle = threadIdx.x; angle < step_.sizes.angles; angle += kThreads) {
      phase(angle) = to_radians(advanced(phase(angle), value_at(step_.omega, sample_, head_, angle), dt));
    }
    for (int col = threadIdx.x; col < width_; col += kThreads) {
      float sum = 0;
      for (int rank = 0; rank < rank_; ++rank) {
        const int at = rank * vectors_.width + col;
        sum = fmaf(vectors_.o[at], vectors_.factor[at], sum);
      }
      store_value(y, step_.x.dtype, int64_t(blockIdx.x) * width_ + col, sum);
      if (state_.x_prev) x_prev()[col] = value_at(step_.x, sample_, head_, col);
    }
  }

  __device__ __forceinline__ void normalize(int rank) const {
    float* o = vectors_.o + rank * vectors_.width;
    float squares = 0;
    for (int col = lane(); col < width_; col += kWarpSize) squares = fmaf(o[col], o[col], squares);
    const float inverse_rms = rsqrtf(warp_sum(squares) / width_ + kNormEpsilon);
    for (int col = lane(); col < width_; col += kWarpSize) o[col] *= inverse_rms;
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
