// The tokens that go on from a state, and the state's update: all of a decode step. A thread takes a channel of a row.
#include "common/cuda/launch.cuh"
#include "filter.cuh"

namespace hk::ssm::conv {
namespace {

constexpr int kThreads = 128;
using Value = Channels<float, false>;

template <int kTaps>
__global__ void __launch_bounds__(kThreads) resume_kernel(Conv conv, State state, void* y) {
  constexpr int kHistory = kTaps - 1;
  const unsigned strips = ceil_div(conv.channels, kThreads);
  const int row = blockIdx.x / strips, channel = blockIdx.x % strips * kThreads + threadIdx.x;
  follow_previous_kernel();
  if (channel >= conv.channels) return;

  // The tokens before the row's are in the state. One that is not wanted is zero, and a weight is read instead.
  const View& slots = state.view;
  const int64_t in_state = row * slots.strides[0] + channel * slots.strides[1];
  const int64_t in_x = row * conv.x.strides[0] + channel;
  const auto input = [&](int token, bool wanted) {
    const bool past = token < 0;
    const void* data = !wanted ? conv.weight.data : past ? slots.data : conv.x.data;
    const Dtype dtype = !wanted ? conv.weight.dtype : past ? slots.dtype : conv.x.dtype;
    const int64_t at = past ? in_state + (state.slots + token) * slots.strides[2] : in_x + token * conv.x.strides[1];
    const float value = load_value(data, dtype, wanted ? at : 0);
    return wanted ? value : 0;
  };

  const Span first = conv.span_at(row, 0), last = conv.last_span(row);
  const int tokens = first.used ? first.end : 0;
  const Filter<Value, kTaps> filter(conv, channel);
  float inputs[kHistory + kTaps];
#pragma unroll
  for (int t = -kHistory; t < kTaps; ++t) inputs[kHistory + t] = input(t, t > -conv.width && t < tokens);

  // Values move to lower slots, so none is overwritten before it is read.
  for (int start = 0; start < state.slots && last.used; start += kTaps) {
    float kept[kTaps];
#pragma unroll
    for (int i = 0; i < kTaps; ++i) {
      const int t = last.end - state.slots + start + i;
      kept[i] = input(t, t < last.end && (last.begin == 0 || t >= last.begin));
    }
#pragma unroll
    for (int i = 0; i < kTaps; ++i) {
      if (start + i >= state.slots) break;
      store_value(const_cast<void*>(slots.data), slots.dtype, in_state + (start + i) * slots.strides[2], kept[i]);
    }
  }

  Window<Value, kTaps> window;
#pragma unroll
  for (int t = -kHistory; t < kTaps; ++t) {
    if (t >= tokens) break;
    window.push({{inputs[kHistory + t]}});
    if (t < 0) continue;
    store_value(y, conv.x.dtype, conv.dense_index(row, t) + channel, activate(filter.apply(window), conv.silu)[0]);
  }
}

}  // namespace

void resume(Context& context, const Conv& conv, const State& state, void* y) {
  const Launcher launch(context);
  const int64_t blocks = int64_t{conv.batch} * ceil_div(conv.channels, kThreads);
  with_taps(conv, [&](auto taps) { launch(resume_kernel<decltype(taps)::value>, {blocks, kThreads}, conv, state, y); });
}

}  // namespace hk::ssm::conv
