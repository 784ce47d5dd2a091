// The passes along a sequence. A block takes 32 values of one head, and eight lanes hold two columns of the state.
#include "common/cuda/memory.cuh"
#include "operands.cuh"

namespace hk::delta::recurrent {
namespace {

constexpr int kLanes = 8, kPairs = kWarpSize / kLanes, kCols = 2 * kPairs * kWarps;

// Of one token, in two columns. Each of the eight lanes keeps that of one token of a window.
struct Outcome {
  float traced[2], results[2];
};

__global__ void __launch_bounds__(kVectorThreads)
    make_vectors(const __grid_constant__ Rule rule, const Vectors vectors) {
  follow_previous_kernel();
  const GivenVectors given(rule);
  if (!given.exists) return;
  given.for_each_channel(rule, [&](int i, int channel) {
    vectors.q[given.index * rule.key_width + channel] = rule.scale * given.norms[0] * given.values[0][i];
    vectors.k[given.index * rule.key_width + channel] = given.norms[1] * given.values[1][i];
  });
  given.for_each_head(rule, [&](int64_t head) {
    given.for_each_channel(rule, [&](int, int channel) {
      const int64_t at = head * rule.key_width + channel;
      vectors.decay[at] = expf(rule.g[rule.channel_decay ? at : head]);
    });
  });
}

struct Direction {
  Heads values;  // v, or y's gradient
  Ends ends;
  void* result;  // y, or v's gradient; null if the sweep is only for its trace
  Trace trace;   // may be null
};

struct Job {
  Rule rule;
  Vectors vectors;
  Direction directions[2];
  int direction_count;
};

// The tokens that are in shared memory at one time.
template <int kKeys>
struct Window {
  static constexpr int kLength = 1024 / kKeys;

  float4 q[kLength][kKeys / 4], k[kLength][kKeys / 4], decay[kLength][kKeys / 4];
  float values[kLength][kCols], beta[kLength];
};

template <int kKeys>
class Sweep {
  static constexpr int kRows = kKeys / kLanes, kLength = Window<kKeys>::kLength;
  static constexpr int kHeld = kLength * kCols / kThreads;
  using Rows = float[kRows];

 public:
  __device__ __forceinline__ Sweep(const Job& job, const Direction& direction, int index)
      : job_(job),
        rule_(job.rule),
        direction_(direction),
        first_col_(index % tiles() * kCols),
        head_(index / tiles() % rule_.heads),
        number_(index / tiles() / rule_.heads),
        sequence_(rule_, number_) {}

  template <bool kReversed>
  __device__ __forceinline__ void run(Window<kKeys> (&windows)[2]) {
    const Ends& ends = direction_.ends;
    const int length = count_of(sequence_.tokens), count = ceil_div(length, kLength);
    const auto first_of = [&](int step) { return (kReversed ? count - 1 - step : step) * kLength; };
    if (count > 0) fetch(windows[0], first_of(0));
    if (ends.start) for_each_entry([&](float& value, int64_t at) { value = ends.start[at]; });
    for (int step = 0; step < count; ++step) {
      Window<kKeys>& window = windows[step % 2];
      land(window);
      if (step + 1 < count) fetch(windows[(step + 1) % 2], first_of(step + 1));
      const int first = first_of(step);
      if (step == 0 || (first + kReversed * kLength) % kChunkLength == 0) trace_state(first / kChunkLength);
      Outcome own{};
      repeat<kLength>([&](int i) {
        const int place = kReversed ? kLength - 1 - i : i;
        const Outcome outcome = kReversed ? step_back(window, place) : step_on(window, place);
        if (place == own_part()) own = outcome;
      });
      if (own_part() < min(kLength, length - first)) store(first + own_part(), own);
    }
    if (ends.finish) for_each_entry([&](float& value, int64_t at) { ends.finish[at] = value; });
  }

 private:
  __device__ __forceinline__ int tiles() const { return ceil_div(rule_.value_width, kCols); }
  static __device__ __forceinline__ int own_col() {
    return (threadIdx.x / kWarpSize * kPairs + own_lane() % kPairs) * 2;
  }
  static __device__ __forceinline__ int own_part() { return own_lane() / kPairs; }
  static __device__ __forceinline__ int row(int i) { return (i / 4 * kLanes + own_part()) * 4 + i % 4; }

