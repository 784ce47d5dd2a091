// The SIMD source of rows.h.

template <class From>
void add(float* to, const From* from, int64_t count, float scale) {
  for (int64_t i = 0; i < count; i += kLanes) {
    store(to + i, fma(splat(scale), load(from + i, count - i), load(to + i, count - i)), count - i);
  }
}
