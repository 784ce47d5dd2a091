// Rows of floats that are padded to whole vectors. For inclusion by SIMD sources.

HK_INLINE void copy_row(float* to, const float* from, int64_t length, float scale = 1) {
  for (int64_t i = 0; i < length; i += kLanes) store(to + i, scale * load(from + i));
}

HK_INLINE void scale_row(float* row, int64_t length, float scale) { copy_row(row, row, length, scale); }

HK_INLINE float dot(const float* a, const float* b, int64_t length) {
  Floats total = {};
  for (int64_t i = 0; i < length; i += kLanes) total = fma(load(a + i), load(b + i), total);
  return sum(total);
}
