// The SIMD source of relu.cpp. It works on the bits, so 16-bit floats need no conversion.

// A float is at most zero if it is +0, or has the sign bit and isn't NaN. As signed integers, the second kind are those
// up to -inf.
template <class Bits>
void keep_positive(Span span, Bits minus_infinity, const void* gate, const void* values, void* result) {
  const Bits *gates = static_cast<const Bits*>(gate), *given = static_cast<const Bits*>(values);
  Bits* __restrict kept = static_cast<Bits*>(result);
  for (int64_t i = span.first; i < span.last; ++i) {
    const Bits value = given[i];
    kept[i] = (gates[i] <= minus_infinity) | (gates[i] == 0) ? 0 : value;
  }
}