  __device__ __forceinline__ int64_t token_index(int token) const {
    return rule_.token_index(sequence_.tokens.row, sequence_.tokens.begin + token);
  }

  __device__ __forceinline__ Outcome step_on(const Window<kKeys>& window, int place) {
    Rows q, k, decay;
    read(q, window.q[place]), read(k, window.k[place]), read(decay, window.decay[place]);
    Outcome outcome;
    float (&residuals)[2] = outcome.traced, (&outputs)[2] = outcome.results;
    repeat<2>([&](int c) {
      repeat<kRows>([&](int i) { state_[c][i] *= decay[i]; });
      residuals[c] = window.values[place][own_col() + c] - dot(k, state_[c]);
      add(state_[c], k, window.beta[place] * residuals[c]);
      outputs[c] = dot(q, state_[c]);
    });
    return outcome;
  }

  __device__ __forceinline__ Outcome step_back(const Window<kKeys>& window, int place) {
    Rows q, k, decay;
    read(q, window.q[place]), read(k, window.k[place]), read(decay, window.decay[place]);
    Outcome outcome;
    float (&grad_updates)[2] = outcome.traced, (&grad_v)[2] = outcome.results;
    repeat<2>([&](int c) {
      add(state_[c], q, window.values[place][own_col() + c]);
      grad_updates[c] = dot(k, state_[c]);
      grad_v[c] = window.beta[place] * grad_updates[c];
      add(state_[c], k, -grad_v[c]);
      repeat<kRows>([&](int i) { state_[c][i] *= decay[i]; });
    });
    return outcome;
  }

  static __device__ __forceinline__ void read(Rows& rows, const float4* vector) {
    repeat<kRows / 4>([&](int i) {
      const float4 four = vector[row(4 * i) / 4];
      repeat<4>([&](int e) { rows[4 * i + e] = (&four.x)[e]; });
    });
  }

  static __device__ __forceinline__ float dot(const Rows& a, const Rows& b) {
    float sums[2] = {};
    repeat<kRows>([&](int i) { sums[i % 2] += a[i] * b[i]; });
    return warp_sum<kWarpSize, kPairs>(sums[0] + sums[1]);
  }

  static __device__ __forceinline__ void add(Rows& sums, const Rows& terms, float factor) {
    repeat<kRows>([&](int i) { sums[i] += factor * terms[i]; });
  }

  __device__ __forceinline__ void store(int token, const Outcome& outcome) const {
    const int col = first_col_ + own_col();
    if (col >= rule_.value_width) return;
    const int64_t at = (token_index(token) * rule_.heads + head_) * rule_.value_width + col;
    repeat<2>([&](int c) {
      if (direction_.trace.tokens) direction_.trace.tokens[at + c] = outcome.traced[c];
      if (direction_.result) store_value(direction_.result, rule_.dtype, at + c, outcome.results[c]);
    });
  }

  // The vectors go straight to the window, and the values and beta wait in registers. A token past the sequence's end
  // has no key, no query and no decay.
  __device__ __forceinline__ void fetch(Window<kKeys>& window, int first) {
    const int last = count_of(sequence_.tokens) - 1, width = rule_.key_width;
    repeat<kLength * kKeys / 4 / kThreads>([&](int i) {
      const int place = (i * kThreads + threadIdx.x) / (kKeys / 4), four = threadIdx.x % (kKeys / 4);
      if (4 * four >= width || first + place > last) {
        window.q[place][four] = window.k[place][four] = {}, window.decay[place][four] = {1, 1, 1, 1};
        return;
      }
      const int64_t token = token_index(first + place), key = (token * rule_.key_heads + key_head_) * width + 4 * four;
      copy_async(shared_address(&window.q[place][four]), job_.vectors.q + key, true);
      copy_async(shared_address(&window.k[place][four]), job_.vectors.k + key, true);
      copy_async(shared_address(&window.decay[place][four]),
                 job_.vectors.decay + (token * rule_.heads + head_) * width + 4 * four, true);
    });
    const Heads& values = direction_.values;
    repeat<kHeld>([&](int i) {
      const int token = min(first + int(i * kWarps + threadIdx.x / kCols), last);
      const int col = min(first_col_ + int(threadIdx.x % kCols), rule_.value_width - 1);
      const int64_t at = values.index(sequence_.tokens.row, sequence_.tokens.begin + token, head_) + col;
      held_values_[i] = load_bits(static_cast<const char*>(values.data) + at * size_of(rule_.dtype), rule_.dtype);
    });
    held_beta_ = rule_.beta[token_index(min(first + int(threadIdx.x % kLength), last)) * rule_.heads + head_];
  }

