// The SIMD source of gated_activation.cpp.

#include "common/cpu/float16.h"
#include "common/cpu/gate_simd.h"

template <class T>
void forward_rows(Span span, const GatedActivation gated, T* out) {
  for (int64_t row = span.first; row < span.last; ++row) {
    const T *gate = row_of<T>(gated.gate, row), *up = row_of<T>(gated.up, row);
    for (int64_t column = 0, left = span.width; left > 0; column += kLanes, left -= kLanes) {
      const Floats active = activate(gated.formula, load(gate + column, left)).value;
      store(out + row * span.width + column, active * multiplier(gated.formula, load(up + column, left)).value, left);
    }
  }
}

template <class T>
void backward_rows(Span span, const GatedActivation gated, Strided grad_out, T* grad_gate, T* grad_up, int64_t stride) {
  for (int64_t row = span.first; row < span.last; ++row) {
    const T *gate = row_of<T>(gated.gate, row), *up = row_of<T>(gated.up, row), *given = row_of<T>(grad_out, row);
    for (int64_t column = 0, left = span.width; left > 0; column += kLanes, left -= kLanes) {
      const Curve active = activate(gated.formula, load(gate + column, left));
      const Curve factor = multiplier(gated.formula, load(up + column, left));
      const Floats grad = load(given + column, left);
      store(grad_gate + row * stride + column, grad * factor.value * active.slope, left);
      store(grad_up + row * stride + column, grad * active.value * factor.slope, left);
    }
  }
}

void forward(Span span, const GatedActivation& gated, void* out) {
  with_type(gated.rows.dtype, [&]<class T>(T) { forward_rows(span, gated, static_cast<T*>(out)); });
}

void backward(Span span, const GatedActivation& gated, Strided grad_out, void* grad_gate, void* grad_up,
              int64_t stride) {
  with_type(gated.rows.dtype, [&]<class T>(T) {
    backward_rows(span, gated, grad_out, static_cast<T*>(grad_gate), static_cast<T*>(grad_up), stride);
  });
}
