// The causal depthwise convolution, over pointers and sizes. cpu/ and cuda/ each implement it.
//
//   y[t] = activation(bias + the sum over k of weight[k] * x[t - (width - 1) + k])
//
// Every size is at least 1. Sums are in float32, and their order depends on the sizes and the device alone.
#pragma once

#include <cstdint>
#include <type_traits>

#include "boundaries.h"
#include "common/arithmetic.h"
#include "common/context.h"
#include "view.h"

namespace hk::ssm::conv {

// The kernels are compiled for filters of these two numbers of taps, the last for the present token. A narrower one
// lacks the first of them.
constexpr int kFewTaps = 4, kMostTaps = 8;
constexpr int64_t kMaxSize = 1 << 30;  // of each axis, so that an index along it fits an int

struct Conv {
  int batch, length, channels, width;
  bool silu;
  // These views may have strides of any size.
  View x;       // [batch, length, channels], with adjacent channels
  View weight;  // [channels, width]
  View bias;    // [channels], or absent
  Boundaries boundaries;

  HK_HOST_DEVICE int taps() const { return width <= kFewTaps ? kFewTaps : kMostTaps; }
  HK_HOST_DEVICE int first_tap() const { return taps() - width; }

  // Where a token starts in a result, which is dense and has the dtype of x.
  HK_HOST_DEVICE int64_t dense_index(int row, int token) const { return (int64_t{row} * length + token) * channels; }

  HK_HOST_DEVICE Span span_at(int row, int token) const { return boundaries.span_at(row, token, length); }

  // Empty if the row has no token.
  HK_HOST_DEVICE Span last_span(int row) const {
    const int64_t end = boundaries.data ? boundaries.at(row, boundaries.count - 1) : length;
    return end > 0 ? span_at(row, (end < length ? end : length) - 1) : Span{0, 0, false};
  }
};

// Calls function(taps) with their number as a constant.
template <class Function>
void with_taps(const Conv& conv, const Function& function) {
  conv.taps() == kFewTaps ? function(std::integral_constant<int, kFewTaps>{})
                          : function(std::integral_constant<int, kMostTaps>{});
}

// Each sequence starts from zeros.
void forward(Context& context, const Conv& conv, void* y);

// The latest inputs of each row, the oldest first.
struct State {
  View view;  // [batch, channels, slots], and written to
  int slots;  // at least width - 1
};

// Writes y for the first taps() tokens of each row's first sequence, which go on from the state. Then leaves the end of
// the row's last sequence in the state.
void resume(Context& context, const Conv& conv, const State& state, void* y);

// The parameters' gradients as terms for sum_parts: dense [count, channels * width + channels].
struct ParameterParts {
  float* data;
  int64_t count;
};

// grad_y is laid out as x may be.
ParameterParts backward(Context& context, const Conv& conv, const View& grad_y, void* grad_x);

// Where in a part the gradient of a tap is, with the bias as tap taps().
HK_HOST_DEVICE int64_t part_index(const Conv& conv, int64_t part, int64_t channel, int tap) {
  const int64_t channels = conv.channels, start = part * channels * (conv.width + 1);
  return start + (tap == conv.taps() ? channels * conv.width + channel : channel * conv.width + tap - conv.first_tap());
}

}  // namespace hk::ssm::conv
