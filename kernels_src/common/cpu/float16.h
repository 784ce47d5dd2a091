// IEEE half precision for SIMD sources, which include this. The overloads match those of vector.h.

struct Float16 {
  uint16_t bits;
};

#if HK_SIMD_BITS == 512

HK_INLINE Floats load(const Float16* from) { return _mm512_maskz_cvtph_ps(0xffff, load_bits<__m256i>(from)); }

HK_INLINE void store(Float16* to, Floats value) {
  store_bits(to, _mm512_maskz_cvtps_ph(0xffff, value, _MM_FROUND_TO_NEAREST_INT | _MM_FROUND_NO_EXC));
}

#elif HK_SIMD_BITS == 256

// Every CPU with AVX2 has the F16C conversions, though the compiler's target leaves them out.
HK_INLINE Floats load(const Float16* from) {
  Floats value;
  asm("vcvtph2ps %1, %0" : "=x"(value) : "x"(load_bits<Halves>(from)));
  return value;
}

HK_INLINE void store(Float16* to, Floats value) {
  Halves halves;
  asm("vcvtps2ph $0, %1, %0" : "=x"(halves) : "x"(value));
  store_bits(to, halves);
}

#else

// Neither direction computes with a subnormal float, which is slow and may be flushed to zero.
constexpr uint32_t kHalfRebias = (127 - 15) << 23;

HK_INLINE Floats load(const Float16* from) {
  const Words half = extend(load_bits<Halves>(from)), size = half & 0x7fff, normal = (size << 13) + kHalfRebias;
  const Words subnormal = Words(Floats(normal + (1 << 23)) - 0x1p-14f);
  return Floats((size < 0x400 ? subnormal : size < 0x7c00 ? normal : normal + kHalfRebias) | (half ^ size) << 16);
}

// Rounds to nearest, ties to even.
HK_INLINE void store(Float16* to, Floats value) {
  const Words bits = Words(value) & 0x7fffffff;
  const Floats size = Floats(bits);
  const Words subnormal = Words(size + 0.5f) & 0x7ff;  // the last place of 0.5 is the smallest half
  const Words normal = (bits - kHalfRebias + 0xfff + (bits >> 13 & 1)) >> 13;
  const Words beyond = size == size ? Words{} + 0x7c00 : Words{} + 0x7e00;
  const Words half = size < 0x1p-14f ? subnormal : size < 0x1p16f ? normal : beyond;
  store_bits(to, truncate(half | (Words(value) ^ bits) >> 16));
}

#endif

// Calls function(T{}) with the type that dtype names.
template <class Function>
HK_INLINE void with_type(Dtype dtype, const Function& function) {
  dtype == Dtype::kFloat32 ? function(float{}) : dtype == Dtype::kBFloat16 ? function(BFloat16{}) : function(Float16{});
}
