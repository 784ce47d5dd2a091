// The SIMD source of layer_norm.cpp. Weights, biases and their sums are padded rows of floats.

#include "cpu/row_simd.h"

// Deviations are taken from a first mean, and their own mean corrects it. So a large offset cancels before anything is
// squared, and a constant row comes out as exactly zero.
template <class T>
HK_INLINE Moments moments_of(const Row& row, int64_t sample, const T* x, const T* out, float per_column, float eps) {
  const auto add = [&](auto place, Floats* sums) HK_LAMBDA { sums[0] += place.within(place.read(x), 0); };
  const float center = row.head(sample).sums<1>(add)[0] * (1.f / sample);
  const auto [deviations, squares] = row.sums<2>([&](auto place, Floats* sums) HK_LAMBDA {
    const Floats deviation = place.within(place.read(x) - center, 0);
    sums[0] += deviation;
    sums[1] = fma(deviation, deviation, sums[1]);
    __builtin_prefetch(out + place.column);
  });
  const float shift = deviations * per_column, variance = squares * per_column - shift * shift;
  return {center + shift, 1 / std::sqrt((variance < 0 ? 0 : variance) + eps)};
}

template <class T>
void normalize_rows(Span span, const T* inputs, const float* weight, const float* bias, float eps, Moments* saved,
                    T* outputs) {
  const float per_column = 1.f / span.width;
  // The first mean of a 16th of the row costs the variance at most four bits, which 16-bit results don't show.
  const int64_t sample = sizeof(T) == 2 ? std::min(round_up(ceil_div(span.width, 16), 64), span.width) : span.width;
  for (int64_t index = span.first; index < span.last; ++index) {
    const Row row(span, index);
    const T* x = inputs + row.start;
    const Moments moments = moments_of(row, sample, x, outputs + row.start, per_column, eps);
    if (saved) saved[index] = moments;
    row.for_each([&](auto place) HK_LAMBDA {
      const Floats normal = (place.read(x) - moments.mean) * moments.scale;
      place.write(outputs + row.start, fma(normal, load(weight + place.column), load(bias + place.column)));
      row.prefetch_next(x, place.column);
    });
  }
}

// With grad = grad_out * weight, grad_x = scale * (grad - mean(grad) - normal * mean(grad * normal)).
// The gradients of the weight and the bias are added to part[2, padded width], unless that is null.
template <class T>
void differentiate_rows(Span span, const T* inputs, const float* weight, const Moments* saved, const T* grad_out,
                        T* grad_x, float* part) {
  const float per_column = 1.f / span.width;
  const int64_t part_stride = padded(span.width);
  for (int64_t index = span.first; index < span.last; ++index) {
    const Row row(span, index);
    const T *x = inputs + row.start, *given = grad_out + row.start;
    const Moments moments = saved[index];
    const auto normal_at = [&](auto place) HK_LAMBDA { return (place.read(x) - moments.mean) * moments.scale; };
    const auto totals = row.sums<2>([&](auto place, Floats* sums) HK_LAMBDA {
      const Floats normal = place.within(normal_at(place), 0), term = place.within(place.read(given), 0);
      const Floats grad = term * load(weight + place.column);
      sums[0] += grad;
      sums[1] = fma(grad, normal, sums[1]);
      __builtin_prefetch(grad_x + row.start + place.column);
      if (!part) return;
      float *weight_sum = part + place.column, *bias_sum = weight_sum + part_stride;
      store(weight_sum, fma(term, normal, load(weight_sum)));
      store(bias_sum, term + load(bias_sum));
    });
    const float mean = totals[0] * per_column, slope = totals[1] * per_column;
    row.for_each([&](auto place) HK_LAMBDA {
      const Floats grad = place.read(given) * load(weight + place.column);
      place.write(grad_x + row.start, moments.scale * fma(normal_at(place), splat(-slope), grad - mean));
      row.prefetch_next(x, place.column);
      row.prefetch_next(given, place.column);
    });
  }
}

void normalize(Span span, const LayerNorm& norm, const float* weight, const float* bias, float eps, void* out) {
  with_type(norm.rows.dtype, [&]<class T>(T) {
    normalize_rows(span, static_cast<const T*>(norm.x), weight, bias, eps, norm.moments, static_cast<T*>(out));
  });
}

void differentiate(Span span, const LayerNorm& norm, const float* weight, const void* grad_out, void* grad_x,
                   float* part) {
  with_type(norm.rows.dtype, [&]<class T>(T) {
    differentiate_rows(span, static_cast<const T*>(norm.x), weight, norm.moments, static_cast<const T*>(grad_out),
                       static_cast<T*>(grad_x), part);
  });
}

// The columns from `first` up to `last` of the sum of `count` rows.
void add_up(const float* rows, int64_t count, int64_t stride, int64_t first, int64_t last, Dtype dtype, void* to) {
  with_type(dtype, [&]<class T>(T) {
    for (int64_t column = first; column < last; column += kLanes) {
      Floats total = {};
      for (int64_t row = 0; row < count; ++row) total += load(rows + row * stride + column);
      store(static_cast<T*>(to) + column, total, last - column);
    }
  });
}
