// The SIMD source of softmax.cpp.

#include "cpu/row_simd.h"

// The peak is at least the lowest float, so -inf weighs nothing. A row of only -inf comes to 0 * inf, and NaN or +inf
// make the sum NaN: all three give NaN throughout, as in torch.
template <class T>
void softmax_rows(Span span, const T* inputs, float* weights, T* outputs) {
  for (int64_t index = span.first; index < span.last; ++index) {
    const Row row(span, index);
    const T* x = inputs + row.start;
    const float peak = row.max([&](auto place) HK_LAMBDA { return place.read(x); });
    const auto [total] = row.sums<1>([&](auto place, Floats* sums) HK_LAMBDA {
      const Floats weight = place.within(exp_of_negative(place.within(place.read(x) - peak, 0)), 0);
      store(weights + place.column, weight);
      sums[0] += weight;
      row.prefetch_next(x, place.column);
      __builtin_prefetch(outputs + row.start + place.column);
    });
    const float scale = 1 / total;
    row.for_each([&](auto place) HK_LAMBDA { place.write(outputs + row.start, load(weights + place.column) * scale); });
  }
}

// grad_x = out * (grad_out - sum(grad_out * out))
template <class T>
void softmax_backward_rows(Span span, const T* grad_out, const T* out, T* grad_x) {
  for (int64_t index = span.first; index < span.last; ++index) {
    const Row row(span, index);
    const T *grad = grad_out + row.start, *weight = out + row.start;
    const float mean = row.sums<1>([&](auto place, Floats* sums) HK_LAMBDA {
      sums[0] += place.within(place.read(grad) * place.read(weight), 0);
      __builtin_prefetch(grad_x + row.start + place.column);
    })[0];
    row.for_each([&](auto place) HK_LAMBDA {
      place.write(grad_x + row.start, place.read(weight) * (place.read(grad) - mean));
      row.prefetch_next(grad, place.column);
      row.prefetch_next(weight, place.column);
    });
  }
}

void softmax(Dtype dtype, Span span, const void* x, float* weights, void* out) {
  with_type(dtype, [&]<class T>(T) { softmax_rows(span, static_cast<const T*>(x), weights, static_cast<T*>(out)); });
}

void softmax_backward(Dtype dtype, Span span, const void* grad_out, const void* out, void* grad_x) {
  with_type(dtype, [&]<class T>(T) {
    softmax_backward_rows(span, static_cast<const T*>(grad_out), static_cast<const T*>(out), static_cast<T*>(grad_x));
  });
}
