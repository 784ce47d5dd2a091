// The SIMD source of conv.cpp. The lanes are adjacent channels.
#include "common/cpu/float16.h"
#include "common/cpu/vector_math.h"

// Stands in for a row that a tap must not see. Its bits are zero in every dtype.
template <class T>
constexpr T kZeros[kStrip] = {};

// Calls body(channel, lanes) for each vector. The loop over whole ones is then free of the code for a part of one.
template <class Body>
HK_INLINE void for_each_vector(int count, const Body& body) {
  int channel = 0;
  for (; channel + kLanes <= count; channel += kLanes) body(channel, kLanes);
  if (channel < count) body(channel, count - channel);
}

// The compiler turns the loop into shuffles if it knows the steps, and filters and states mostly have kFewTaps columns.
template <class T>
HK_INLINE void copy_strided(T* __restrict to, int64_t to_step, const T* __restrict from, int64_t from_step, int count) {
  if (to_step == 1 && from_step == kFewTaps) {
    for (int i = 0; i < count; ++i) std::memcpy(to + i, from + int64_t{i} * kFewTaps, sizeof(T));
  } else {
#pragma GCC unroll 8
    for (int i = 0; i < count; ++i) to[i * to_step] = from[i * from_step];
  }
}

// A value for each channel of a strip.
struct Strip {
  alignas(64) float values[kStrip];

  HK_INLINE Floats operator[](int channel) const { return load(values + channel); }
  HK_INLINE void set(int channel, Floats vector) { store(values + channel, vector); }

  // Values that lie apart pass through a whole row, since a vector loaded right after its lanes were stored must wait.
  [[gnu::noinline]] void read(const View& view, int64_t offset, int64_t step, int count) {
    with_type(view.dtype, [&](auto type) {
      decltype(type) row[kStrip];
      const auto* from = static_cast<const decltype(type)*>(view.data) + offset;
      if (step != 1) {
        copy_strided(row, 1, from, step, count);
        from = row;
      }
      for (int c = 0; c < count; c += kLanes) set(c, load(from + c, count - c));
    });
  }

  [[gnu::noinline]] void write(const View& view, int64_t offset, int64_t step, int count) const {
    with_type(view.dtype, [&](auto type) {
      decltype(type) row[kStrip];
      for (int c = 0; c < count; c += kLanes) store(row + c, (*this)[c]);
      copy_strided(static_cast<decltype(type)*>(const_cast<void*>(view.data)) + offset, step, row, 1, count);
    });
  }
};

template <int kTaps>
struct Filter {
  Strip taps[kTaps] = {}, bias = {};

  Filter(const Conv& conv, const Tile& tile) {
    const int64_t* strides = conv.weight.strides;
    for (int k = 0; k < conv.width; ++k) {
      taps[conv.first_tap() + k].read(conv.weight, tile.channel * strides[0] + k * strides[1], strides[0], tile.count);
    }
    if (conv.bias.data) bias.read(conv.bias, tile.channel * conv.bias.strides[0], conv.bias.strides[0], tile.count);
  }

  // Before the activation.
  HK_INLINE Floats apply(const Floats (&window)[kTaps], int channel) const {
    Floats sum = bias[channel];
    HK_UNROLL
    for (int k = 0; k < kTaps; ++k) sum = fma(taps[k][channel], window[k], sum);
    return sum;
  }
};

inline int64_t offset_of(const View& view, const Tile& tile, int token) {
  return tile.row * view.strides[0] + token * view.strides[1] + tile.channel;
}

template <class T>
T* dense_row(void* result, const Conv& conv, const Tile& tile, int token) {
  return static_cast<T*>(result) + conv.dense_index(tile.row, token) + tile.channel;
}

