// The phases of one head, and their gradients for one token.
#include "cpu/mimo/rows_simd.h"

inline Floats read_omega(const View& omega, const Sizes& s, int64_t batch, int64_t token, int64_t head, int64_t j) {
  Source source = row_of(omega, 3, batch, token, head);
  source.offset += j * source.step;
  float row[2 * kLine];
  read_row(row, source, std::min<int64_t>(kLanes, s.angles - j));
  return load(row);
}

inline Floats finite_or_zero(Floats x) { return abs(x) < INFINITY ? x : Floats{}; }

void head_phases(const Sizes& s, const View& omega, const float* dt, const float* start, const uint8_t* restarts,
                 float* phases, int64_t batch, int64_t head) {
  for (int64_t j = 0; j < s.angles; j += kLanes) {
    const int64_t count = s.angles - j;
    const Floats before = start ? load(start + (batch * s.heads + head) * s.angles + j, count) : Floats{};
    RunningPhase phase(restarts ? finite_or_zero(before) : before);
    for (int64_t token = 0; token < s.length; ++token) {
      const int64_t position = batch * s.length + token, index = position * s.heads + head;
      Floats rate = read_omega(omega, s, batch, token, head, j);
      float step = dt[index];
      if (restarts) {
        if (restarts[position]) phase = RunningPhase(Floats{});
        rate = rate == rate ? rate : Floats{};
        if (!std::isfinite(step)) step = 0;
      }
      store(phases + index * s.angles + j, phase.advance(rate, step), count);
    }
  }
}

void token_backward(const Sizes& s, const View& omega, const float* dt, const float* grad_turns, void* grad_omega,
                    float* grad_dt, int64_t batch, int64_t token) {
  for (int64_t head = 0; head < s.heads; ++head) {
    const int64_t index = (batch * s.length + token) * s.heads + head;
    Floats total = {};
    for (int64_t j = 0; j < s.angles; j += kLanes) {
      const int64_t count = std::min<int64_t>(kLanes, s.angles - j), offset = index * s.angles + j;
      const Floats rate = read_omega(omega, s, batch, token, head, j);
      const Floats grad = float(kPi) * load(grad_turns + offset, count), small = exp_of_negative(-2 * abs(rate));
      total = fma(grad, tanh(rate), total);
      float row[kLanes];
      store(row, dt[index] == 0 ? Floats{} : grad * dt[index] * 4 * small / ((1 + small) * (1 + small)));
      write_row(grad_omega, omega.dtype, offset, row, count);
    }
    grad_dt[index] = sum(total);
  }
}
