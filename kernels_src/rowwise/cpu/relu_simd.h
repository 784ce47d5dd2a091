// The SIMD source of relu.cpp. It works on the bits, so 16-bit floats need no conversion.

// A block has as many cache lines as Bits has bits. Each lane of its mask holds one bit for that lane of each line, the
// first line's on top, and the bit is set where the value is dropped.
template <Pass kPass, class Bits>
HK_INLINE void select_block(Bits minus_infinity, const Bits* gates, const Bits* values, Bits* mask, Bits* result) {
  typedef Bits Vector __attribute__((vector_size(HK_SIMD_BITS / 8)));
  constexpr int kLine = kMaskBlockBytes / sizeof(Bits), kStep = sizeof(Vector) / sizeof(Bits), kParts = kLine / kStep;
  // Fetching the lines early gains 5 to 10% on an EPYC.
  constexpr int kAhead = 2048 / sizeof(Bits);
  Vector flags[kParts] = {};
  if constexpr (kPass == Pass::kByMask) std::memcpy(flags, mask, sizeof flags);
#pragma GCC unroll 4
  for (int line = 0; line < kMaskBlock; line += kLine) {
    __builtin_prefetch(values + line + kAhead / 2);
    __builtin_prefetch(result + line + kAhead);
    HK_UNROLL
    for (int part = 0; part < kParts; ++part) {
      const int at = line + part * kStep;
      const Vector value = load_bits<Vector>(values + at);
      const Vector gate = kPass == Pass::kByGate ? load_bits<Vector>(gates + at) : value;
      // A float is at most zero if it is +0, or has the sign bit and isn't NaN. As signed integers, the second kind are
      // those up to -inf. The first kind needs no test if it is its own result.
      Vector dropped = gate < Bits(minus_infinity + 1);
      if constexpr (kPass != Pass::kRelu) dropped |= gate == 0;
      if constexpr (kPass == Pass::kReluWithMask) flags[part] = flags[part] << 1 | (dropped & 1);
      if constexpr (kPass == Pass::kByMask) dropped = flags[part] < 0, flags[part] <<= 1;
      store_bits(result + at, value & ~dropped);
    }
  }
  if constexpr (kPass == Pass::kReluWithMask) std::memcpy(mask, flags, sizeof flags);
}

// The elements from `first`, which starts a block, up to `last`.
template <Pass kPass, class Bits>
void select(const Operands& operands, Bits minus_infinity, int64_t first, int64_t last) {
  const Bits *gates = static_cast<const Bits*>(operands.gate), *values = static_cast<const Bits*>(operands.values);
  Bits *mask = static_cast<Bits*>(operands.mask), *result = static_cast<Bits*>(operands.result);
  const auto mask_at = [=](int64_t index) { return mask ? mask + index / (8 * sizeof(Bits)) : nullptr; };
  for (; first + kMaskBlock <= last; first += kMaskBlock) {
    select_block<kPass>(minus_infinity, gates + first, values + first, mask_at(first), result + first);
  }
  if (first == last) return;
  Bits last_gates[kMaskBlock] = {}, last_values[kMaskBlock] = {};
  const int64_t bytes = (last - first) * sizeof(Bits);
  std::memcpy(last_gates, gates + first, bytes);
  std::memcpy(last_values, values + first, bytes);
  select_block<kPass>(minus_infinity, last_gates, last_values, mask_at(first), last_values);
  std::memcpy(result + first, last_values, bytes);
}
