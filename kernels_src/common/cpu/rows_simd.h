// The SIMD source of rows.h.

#include "common/cpu/float16.h"

inline void widen(float* to, const void* from, Dtype dtype, int64_t count) {
  with_type(dtype, [&]<class T>(T) HK_LAMBDA { convert(to, static_cast<const T*>(from), count); });
}

inline void narrow(void* to, Dtype dtype, const float* from, int64_t count) {
  with_type(dtype, [&]<class T>(T) HK_LAMBDA { convert(static_cast<T*>(to), from, count); });
}

inline void add(float* to, const void* from, Dtype dtype, int64_t count, float scale) {
  with_type(dtype, [&]<class T>(T) HK_LAMBDA {
    const T* terms = static_cast<const T*>(from);
    for (int64_t i = 0; i < count; i += kLanes) {
      store(to + i, fma(splat(scale), load(terms + i, count - i), load(to + i, count - i)), count - i);
    }
  });
}
