// One token. A thread block streams the state of one head through its registers once. The state comes to L2 while the
// token's vectors are made.
#include "common/cuda/launch.cuh"
#include "common/cuda/memory.cuh"
#include "views.cuh"

namespace hk::ssm {
namespace mimo {
namespace {

constexpr int kWarps = 8, kThreads = kWarps * kWarpSize;
constexpr int kPatchRows = 8, kPatchCols = 4;  // of the state, in a thread

constexpr int kColumnThreads = 64;  // that make the vectors of one rank

struct Token {
  int heads, group_heads, rank, width, states, angles;
  bool split;
  Source x, z, b, c, dt, log_decay, trap, omega, b_bias, c_bias, w_x, w_z, w_o, skip, norm_w;
  void* y;
  Dtype dtype;
};

// The token's vectors in shared memory, most of them [rank, padded size]. The padding of q and k is zero.
struct Vectors {
  int width, states;
  float *q, *k, *k_prev;
  float *v, *v_prev;  // times their weights in the trapezoid rule
  float *o, *factor;  // what each o is multiplied by, but for the norm's own scale
  float *x, *phase;   // to be carried, once all ranks have read the old ones

  HK_HOST_DEVICE Vectors(const Token& token, float* memory)
      : width(round_up(token.width, kPatchRows)), states(round_up(token.states, kPatchCols)) {
    const int keys = token.rank * states, values = token.rank * width;
    q = memory, k = q + keys, k_prev = k + keys, v = k_prev + keys, v_prev = v + values, o = v_prev + values;
    factor = o + values, x = factor + values, phase = x + width;
  }

  HK_HOST_DEVICE int floats(int rank) const { return rank * (4 * width + 3 * states) + width + states / 2; }
};

class HeadStep {
 public:
  __device__ __forceinline__ HeadStep(const Token& token, const StepState& state, float* memory)
      : token_(token),
        state_(state),
        vectors_(token, memory),
        rank_(token.rank),
        width_(token.width),
        states_(token.states),
        sample_(blockIdx.x / token.heads),
        head_(blockIdx.x % token.heads) {}

  __device__ __forceinline__ void run() {
    if (is_aligned()) prefetch_lines(first_stored(), width_ * states_ * sizeof(float) / 128);
#pragma unroll 1
    for (int rank = threadIdx.x / kColumnThreads; rank < rank_; rank += kThreads / kColumnThreads) {
#pragma unroll 1
      for (int i = threadIdx.x % kColumnThreads; i < max(vectors_.width, vectors_.states / 2); i += kColumnThreads) {
        make_vectors(rank, i);
      }
    }
    const float decay = __expf(token_.log_decay.at(sample_, head_));
    Patch patch;
    load(patch, warp() * kPatchRows, own_lane() * kPatchCols);
    __syncthreads();
#pragma unroll 1
    for (int row = warp() * kPatchRows; row < width_; row += kWarps * kPatchRows) {
#pragma unroll 1
      for (int base = 0; base < states_; base += kWarpSize * kPatchCols) {
        const int col = base + own_lane() * kPatchCols;
        if (base > 0 || row >= kWarps * kPatchRows) load(patch, row, col);
        update(patch, row, col, decay);
        read_out(patch, row, col);
      }
    }
    __syncthreads();
    finish();
  }

 private:
  using Patch = float[kPatchRows][kPatchCols];

  static __device__ __forceinline__ int warp() { return threadIdx.x / kWarpSize; }

  static __device__ __forceinline__ float sigmoid(float x) { return __fdividef(1, 1 + __expf(-x)); }

  __device__ __forceinline__ bool is_aligned() const {
    return states_ % kPatchCols == 0 && reinterpret_cast<uintptr_t>(state_.state) % sizeof(float4) == 0;
  }

  __device__ __forceinline__ float* first_stored() const {
    return state_.state + int64_t(blockIdx.x) * (width_ * states_);
  }
  __device__ __forceinline__ float* phase() const { return state_.phase + int64_t(blockIdx.x) * token_.angles; }
  __device__ __forceinline__ float* x_prev() const { return state_.x_prev + int64_t(blockIdx.x) * width_; }

