// The SIMD source of cross_entropy.cpp.

#include "common/cpu/float16.h"
#include "common/cpu/for_each_vector.h"
#include "common/cpu/vector_math.h"

// Near zero the series keeps the relative precision, which a large cap would bring out.
HK_INLINE Floats z_of(const CrossEntropy& loss, Floats logits) {
  if (loss.cap == 0) return loss.scale * logits;
  const Floats u = loss.scale / loss.cap * logits;
  return loss.cap * (abs(u) < 0.04f ? u - u * u * u * (1.f / 3) : 2 * sigmoid(2 * u) - 1);
}

// Each lane sums a block against its own peak, which is finite so that -inf weighs nothing. The blocks stay in L1.
template <class T>
TokenLoss forward_row(const CrossEntropy loss, const T* logits, int64_t classes, int64_t label) {
  constexpr int64_t kBlock = 2048;
  alignas(64) float z[kBlock];
  Floats peaks = splat(-FLT_MAX), sums = {};
  double z_sum = 0;
  for (int64_t first = 0; first < classes; first += kBlock) {
    const int64_t count = std::min(kBlock, classes - first), whole = round_up(count, kLanes);
    Floats z_sums = {}, block_sums = {}, higher = peaks;
    for_each_vector(count, [&](int64_t i, int64_t left) HK_LAMBDA {
      const Floats values = z_of(loss, load(logits + first + i, left));
      store(z + i, values);
      z_sums += values;
      if (left >= kLanes) higher = values > higher ? values : higher;
    });
    std::fill(z + count, z + whole, -INFINITY);
    higher = load(z + whole - kLanes) > higher ? load(z + whole - kLanes) : higher;
    for (int64_t i = 0; i < whole; i += kLanes) {
      __builtin_prefetch(logits + first + kBlock + i);
      block_sums += exp_of_negative(load(z + i) - higher);
    }
    sums = fma(sums, exp_of_negative(peaks - higher), block_sums);
    peaks = higher;
    z_sum += sum(z_sums);
  }
  float peak = peaks[0];
  for (int lane = 1; lane < kLanes; ++lane) peak = peaks[lane] > peak ? peaks[lane] : peak;
  const float total = sum(sums * exp_of_negative(peaks - peak));
  return token_loss(loss, {peak, total > 0 ? std::log(total) : NAN}, z_of(loss, load(logits + label, 1))[0],
                    z_sum / classes);
}

template <class T>
void backward_row(const CrossEntropy loss, const T* logits, int64_t classes, int64_t label, Normalizer normalizer,
                  float factor, T* grads) {
  const float share = factor * std::exp(-normalizer.log_sum), floor = factor * loss.smoothing / classes;
  const float per_cap = loss.cap == 0 ? 0 : 1 / loss.cap;
  const auto grad_at = [&](Floats values, float target) HK_LAMBDA {
    const Floats z = z_of(loss, values), grad = exp_of_negative(z - normalizer.peak) * share - (floor + target);
    return loss.cap == 0 ? grad : grad * (1 - z * per_cap * (z * per_cap));
  };
  const Floats at_label = grad_at(load(logits + label, 1), factor * (1 - loss.smoothing));
  for_each_vector(classes,
                  [&](int64_t i, int64_t left) HK_LAMBDA { store(grads + i, grad_at(load(logits + i, left), 0), left); });
  store(grads + label, at_label, 1);
}

TokenLoss forward(const CrossEntropy& loss, const LossRow& row) {
  TokenLoss result;
  with_type(row.dtype,
            [&]<class T>(T) { result = forward_row(loss, static_cast<const T*>(row.logits), row.classes, row.label); });
  return result;
}

void backward(const CrossEntropy& loss, const LossRow& row, Normalizer normalizer, float factor, void* grads) {
  with_type(row.dtype, [&]<class T>(T) {
    backward_row(loss, static_cast<const T*>(row.logits), row.classes, row.label, normalizer, factor,
                 static_cast<T*>(grads));
  });
}