// The hardware doesn't foresee the jump from a strip's row to the next. The address may be anywhere.
template <class T>
HK_INLINE void prefetch(const T* data, int64_t stride) {
  constexpr int kTokensAhead = 2;
  __builtin_prefetch(
      reinterpret_cast<const void*>(reinterpret_cast<uintptr_t>(data) + kTokensAhead * stride * sizeof(T)));
}

// The strip's inputs under each tap.
template <class T, int kTaps>
struct Window {
  const T* rows[kTaps];
  int64_t stride = 0;

  HK_INLINE void read(Floats (&values)[kTaps], int channel, int lanes) const {
    HK_UNROLL
    for (int k = 0; k < kTaps; ++k) values[k] = load(rows[k] + channel, lanes);
    prefetch(rows[kTaps - 1] + channel, stride);
  }
};

template <class T, int kTaps>
HK_INLINE Window<T, kTaps> window_at(const Conv& conv, const Tile& tile, const Span& span, int token) {
  Window<T, kTaps> window{{}, conv.x.strides[1]};
  for (int k = 0, t = token - (kTaps - 1); k < kTaps; ++k, ++t) {
    const bool seen = k >= conv.first_tap() && t >= span.begin && t < span.end;
    window.rows[k] = seen ? static_cast<const T*>(conv.x.data) + offset_of(conv.x, tile, t) : kZeros<T>;
  }
  return window;
}

template <class T, class Result, int kTaps>
HK_INLINE void filter_row(Result* y, const Filter<kTaps>& filter, const Window<T, kTaps> window, int count, bool silu) {
  for_each_vector(count, [&](int c, int lanes) HK_LAMBDA {
    Floats values[kTaps];
    window.read(values, c, lanes);
    const Floats sum = filter.apply(values, c);
    store(y + c, silu ? sum * sigmoid(sum) : sum, lanes);
  });
}

// Calls body(span, first, last) for each sequence's part of the tile, and zeroes the result at unused tokens.
template <class T, class Body>
HK_INLINE void for_each_span(const Conv& conv, const Tile& tile, void* result, const Body& body) {
  for (int first = tile.first, last; first < tile.last; first = last) {
    const Span span = conv.span_at(tile.row, first);
    last = std::min(span.end, tile.last);
    if (span.used) {
      body(span, first, last);
    } else {
      for (int t = first; t < last; ++t) std::fill_n(dense_row<T>(result, conv, tile, t), tile.count, T{});
    }
  }
}

template <int kTaps>
void forward_tile(const Conv& conv, const Tile& tile, void* y) {
  const Filter<kTaps> filter(conv, tile);
  with_type(conv.x.dtype, [&](auto type) {
    using T = decltype(type);
    for_each_span<T>(conv, tile, y, [&](const Span& span, int first, int last) {
      for (int t = first; t < last; ++t) {
        filter_row(dense_row<T>(y, conv, tile, t), filter, window_at<T, kTaps>(conv, tile, span, t), tile.count,
                   conv.silu);
      }
    });
  });
}

template <int kTaps>
void resume_tile(const Conv& conv, const State& state, const Tile& tile, void* y) {
  constexpr int kHistory = kTaps - 1;
  const int64_t* strides = state.view.strides;
  const auto slot_offset = [&](int slot) {
    return tile.row * strides[0] + tile.channel * strides[1] + slot * strides[2];
  };
  // The tokens before the row's are in the state.
  const auto read = [&](Strip& strip, int token) {
    token < 0 ? strip.read(state.view, slot_offset(state.slots + token), strides[1], tile.count)
              : strip.read(conv.x, offset_of(conv.x, tile, token), 1, tile.count);
  };

  const Span first = conv.span_at(tile.row, 0);
  const int tokens = first.used ? std::min(first.end, kTaps) : 0;
  const Filter<kTaps> filter(conv, tile);
  Strip inputs[kHistory + kTaps];
  for (int t = 1 - conv.width; t < tokens; ++t) read(inputs[kHistory + t], t);
  for (int t = 0; t < tokens; ++t) {
    Window<float, kTaps> window;
    for (int k = 0; k < kTaps; ++k) window.rows[k] = k < conv.first_tap() ? kZeros<float> : inputs[t + k].values;
    with_type(conv.x.dtype, [&](auto type) {
      filter_row(dense_row<decltype(type)>(y, conv, tile, t), filter, window, tile.count, conv.silu);
    });
  }

  const Span last = conv.last_span(tile.row);
  for (int slot = 0; slot < state.slots && last.used; ++slot) {
    const int t = last.end - state.slots + slot;
    const bool forgotten = last.begin > 0 && t < last.begin, at_hand = !forgotten && t > -conv.width && t < tokens;
    Strip other = {};
    if (!forgotten && !at_hand) read(other, t);
    (at_hand ? inputs[kHistory + t] : other).write(state.view, slot_offset(slot), strides[1], tile.count);
  }
}

