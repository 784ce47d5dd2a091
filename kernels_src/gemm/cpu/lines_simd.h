// The SIMD source of lines.h.

#include "common/cpu/float16.h"
#include "common/cpu/vector_math.h"

template <class T>
float dot_as(const void* a, const void* b, int64_t count) {
  const T *left = static_cast<const T*>(a), *right = static_cast<const T*>(b);
  Floats sums = {};
  for (int64_t i = 0; i < count; i += kLanes) sums = fma(load(left + i, count - i), load(right + i, count - i), sums);
  return sum(sums);
}

template <class T>
float total_as(const void* from, int64_t count) {
  Floats sums = {};
  for (int64_t i = 0; i < count; i += kLanes) sums += load(static_cast<const T*>(from) + i, count - i);
  return sum(sums);
}

// The compiler vectorises this loop.
template <class T>
void round_stochastically(float* values, int64_t count, uint32_t key, uint32_t first_col) {
  for (int i = 0; i < int(count); ++i) {
    const uint32_t noise = noise_at(key, first_col + i);
    values[i] = std::is_same_v<T, BFloat16> ? round_to_bfloat16(values[i], noise) : round_to_float16(values[i], noise);
  }
}

template <class T>
void finish_as(float* sums, const Line& line, const Epilogue& epilogue) {
  T* const out = static_cast<T*>(line.data);
  const int64_t count = line.count;
  const Floats alpha = splat(epilogue.alpha.get()), beta = splat(epilogue.beta.get());
  const bool reads = epilogue.beta.value != 0, squashes = epilogue.sigmoid;
  for (int64_t i = 0; i < count; i += kLanes) {
    Floats value = alpha * load(sums + i);
    if (reads) value = fma(beta, load(out + i, count - i), value);
    store(sums + i, squashes ? sigmoid(value) : value);
  }
  if constexpr (!std::is_same_v<T, float>) {
    const auto [seed, first_row] = epilogue.rounding;
    if (seed) round_stochastically<T>(sums, count, row_key(*seed, first_row + line.row), line.first_col);
  }
  for (int64_t i = 0; i < count; i += kLanes) store(out + i, load(sums + i), count - i);
}

// log(1 + x) for x in [0, 1], as 2 atanh(x / (2 + x)). The relative error is that of fp32, however small x is.
HK_INLINE Floats log_of_one_plus(Floats x) {
  const Floats ratio = x / (2 + x), bounded = at_least(ratio, 0x1p-20f);  // so that no square is subnormal
  return ratio * polynomial(bounded * bounded, 2.f, 2.f / 3, 2.f / 5, 2.f / 7, 2.f / 9, 2.f / 11, 2.f / 13);
}

template <class T>
void negative_terms_as(const float* dots, float bias, const float* scales, int64_t count, float* loss, void* grads) {
  for (int64_t i = 0; i < count; i += kLanes) {
    const Floats logit = load(dots + i) + bias, small = exp_of_negative(-abs(logit));
    if (loss) store(loss + i, load(loss + i) + (at_least(logit, 0) + log_of_one_plus(small)));
    if (grads)
      store(static_cast<T*>(grads) + i, load(scales + i) * (logit < 0 ? small : splat(1)) / (1 + small), count - i);
  }
}

struct Functions {
  decltype(&dot_as<float>) dot;
  decltype(&total_as<float>) total;
  decltype(&finish_as<float>) finish;
  decltype(&negative_terms_as<float>) negative_terms;
};

template <class T>
constexpr Functions kFunctions{dot_as<T>, total_as<T>, finish_as<T>, negative_terms_as<T>};

inline const Functions& in(Dtype dtype) {
  return dtype == Dtype::kFloat32    ? kFunctions<float>
         : dtype == Dtype::kBFloat16 ? kFunctions<BFloat16>
                                     : kFunctions<Float16>;
}
