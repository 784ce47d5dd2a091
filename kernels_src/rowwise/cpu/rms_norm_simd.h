// The SIMD source of rms_norm.cpp. A lane beyond a group's end reads as zero, and adds nothing to a sum.

#include "common/cpu/float16.h"
#include "common/cpu/for_each_vector.h"
#include "common/cpu/gate_simd.h"

// What a gate's values multiply by.
HK_INLINE Curve opening(const RmsNorm& norm, Floats gate) {
  if (norm.by_silu()) return swish(gate, gate, splat(1));
  const Floats value = sigmoid(gate);
  return {value, value * (1 - value)};
}

template <class T>
void normalize_rows(Span span, const RmsNorm norm, const float* gains, const Residual residual, float* values, T* out) {
  const int64_t width = span.width / norm.groups;
  const bool before = norm.gated_before(), after = norm.gating != NormGate::kNone && !before;
  for (int64_t group = span.first * norm.groups; group < span.last * norm.groups; ++group) {
    const int64_t row = group / norm.groups, first = group % norm.groups * width;
    const T* x = row_of<T>(norm.x, row) + first;
    const auto open = [&](int64_t column, int64_t left) HK_LAMBDA {
      return opening(norm, load(row_of<T>(norm.gate, row) + first + column, left)).value;
    };
    Floats squares = {};
    for_each_vector(width, [&](int64_t column, int64_t left) HK_LAMBDA {
      Floats value = load(x + column, left);
      if (before) value *= open(column, left);
      if (residual.sum) {
        T* sum = static_cast<T*>(residual.sum) + group * width + column;
        store(sum, fma(value, splat(residual.scale), load(row_of<T>(residual.rows, row) + first + column, left)), left);
        value = load(sum, left);
      }
      store(values + column, value);
      squares = fma(value, value, squares);
    });
    const float scale = 1 / std::sqrt(sum(squares) / width + norm.eps);
    for_each_vector(width, [&](int64_t column, int64_t left) HK_LAMBDA {
      const Floats normed = load(values + column) * scale * load(gains + first + column);
      store(out + group * width + column, after ? normed * open(column, left) : normed, left);
    });
  }
}

// With v the value that is normalised and g the gradient of v * scale, the gradient of v is
// scale * (g - v * scale^2 * mean(g * v)). The weight's gradient is added to `part`, unless that is null.
template <class T>
void differentiate_rows(Span span, const RmsNorm norm, const float* gains, Strided grad_out, Strided grad_sum,
                        const RmsNormGrads grads, float* part) {
  const int64_t width = span.width / norm.groups;
  const bool gated = norm.gating != NormGate::kNone, before = norm.gated_before(), after = gated && !before;
  for (int64_t group = span.first * norm.groups; group < span.last * norm.groups; ++group) {
    const int64_t row = group / norm.groups, first = group % norm.groups * width;
    const auto read = [&](const Strided& rows, int64_t column, int64_t left)
                          HK_LAMBDA { return load(row_of<T>(rows, row) + first + column, left); };
    const auto open_at = [&](int64_t column, int64_t left) HK_LAMBDA {
      return gated ? opening(norm, read(norm.gate, column, left)) : Curve{splat(1), Floats{}};
    };
    Floats squares = {}, products = {};
    for_each_vector(width, [&](int64_t column, int64_t left) HK_LAMBDA {
      const Floats x = read(norm.x, column, left), opened = x * open_at(column, left).value,
                   value = before ? opened : x;
      squares = fma(value, value, squares);
      products = fma(read(grad_out, column, left) * load(gains + first + column, left), opened, products);
    });
    const float scale = 1 / std::sqrt(sum(squares) / width + norm.eps), slope = sum(products) / width * scale;
    for_each_vector(width, [&](int64_t column, int64_t left) HK_LAMBDA {
      const Floats x = read(norm.x, column, left), given = read(grad_out, column, left);
      const Curve open = open_at(column, left);
      const Floats gain = load(gains + first + column), grad = after ? given * open.value : given;
      const Floats normal = (before ? x * open.value : x) * scale, grad_value = scale * (grad * gain - normal * slope);
      const int64_t place = group * width + column;
      Floats grad_x = before ? grad_value * open.value : grad_value;
      if (grad_sum.data) grad_x += read(grad_sum, column, left);
      store(static_cast<T*>(grads.x) + place, grad_x, left);
      if (gated) {
        store(static_cast<T*>(grads.gate) + place, open.slope * (before ? grad_value * x : given * gain * normal),
              left);
      }
      if (part) store(part + first + column, fma(grad, normal, load(part + first + column, left)), left);
    });
  }
}

void normalize(Span span, const RmsNorm& norm, const float* gains, const Residual& residual, float* values, void* out) {
  with_type(norm.rows.dtype,
            [&]<class T>(T) { normalize_rows(span, norm, gains, residual, values, static_cast<T*>(out)); });
}

void differentiate(Span span, const RmsNorm& norm, const float* gains, Strided grad_out, Strided grad_sum,
                   const RmsNormGrads& grads, float* part) {
  with_type(norm.rows.dtype,
            [&]<class T>(T) { differentiate_rows<T>(span, norm, gains, grad_out, grad_sum, grads, part); });
}