  __device__ __forceinline__ void land(Window<kKeys>& window) const {
    repeat<kHeld>([&](int i) {
      window.values[i * kWarps + threadIdx.x / kCols][threadIdx.x % kCols] = value_of(held_values_[i], rule_.dtype);
    });
    if (threadIdx.x < kLength) window.beta[threadIdx.x] = held_beta_;
    wait_for_copies();
    __syncthreads();
  }

  __device__ __forceinline__ void trace_state(int chunk) const {
    const int col = first_col_ + own_col();
    if (!direction_.trace.states || col >= rule_.value_width) return;
    float* first = direction_.trace.states + rule_.state_index(sequence_.first_slot + chunk, head_);
    repeat<2 * kRows / 4>([&](int n) {
      const int c = n % 2, i = n / 2 * 4;
      const float4 four{state_[c][i], state_[c][i + 1], state_[c][i + 2], state_[c][i + 3]};
      if (row(i) < rule_.key_width) *reinterpret_cast<float4*>(first + (col + c) * rule_.key_width + row(i)) = four;
    });
  }

  template <class Function>
  __device__ __forceinline__ void for_each_entry(Function function) {
    const int col = first_col_ + own_col();
    if (col >= rule_.value_width) return;
    const int64_t first = rule_.state_index(number_, head_) + col;
    repeat<2 * kRows>([&](int n) {
      if (row(n / 2) < rule_.key_width) function(state_[n % 2][n / 2], first + row(n / 2) * rule_.value_width + n % 2);
    });
  }

  const Job& job_;
  const Rule& rule_;
  const Direction& direction_;
  const int first_col_, head_, number_, key_head_ = head_ / rule_.group();
  const Sequence sequence_;
  Rows state_[2] = {};
  uint32_t held_values_[kHeld];
  float held_beta_;
};

// Neither direction needs the other, so they run side by side.
template <int kKeys>
__global__ void __launch_bounds__(kThreads, 2) sweeps(const __grid_constant__ Job job) {
  __shared__ Window<kKeys> windows[2];
  follow_previous_kernel();
  const int direction = blockIdx.x % job.direction_count;
  Sweep<kKeys> sweep(job, job.directions[direction], blockIdx.x / job.direction_count);
  direction == 0 ? sweep.template run<false>(windows) : sweep.template run<true>(windows);
}

Vectors vectors_of(const Launcher& launch, const Rule& rule) {
  const Vectors vectors{KeyVectors::scratch(launch, rule),
                        launch.context.scratch<float>(token_count(rule) * rule.heads * rule.key_width)};
  launch(make_vectors, grid_of_vectors(rule), rule, vectors);
  return vectors;
}

void launch_sweeps(const Launcher& launch, const Job& job) {
  const Rule& rule = job.rule;
  const int64_t blocks = int64_t(job.direction_count) * rule.sequences * rule.heads * ceil_div(rule.value_width, kCols);
  launch(rule.key_width > kMostWidth / 2 ? sweeps<kMostWidth> : sweeps<kMostWidth / 2>, {blocks, kThreads}, job);
}

}  // namespace

void forward(const Launcher& launch, const Rule& rule, const Ends& states, void* y) {
  launch_sweeps(launch, {rule, vectors_of(launch, rule), {{rule.v, states, y}}, 1});
}

void backward(const Launcher& launch, const Rule& rule, const Backward& call) {
  const auto floats = [&](int64_t count) {
    return launch.context.scratch<float>(count * rule.heads * rule.value_width);
  };
  const auto new_trace = [&] { return Trace{floats(slot_count(rule) * rule.key_width), floats(token_count(rule))}; };
  const Direction on{rule.v, {call.first_state, nullptr}, nullptr, new_trace()};
  const Direction back{call.grad_y, {call.grad_last_state, call.gradients.first_state}, call.gradients.v, new_trace()};
  const Vectors vectors = vectors_of(launch, rule);
  launch_sweeps(launch, {rule, vectors, {on, back}, 2});
  find_gradients(launch, rule, call, vectors, on.trace, back.trace);
}

}  // namespace hk::delta::recurrent
