// The passes that make up a time-invariant scan. cpu/ and cuda/ each implement them.
//
// Time is cut into pieces. One piece of one sequence is a row, and the rows of a head run side by side, so a small
// batch fills vectors and tensor cores like a large one.
//
// The passes know no d. It becomes one more state for each channel, a copy of u, with a = 0, b = identity and c = d.
// The gradient of u is then the same sweep backwards in time, with b and c swapped.
#pragma once

#include "common/arithmetic.h"
#include "lti.h"

namespace hk::ssm {

constexpr int kLtiBlock = 8;  // the extended b and c are stored in square blocks of this size

// The sizes of the extended system. What lies between and beyond its states and channels is zero.
struct LtiLayout : LtiShape {
  int first_copy, used_states, padded_states, padded_channels;

  // Where [head, state, channel] lies in the extended b or c.
  HK_HOST_DEVICE int64_t map_index(int64_t head, int state, int channel) const {
    const int row = state % kLtiBlock, col = channel % kLtiBlock;
    return (head * padded_states + state - row) * padded_channels + (channel - col + row) * kLtiBlock + col;
  }
};

struct LtiSystem {
  float *a, *b, *c;  // a is [heads, padded_states]
};

struct LtiRow {
  int64_t sequence, order;  // `order` counts pieces in the direction of the sweep
  int64_t first_time;
  int steps;  // 0 for a row beyond the last, whose other fields are those of row 0
};

// A forward sweep multiplies by a before each step. A reverse sweep does so after it, so that what it carries from
// piece to piece is the gradient of the forward sweep's state there.
struct LtiSweep : LtiLayout {
  bool reverse;
  LtiSignal input;
  const float *a, *into, *out_of;  // extended; the last two map the input into the state, and that to the output
  const float* initial;
  int64_t piece_steps, pieces;
  const float* carries;  // [heads, batch, pieces, states]: the state after each piece, by order; null is zero

  HK_HOST_DEVICE int64_t rows() const { return pieces * batch; }

  HK_HOST_DEVICE LtiRow row(int64_t index) const {
    const bool exists = index < rows();
    if (!exists) index = 0;
    const int64_t piece = index / batch, begin = piece * piece_steps;
    const int64_t end = begin + piece_steps < steps ? begin + piece_steps : steps;
    return {index - piece * batch, reverse ? pieces - 1 - piece : piece, reverse ? end - 1 : begin,
            exists ? int(end - begin) : 0};
  }

  // The state that a row starts from; null is zero.
  HK_HOST_DEVICE const float* start_of(int64_t head, const LtiRow& row) const {
    const int64_t sequence = head * batch + row.sequence;
    if (row.steps == 0) return nullptr;
    if (row.order == 0) return initial ? initial + sequence * states : nullptr;
    return carries ? carries + (sequence * pieces + row.order - 1) * states : nullptr;
  }

  // Where a row's last state goes, if anywhere: see lti_sweep.
  HK_HOST_DEVICE float* end_of(int64_t head, const LtiRow& row, float* ends, bool every_piece) const {
    const int64_t sequence = head * batch + row.sequence;
    if (row.steps == 0) return nullptr;
    if (every_piece) return ends + (sequence * pieces + row.order) * states;
    return row.order == pieces - 1 ? ends + sequence * states : nullptr;
  }

  // Where a row starts in a signal, and how far apart its steps lie.
  HK_HOST_DEVICE static int64_t offset(const LtiSignal& signal, int64_t head, const LtiRow& row) {
    return row.first_time * signal.step_stride + head * signal.head_stride + row.sequence * signal.batch_stride;
  }
  HK_HOST_DEVICE int64_t stride(const LtiSignal& signal) const {
    return reverse ? -signal.step_stride : signal.step_stride;
  }

  HK_HOST_DEVICE LtiSignal dense(const void* data) const {
    return {data, heads * batch * channels, batch * channels, channels, 1};
  }
};

// Sums over some of the rows each.
struct LtiSums {
  int64_t parts;
  float* products;  // [parts, heads, padded_states, channels]
  float* grad_a;    // [parts, heads, padded_states]; from a forward sweep only

  static LtiSums allocate(Context& context, const LtiSweep& sweep, int64_t parts) {
    const int64_t lines = parts * sweep.heads * sweep.padded_states;
    float* memory = context.scratch<float>(lines * (sweep.channels + 1));
    return {parts, memory, sweep.reverse ? nullptr : memory + lines * sweep.channels};
  }
};

// How many rows, over all heads, keep the device busy.
int64_t lti_rows_wanted(Context& context);

void lti_extend(Context& context, const LtiInputs& inputs, const LtiLayout& layout, const LtiSystem& system);

// With `out`, writes that and the state after the whole sweep to `ends`. Without, `ends` is laid out like `carries`
// and gets each row's last state.
void lti_sweep(Context& context, const LtiSweep& sweep, void* out, float* ends);

// products[n, j] = the sum over time of state[n] * other.input[j], where `other` is the opposite sweep.
//
// The gradient of a comes from the derivative of the state within its piece, slope[t] = a * slope[t - 1] + s[t - 1].
// It is the sum of slope[t] * (c @ grad_y[t]), plus the last slope times what the reverse sweep starts that row from.
LtiSums lti_outer_sums(Context& context, const LtiSweep& sweep, const LtiSweep& other);

}  // namespace hk::ssm