// The gradient before the activation, and its terms of the parameters' gradients if `sums` is given.
template <class T, int kTaps>
HK_INLINE void through_activation(Strip& grad, Strip* sums, const T* grad_y, int64_t stride,
                                  const Filter<kTaps>& filter, const Window<T, kTaps> window, int count, bool silu) {
  for_each_vector(count, [&](int c, int lanes) HK_LAMBDA {
    Floats values[kTaps], value = load(grad_y + c, lanes);
    window.read(values, c, lanes);
    if (silu) {
      const Floats sum = filter.apply(values, c), gate = sigmoid(sum);
      value *= gate * fma(sum, 1 - gate, splat(1));
    }
    grad.set(c, value);
    prefetch(grad_y + c, stride);
    if (!sums) return;
    HK_UNROLL
    for (int k = 0; k < kTaps; ++k) sums[k].set(c, fma(value, values[k], sums[k][c]));
    sums[kTaps].set(c, sums[kTaps][c] + value);
  });
}

template <int kTaps>
void backward_tile(const Conv& conv, const View& grad_y, const Tile& tile, void* grad_x, float* parts) {
  constexpr int kHistory = kTaps - 1;
  const Filter<kTaps> filter(conv, tile);
  const int count = tile.count;
  Strip sums[kTaps + 1] = {}, grads[kTaps];  // the latter of the latest tokens, in a ring
  with_type(conv.x.dtype, [&](auto type) {
    using T = decltype(type);
    for_each_span<T>(conv, tile, grad_x, [&](const Span& span, int first, int last) {
      // An input's gradient is complete kHistory tokens later.
      for (int t = first; t < last + kHistory; ++t) {
        if (t < span.end) {
          const T* incoming = static_cast<const T*>(grad_y.data) + offset_of(grad_y, tile, t);
          const Window<T, kTaps> window = window_at<T, kTaps>(conv, tile, span, t);
          through_activation(grads[t % kTaps], t < last ? sums : nullptr, incoming, grad_y.strides[1], filter, window,
                             count, conv.silu);
        }
        if (t - kHistory < first) continue;
        Window<float, kTaps> later;
        for (int k = 0; k < kTaps; ++k) {
          later.rows[k] = k >= conv.first_tap() && t - k < span.end ? grads[(t - k) % kTaps].values : kZeros<float>;
        }
        T* out = dense_row<T>(grad_x, conv, tile, t - kHistory);
        for_each_vector(count, [&](int c, int lanes) HK_LAMBDA {
          Floats total{};
          HK_UNROLL
          for (int k = 0; k < kTaps; ++k) total = fma(filter.taps[k][c], load(later.rows[k] + c), total);
          store(out + c, total, lanes);
        });
      }
    });
  });
  for (int k = conv.first_tap(); k <= kTaps; ++k) {
    const int64_t offset = part_index(conv, tile.part, tile.channel, k);
    sums[k].write({parts, Dtype::kFloat32, {}}, offset, k == kTaps ? 1 : conv.width, count);
  }
}