  // The ith column of the values, and the ith pair of columns of q and k. An odd last column, and the padding, pair
  // among themselves. All loads come first: one wait for memory is all that a thread block can afford.
  __device__ __forceinline__ void make_vectors(int rank, int i) {
    const Token& t = token_;
    const int half = states_ / 2, group = head_ / t.group_heads, col = min(i, width_ - 1);
    const bool split = t.split && i < half, turns = i < t.angles;
    const int cols[2] = {split ? i : 2 * i, split ? i + half : 2 * i + 1};
    const int first = min(cols[0], states_ - 1), second = min(cols[1], states_ - 1);
    float* carried = state_.k_prev + ((int64_t(sample_) * rank_ + rank) * t.heads + head_) * states_;

    const Source::Pending b[] = {t.b.at(sample_, rank, group, first), t.b.at(sample_, rank, group, second)};
    const Source::Pending c[] = {t.c.at(sample_, rank, group, first), t.c.at(sample_, rank, group, second)};
    const Source::Pending b_bias[] = {t.b_bias.at(head_, rank, first), t.b_bias.at(head_, rank, second)};
    const Source::Pending c_bias[] = {t.c_bias.at(head_, rank, first), t.c_bias.at(head_, rank, second)};
    const auto dt = t.dt.at(sample_, head_), trap = t.trap.at(sample_, head_), skip = t.skip.at(head_);
    const auto log_decay = t.log_decay.at(sample_, head_);
    const auto rate = t.omega.at(sample_, head_, turns ? i : 0);
    const auto x = t.x.at(sample_, head_, col), z = t.z.at(sample_, head_, col);
    const auto w_x = t.w_x.at(head_, rank, col), w_z = t.w_z.at(head_, rank, col);
    const auto w_o = t.w_o.at(head_, rank, col), norm_w = t.norm_w.at(head_, col);
    const float k_prev[2] = {t.trap && cols[0] < states_ ? carried[first] : 0,
                             t.trap && cols[1] < states_ ? carried[second] : 0};
    const float angle = turns ? phase()[i] : 0, previous = t.trap ? x_prev()[col] : 0;

    if (i < vectors_.width) {
      const int at = rank * vectors_.width + i;
      const float now = t.trap ? sigmoid(trap) : 1, v = w_x.or_else(1) * x, gate = w_z.or_else(1) * z;
      vectors_.v[at] = now * dt * v, vectors_.o[at] = skip.or_else(0) * v;
      vectors_.v_prev[at] = (1 - now) * dt * __expf(log_decay) * w_x.or_else(1) * previous;
      vectors_.factor[at] = w_o.or_else(1) * norm_w.or_else(1) * (t.z ? gate * sigmoid(gate) : 1);
      if (rank == 0) vectors_.x[i] = x;
    }
    if (2 * i >= vectors_.states) return;
    float q[2], k[2], sin = 0, cos = 1;
    for (int j : {0, 1}) {
      q[j] = cols[j] < states_ ? c[j] + c_bias[j].or_else(0) : 0,
      k[j] = cols[j] < states_ ? b[j] + b_bias[j].or_else(0) : 0;
    }
    if (turns) {
      const float before = angle * (1 / kPi), half_turns = tanhf(rate) * dt, lost = lost_in_fixed(before + half_turns);
      const uint32_t turned = to_fixed(before) + to_fixed(half_turns);
      sincospif(int(turned) * 0x1p-31f + lost, &sin, &cos);
      if (rank == 0) vectors_.phase[i] = to_radians(turned) + lost;
    }
    for (int j : {0, 1}) {
      const int at = rank * vectors_.states + cols[j];
      const float other = j ? sin : -sin, key = k[j] * cos + k[1 - j] * other;
      vectors_.q[at] = q[j] * cos + q[1 - j] * other, vectors_.k[at] = key, vectors_.k_prev[at] = k_prev[j];
      if (state_.k_prev && cols[j] < states_) carried[cols[j]] = key;
    }
  }

