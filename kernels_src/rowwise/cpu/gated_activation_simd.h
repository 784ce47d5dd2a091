// The SIMD source of gated_activation.cpp.

#include "common/cpu/float16.h"
#include "common/cpu/for_each_vector.h"
#include "common/cpu/gate_simd.h"

// Calls body(formula, column, left) for each vector of a row. The usual activation gets a loop of its own.
template <class Body>
HK_INLINE void walk(const Gate& formula, int64_t width, Body body) {
  int64_t done = 0;
  if (formula.activation == Activation::kSilu) {
    for (; done + kLanes <= width; done += kLanes) body(Gate{Activation::kSilu}, done, kLanes);
  }
  for_each_vector(width - done, [&](int64_t column, int64_t left) HK_LAMBDA { body(formula, done + column, left); });
}

template <class T>
void forward_rows(Span span, const GatedActivation gated, T* out) {
  for (int64_t row = span.first; row < span.last; ++row) {
    const T *gate = row_of<T>(gated.gate, row), *up = row_of<T>(gated.up, row);
    walk(gated.formula, span.width, [&](const Gate& formula, int64_t column, int64_t left) HK_LAMBDA {
      const Floats active = activate(formula, load(gate + column, left)).value;
      store(out + row * span.width + column, active * multiplier(formula, load(up + column, left)).value, left);
    });
  }
}

template <class T>
void backward_rows(Span span, const GatedActivation gated, Strided grad_out, T* grad_gate, T* grad_up, int64_t stride) {
  for (int64_t row = span.first; row < span.last; ++row) {
    const T *gate = row_of<T>(gated.gate, row), *up = row_of<T>(gated.up, row), *given = row_of<T>(grad_out, row);
    walk(gated.formula, span.width, [&](const Gate& formula, int64_t column, int64_t left) HK_LAMBDA {
      const Curve active = activate(formula, load(gate + column, left));
      const Curve factor = multiplier(formula, load(up + column, left));
      const Floats grad = load(given + column, left);
      store(grad_gate + row * stride + column, grad * factor.value * active.slope, left);
      store(grad_up + row * stride + column, grad * active.value * factor.slope, left);
    });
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
