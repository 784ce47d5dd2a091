// One token of one head.
#include "cpu/mimo/head_simd.h"

// state = decay * state + the sum of outer(v, k) over `terms` ranks, and o_r = state @ q_r.
// The ranks of the token before, if it has a share, follow this token's.
template <int kRank>
[[gnu::noinline]] void update_state(float* state, const Sizes& s, const StepBlock& block, float decay, int terms) {
  const int64_t states = s.states, length = block.k.length;
  const float *k = block.keys(0), *q = block.q(0);
  for (int64_t p = 0; p < s.width; ++p, state += states) {
    Floats sums[kRank] = {};
    float v[2 * kRank];
    for (int r = 0; r < terms; ++r) v[r] = block.writes(0, r)[p];
    for (int64_t n = 0; n < states; n += kLanes) {
      Floats value = decay * load(state + n, states - n);
      HK_UNROLL
      for (int r = 0; r < kRank; ++r) value = fma(splat(v[r]), load(k + r * length + n), value);
      if (terms > kRank) {
        HK_UNROLL
        for (int r = kRank; r < 2 * kRank; ++r) value = fma(splat(v[r]), load(k + r * length + n), value);
      }
      store(state + n, value, states - n);
      HK_UNROLL
      for (int r = 0; r < kRank; ++r) sums[r] = fma(value, load(q + r * length + n), sums[r]);
    }
    HK_UNROLL
    for (int r = 0; r < kRank; ++r) block.o(0, r)[p] = sum(sums[r]);
  }
}

inline void advance_phase(const Step& step, const StepBlock& block, float* phase, const Source& omega, float dt) {
  const int64_t angles = step.sizes.angles;
  float* rates = block.cos(0);
  read_row(rates, omega, angles);
  for (int64_t j = 0; j < angles; j += kLanes) {
    store(phase + j, RunningPhase(load(phase + j, angles - j)).advance(load(rates + j), dt), angles - j);
  }
  cos_and_sin(block.cos(0), block.sin(0), phase, angles);
}

void step_head(const Step& step, const StepState& carried, const StepBlock& block, void* y, int64_t batch,
               int64_t head) {
  const Sizes& s = step.sizes;
  const int64_t unit = batch * s.heads + head, group = head / (s.heads / s.groups);
  const int64_t width = block.v.length, values = block.v.token_stride;
  const auto scalar = [&](const View& view) { return read_one(row_of(view, 2, batch, head)); };
  const auto k_prev = [&](int64_t r) { return ((batch * s.rank + r) * s.heads + head) * s.states; };
  const float dt = scalar(step.dt), decay = std::exp(scalar(step.log_decay));

  read_weights(block.weights, step, s, head);
  if (s.angles > 0) advance_phase(step, block, carried.phase + unit * s.angles, row_of(step.omega, 2, batch, head), dt);
  for (int64_t r = 0; r < s.rank; ++r) {
    read_row(block.k(0, r), row_of(step.b, 3, batch, r, group), s.states);
    read_row(block.q(0, r), row_of(step.c, 3, batch, r, group), s.states);
  }
  bias_and_turn(block, 0, s.rank, Pairs(s, step.pairing));
  std::copy_n(block.k(0), block.k.token_stride, block.keys(0));

  float now = dt;
  if (step.trap.data) {
    const Floats trap = splat(scalar(step.trap));
    now = sigmoid(trap)[0] * dt;
    read_row(block.x(0), {carried.x_prev, Dtype::kFloat32, unit * s.width}, s.width);
    project(block.writes(1), block.x(0), block.weights, s.rank, width);
    scale_row(block.writes(1), values, sigmoid(-trap)[0] * dt * decay);
    for (int64_t r = 0; r < s.rank; ++r)
      read_row(block.keys(1, r), {carried.k_prev, Dtype::kFloat32, k_prev(r)}, s.states);
  }
  read_row(block.x(0), row_of(step.x, 2, batch, head), s.width);
  project(block.v(0), block.x(0), block.weights, s.rank, width);
  std::copy_n(block.v(0), values, block.writes(0));
  scale_row(block.writes(0), values, now);

  std::fill_n(block.o(0), values, 0.f);
  with_rank(s.rank, [&](auto rank) {
    update_state<rank()>(carried.state + unit * s.width * s.states, s, block, decay, rank() * (step.trap.data ? 2 : 1));
  });
  add_row(block.o(0), block.v(0), values, *block.weights.skip);
  read_row(block.z(0), row_of(step.z, 2, batch, head), s.width);
  const Output output{s.rank, width, step.norm_w.data ? s.width : 0, step.z.data != nullptr};
  output.forward(block.y(0), block.o(0), block.z(0), block.weights);
  write_row(y, step.x.dtype, unit * s.width, block.y(0), s.width);

  if (!carried.k_prev) return;
  for (int64_t r = 0; r < s.rank; ++r) std::copy_n(block.k(0, r), s.states, carried.k_prev + k_prev(r));
  std::copy_n(block.x(0), s.width, carried.x_prev + unit * s.width);
}
