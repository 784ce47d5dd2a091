// The order of a time-invariant scan's passes, on any device.
#include <algorithm>
#include <bit>

#include "diagonal/diagonal.h"
#include "passes.h"
#include "sum_parts.h"

namespace hk::ssm {
namespace {

constexpr int64_t kRowsAtOnce = 16;  // of one head, in a tensor core or a vector
constexpr int64_t kFewestSteps = 32, kMostSteps = 1 << 16;

LtiLayout layout_of(const LtiShape& shape) {
  const int first_copy = round_up(shape.states, kLtiBlock), channels = round_up(shape.channels, kLtiBlock);
  const int used = first_copy + channels;
  return {shape, first_copy, used, round_up(used, 2 * kLtiBlock), int(std::bit_ceil(unsigned(channels)))};
}

int64_t piece_steps_of(Context& context, const LtiShape& shape) {
  const int64_t rows = std::max(ceil_div(lti_rows_wanted(context), shape.heads), kRowsAtOnce);
  const int64_t steps = ceil_div(shape.steps, ceil_div(rows, shape.batch));
  return std::clamp(round_up(steps, kLtiBlock), kFewestSteps, kMostSteps);
}

LtiSweep forward_sweep(Context& context, const LtiInputs& inputs) {
  const LtiLayout layout = layout_of(inputs.shape);
  const int64_t states = layout.heads * layout.padded_states, map = states * layout.padded_channels;
  float* memory = context.scratch<float>(states + 2 * map);
  const LtiSystem system{memory, memory + states, memory + states + map};
  lti_extend(context, inputs, layout, system);
  const int64_t steps = piece_steps_of(context, layout);
  return {layout, false, inputs.u, system.a, system.b, system.c, inputs.initial, steps, ceil_div(layout.steps, steps),
          nullptr};
}

// Runs the pieces from zero, and joins their last states by a scan with one step a piece. Only the last piece in time
// can be short: a forward sweep never starts from its end, and a reverse sweep carries nothing into it.
void find_carries(Context& context, LtiSweep& sweep, const float* a) {
  if (sweep.pieces == 1) return;
  float* carries = context.scratch<float>(sweep.heads * sweep.rows() * sweep.states);
  lti_sweep(context, sweep, nullptr, carries);
  diagonal_scan(context, {.batch = sweep.heads * sweep.batch,
                          .steps = sweep.pieces,
                          .width = sweep.states,
                          .a = a,
                          .a_repeat = sweep.batch,
                          .power = sweep.piece_steps,
                          .drive = carries,
                          .batch_stride = sweep.pieces * sweep.states,
                          .step_stride = sweep.states,
                          .out = carries});
  sweep.carries = carries;
}

}  // namespace

void lti_scan(Context& context, const LtiInputs& inputs, void* y, float* last_state) {
  LtiSweep sweep = forward_sweep(context, inputs);
  find_carries(context, sweep, inputs.a);
  lti_sweep(context, sweep, y, last_state);
}

void lti_scan_backward(Context& context, const LtiInputs& inputs, const LtiSignal& grad_y, const float* grad_last_state,
                       const LtiGrads& grads) {
  LtiSweep forward = forward_sweep(context, inputs), reverse = forward;
  reverse.reverse = true;
  reverse.input = grad_y;
  reverse.initial = grad_last_state;
  std::swap(reverse.into, reverse.out_of);
  find_carries(context, reverse, inputs.a);
  lti_sweep(context, reverse, grads.u, grads.initial);
  if (!grads.a) return;

  const int64_t heads = forward.heads, states = forward.states, channels = forward.channels;
  const auto sum_rows = [&](const LtiSums& sums, int64_t first, int64_t count, void* out, Dtype dtype) {
    const float* data = sums.products + first * channels;
    sum_parts(context, {data, sums.parts, heads, forward.padded_states * channels, count * channels}, out, dtype);
  };
  sum_rows(lti_outer_sums(context, reverse, forward), 0, states, grads.b, inputs.b.dtype);
  find_carries(context, forward, inputs.a);
  const LtiSums sums = lti_outer_sums(context, forward, reverse);
  sum_rows(sums, 0, states, grads.c, inputs.c.dtype);
  sum_rows(sums, forward.first_copy, channels, grads.d, inputs.d.dtype);
  sum_parts(context, {sums.grad_a, sums.parts, heads, forward.padded_states, states}, grads.a, Dtype::kFloat32);
}

}  // namespace hk::ssm