  // Calls whole(i, float4&) for a row of the patch if it can be moved at once, and else single(i, j, float&).
  template <class Whole, class Single>
  __device__ __forceinline__ void for_each_stored(int row, int col, Whole whole, Single single) const {
    float* corner = first_stored() + (row * states_ + col);
    if (is_aligned()) {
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
#pragma unroll 1
    for (int rank = 0; rank < rank_; ++rank) {
      const int value_at = rank * vectors_.width + row, key_at = rank * vectors_.states + col;
      add_outer(patch, vectors_.v + value_at, vectors_.k + key_at);
      if (token_.trap) add_outer(patch, vectors_.v_prev + value_at, vectors_.k_prev + key_at);
    }
    for_each_stored(
        row, col, [&](int i, float4& stored) { stored = reinterpret_cast<float4&>(patch[i]); },
        [&](int i, int j, float& stored) { stored = patch[i][j]; });
  }

  __device__ __forceinline__ void read_out(const Patch& patch, int row, int col) const {
#pragma unroll 2
    for (int rank = 0; rank < rank_; ++rank) {
      const float4 q =
          col < states_ ? reinterpret_cast<const float4&>(vectors_.q[rank * vectors_.states + col]) : float4{};
      float sums[kPatchRows];
#pragma unroll
      for (int i = 0; i < kPatchRows; ++i) {
        sums[i] = patch[i][0] * q.x + patch[i][1] * q.y + patch[i][2] * q.z + patch[i][3] * q.w;
      }
      const float sum = warp_sum<4>(scattered_sum<4>(sums));
      if (own_lane() % 4 == 0) vectors_.o[rank * vectors_.width + row + own_lane() / 4] += sum;
    }
  }

  __device__ __forceinline__ void finish() const {
    if (token_.norm_w) {
      if (warp() < rank_) normalize(warp());
      __syncthreads();
    }
    const int i = threadIdx.x;
    if (i < token_.angles) phase()[i] = vectors_.phase[i];
    if (i >= width_) return;
    float sum = 0;
#pragma unroll 1
    for (int at = i; at < rank_ * vectors_.width; at += vectors_.width)
      sum = fmaf(vectors_.o[at], vectors_.factor[at], sum);
    store_value(token_.y, token_.dtype, int64_t(blockIdx.x) * width_ + i, sum);
    if (state_.x_prev) x_prev()[i] = vectors_.x[i];
  }

  __device__ __forceinline__ void normalize(int rank) const {
    float* o = vectors_.o + rank * vectors_.width;
    float squares = 0;
    for (int col = own_lane(); col < width_; col += kWarpSize) squares = fmaf(o[col], o[col], squares);
    const float inverse_rms = rsqrtf(warp_sum(squares) / width_ + kNormEpsilon);
    for (int col = own_lane(); col < width_; col += kWarpSize) o[col] *= inverse_rms;
  }

  const Token& token_;
  const StepState& state_;
  const Vectors vectors_;
  const int rank_, width_, states_;
  const unsigned sample_, head_;
};
static_assert(kMaxRank <= kWarps && kCudaMaxStepSize <= kThreads);

__global__ void __launch_bounds__(kThreads, 4)
    step_head(const __grid_constant__ Token token, const __grid_constant__ StepState state) {
  extern __shared__ __align__(16) float step_memory[];
  follow_previous_kernel();
  HeadStep(token, state, step_memory).run();
}

}  // namespace
}  // namespace mimo

void step(Context& context, const Step& step, const StepState& state, void* y) {
  const Launcher launch(context);
  const Sizes& s = step.sizes;
  const auto of = [&](const View& view) { return mimo::Source(view, step.x); };
  const mimo::Token token{int(s.heads),
                          int(s.heads / s.groups),
                          int(s.rank),
                          int(s.width),
                          int(s.states),
                          int(s.angles),
                          step.pairing == Pairing::kSplit,
                          of(step.x),
                          of(step.z),
                          of(step.b),
                          of(step.c),
                          of(step.dt),
                          of(step.log_decay),
                          of(step.trap),
                          of(step.omega),
                          of(step.b_bias),
                          of(step.c_bias),
                          of(step.w_x),
                          of(step.w_z),
                          of(step.w_o),
                          of(step.skip),
                          of(step.norm_w),
                          y,
                          step.x.dtype};
  const int bytes = mimo::Vectors(token, nullptr).floats(s.rank) * sizeof(float);
  launch(mimo::step_head, {s.batch * s.heads, mimo::kThreads, bytes}, token, state);
}

}  // namespace hk::ssm
