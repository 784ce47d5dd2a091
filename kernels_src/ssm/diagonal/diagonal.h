// The scan s[t] = a * s[t - 1] + drive[t], over pointers and sizes.
//
// A value is one float, or two if complex. Sizes and strides count values, and every size is at least 1.
#pragma once

#include <cstdint>

#include "common/arithmetic.h"
#include "common/context.h"

namespace hk::ssm {

struct DiagonalScan {
  int64_t batch, steps, width;
  bool complex = false, reverse = false;

  const float* a;          // [batch / a_repeat, width]
  int64_t a_repeat;        // how many adjacent sequences share a row of a
  int64_t power = 1;       // a step multiplies by a to this power
  bool conjugate = false;  // and by its conjugate

  const float* drive;  // [batch, steps, width], with adjacent columns
  int64_t batch_stride, step_stride;
  const float* initial = nullptr;  // [batch, width]; null is zero
  float* out;                      // dense [batch, steps, width]; may be the drive itself

  // The gradient is a scan in the other direction by the conjugate of a, whose drive is the gradient of `states`.
  struct Backward {
    const float *states, *initial;  // of the forward scan
    float *grad_a, *grad_initial;   // both [batch, width]
  } backward = {};

  HK_HOST_DEVICE bool is_backward() const { return backward.states != nullptr; }
  HK_HOST_DEVICE int64_t time_of(int64_t step) const { return reverse ? steps - 1 - step : step; }
};

void diagonal_scan(Context& context, const DiagonalScan& scan);

// The rest is what cpu/ and cuda/ each implement.

// One pass over pieces of time, all at once. Pieces are counted in the direction of the scan. Without `out`, a pass
// starts all pieces but the first from zero, and writes their last states to `carries`. With it, it starts from those.
struct DiagonalPass : DiagonalScan {
  int64_t piece_steps, pieces;
  float* carries;  // [batch, pieces, width]; backward.grad_a is [pieces, batch, width] here

  // Where in `carries` a piece's last state starts.
  HK_HOST_DEVICE int64_t carry_index(int64_t sequence, int64_t piece) const {
    return (sequence * pieces + piece) * width;
  }
};

// At least 2, or all the steps.
int64_t diagonal_piece_steps(Context& context, const DiagonalScan& scan);

void diagonal_pass(Context& context, const DiagonalPass& pass);

struct Power {
  double real = 1, imag = 0;
};

// In double precision, because squaring doubles the error.
HK_HOST_DEVICE Power power_of(Power base, int64_t exponent) {
  const auto times = [](Power x, Power y) {
    return Power{x.real * y.real - x.imag * y.imag, x.real * y.imag + x.imag * y.real};
  };
  Power result;
  for (; exponent > 0; exponent /= 2, base = times(base, base)) {
    if (exponent % 2) result = times(result, base);
  }
  return result;
}

}  // namespace hk::ssm
