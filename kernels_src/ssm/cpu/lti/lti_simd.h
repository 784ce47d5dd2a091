// The SIMD source of lti.cpp. Rows are lanes, so every value of the system is a scalar to broadcast.

#include "cpu/lti/rows.h"

void extend_head(const LtiInputs& inputs, const LtiLayout& layout, const LtiSystem& system, int64_t head) {
  const int64_t channels = layout.channels;
  for (int n = 0; n < layout.padded_states; ++n) {
    const int64_t state = head * layout.states + n, copied = n - layout.first_copy;
    system.a[head * layout.padded_states + n] = n < layout.states ? inputs.a[state] : 0;
    for (int first = 0; first < channels; first += kLanes) {
      const int64_t count = std::min<int64_t>(channels - first, kLanes);
      Floats b{}, c{};
      if (n < layout.states) {
        b = load_as(inputs.b.dtype, inputs.b.data, state * channels + first, count);
        c = load_as(inputs.c.dtype, inputs.c.data, state * channels + first, count);
      } else if (copied >= 0 && copied < channels) {
        if (copied >= first && copied < first + count) b[copied - first] = 1;
        c = load_as(inputs.d.dtype, inputs.d.data, (head * channels + copied) * channels + first, count);
      }
      for (int i = 0; i < count; ++i) {
        system.b[layout.map_index(head, n, first + i)] = b[i];
        system.c[layout.map_index(head, n, first + i)] = c[i];
      }
    }
  }
}

HK_INLINE void add_scaled(Chunk& sums, float weight, const Chunk& terms) {
  HK_UNROLL
  for (int step = 0; step < kChunk; ++step) sums[step] = fma(splat(weight), terms[step], sums[step]);
}

HK_INLINE void assign(Chunk& to, const Chunk& from) {
  HK_UNROLL
  for (int step = 0; step < kChunk; ++step) to[step] = from[step];
}

HK_INLINE Floats dot(const Chunk& x, const Chunk& y) {
  Floats total = x[0] * y[0];
  HK_UNROLL
  for (int step = 1; step < kChunk; ++step) total = fma(x[step], y[step], total);
  return total;
}

// sums += the signal's channels, weighted by state n's row of the extended b or c.
HK_INLINE void project(Chunk& sums, const RowLanes& lanes, const float* map, int n, const Chunk* signal) {
  const float* weights = map + lanes.sweep.map_index(lanes.head, n, 0);
  for (unsigned i = 0; i < lanes.sweep.channels; ++i) {
    add_scaled(sums, weights[i / kLtiBlock * kLtiBlock * kLtiBlock + i % kLtiBlock], signal[i]);
  }
}

// Turns a chunk of state n's drive into its values. A row that has ended keeps its last.
HK_INLINE void recur(Chunk& values, Floats& carried, const RowLanes& lanes, int n, int first) {
  const LtiSweep& sweep = lanes.sweep;
  const Floats a = splat(sweep.a[lanes.head * sweep.padded_states + n]), left = lanes.steps - float(first);
  Floats state = carried;
  HK_UNROLL
  for (int step = 0; step < kChunk; ++step) {
    const Floats decay = step == 0 && first == 0 && sweep.reverse ? splat(1) : a;
    values[step] = state = left > float(step) ? fma(decay, state, values[step]) : state;
  }
  carried = state;
}

