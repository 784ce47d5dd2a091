// A loop over a run of any length, for SIMD sources, which include this.

// Calls body(column, left) for each vector of the run, where `left` elements remain. All but the last call know that a
// whole vector does, so their loop has no partial access, which would push its constants out of the registers.
template <class Body>
HK_INLINE void for_each_vector(int64_t width, Body body) {
  int64_t column = 0;
  for (; column + kLanes <= width; column += kLanes) body(column, kLanes);
  if (column < width) body(column, width - column);
}