void sweep_lanes(const RowLanes& lanes, void* out, float* ends, Floats* state) {
  const LtiSweep& sweep = lanes.sweep;
  const int count = out ? sweep.used_states : sweep.first_copy;
  lanes.read_starts(state, count);
  for (int first = 0; first < lanes.longest; first += kChunk) {
    Chunk inputs[kLtiMaxChannels], outputs[kLtiMaxChannels], states[kLtiBlock];
    lanes.read(inputs, sweep.input, first);
    std::memset(outputs, 0, sweep.channels * sizeof(Chunk));
    for (int block = 0; block < count; block += kLtiBlock) {
      for (int i = 0; i < kLtiBlock; ++i) {
        Chunk values = {};
        project(values, lanes, sweep.into, block + i, inputs);
        recur(values, state[block + i], lanes, block + i, first);
        assign(states[i], values);
      }
      for (int j = 0; out && j < sweep.channels; ++j) {
        const float* weights = sweep.out_of + sweep.map_index(lanes.head, block, j);
        Chunk sums;
        assign(sums, outputs[j]);
        _Pragma("GCC unroll 1") for (int i = 0; i < kLtiBlock; ++i) add_scaled(sums, weights[i * kLtiBlock], states[i]);
        assign(outputs[j], sums);
      }
    }
    if (out) lanes.write(out, outputs, first);
  }
  const float* a = sweep.a + lanes.head * sweep.padded_states;
  for (int lane = 0; lane < kLanes; ++lane) {
    float* end = sweep.end_of(lanes.head, lanes.rows[lane], ends, !out);
    for (int n = 0; end && n < sweep.states; ++n) end[n] = sweep.reverse ? a[n] * state[n][lane] : state[n][lane];
  }
}

void sweep_group(const LtiSweep& sweep, int64_t head, int64_t group, void* out, float* ends, float* memory) {
  for (int64_t row = group * kGroupRows; row < (group + 1) * kGroupRows; row += kLanes) {
    sweep_lanes(RowLanes(sweep, head, row), out, ends, reinterpret_cast<Floats*>(memory));
  }
}

// A vector for each state, and in `products` for each of its channels.
struct Running {
  int count;
  Floats *state, *slope, *grad_a, *products;
};

void sum_lanes(const RowLanes& lanes, const RowLanes& opposite, const Running& running) {
  const LtiSweep& sweep = lanes.sweep;
  const int channels = sweep.channels, sloped = sweep.reverse ? 0 : sweep.states;
  lanes.read_starts(running.state, running.count);
  std::memset(running.slope, 0, sloped * sizeof(Floats));
  for (int first = 0; first < lanes.longest; first += kChunk) {
    Chunk inputs[kLtiMaxChannels], partners[kLtiMaxChannels];
    lanes.read(inputs, sweep.input, first);
    lanes.read(partners, opposite.sweep.input, first);
    for (int n = 0; n < running.count; ++n) {
      const Floats before = running.state[n];
      Chunk values = {};
      project(values, lanes, sweep.into, n, inputs);
      recur(values, running.state[n], lanes, n, first);
      for (int j = 0; j < channels; ++j) running.products[n * channels + j] += dot(values, partners[j]);
      if (n >= sloped) continue;

      Chunk slopes, pulls = {};
      HK_UNROLL
      for (int step = 0; step < kChunk; ++step) slopes[step] = step ? values[step - 1] : before;
      recur(slopes, running.slope[n], lanes, n, first);
      project(pulls, lanes, sweep.out_of, n, partners);
      running.grad_a[n] += dot(slopes, pulls);
    }
  }
  opposite.read_starts(running.state, running.count);
  for (int n = 0; n < sloped; ++n) running.grad_a[n] = fma(running.slope[n], running.state[n], running.grad_a[n]);
}

void sum_part(const LtiSweep& sweep, const LtiSweep& other, const LtiSums& sums, int64_t part, int64_t head,
              float* memory) {
  const int count = sweep.reverse ? sweep.states : sweep.first_copy + sweep.channels, channels = sweep.channels;
  Floats* vectors = reinterpret_cast<Floats*>(memory);
  const Running running{count, vectors, vectors + count, vectors + 2 * count, vectors + 3 * count};
  std::memset(vectors, 0, count * (channels + 3) * sizeof(Floats));
  for (int64_t group = part * kGroupRows; group < sweep.rows(); group += sums.parts * kGroupRows) {
    for (int64_t row = group; row < group + kGroupRows; row += kLanes) {
      sum_lanes(RowLanes(sweep, head, row), RowLanes(other, head, row), running);
    }
  }
  const int64_t line = (part * sweep.heads + head) * sweep.padded_states;
  for (int i = 0; i < count * channels; ++i) sums.products[line * channels + i] = sum(running.products[i]);
  for (int n = 0; sums.grad_a && n < count; ++n) sums.grad_a[line + n] = sum(running.grad_a[n]);
}
