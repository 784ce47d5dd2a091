// Functions of Floats, to about fp32's precision. NaN stays NaN. For inclusion by SIMD sources.

HK_INLINE Floats abs(Floats x) { return Floats(Words(x) & 0x7fffffff); }
HK_INLINE Floats at_most(Floats x, float limit) { return x > limit ? splat(limit) : x; }
HK_INLINE Floats at_least(Floats x, float limit) { return x < limit ? splat(limit) : x; }

// The coefficients start with the constant term.
template <class... Rest>
HK_INLINE Floats polynomial(Floats x, float first, Rest... rest) {
  if constexpr (sizeof...(rest) == 0) {
    return splat(first);
  } else {
    return fma(polynomial(x, rest...), x, splat(first));
  }
}

// exp(x) for x <= 0. Results near the subnormal range, where arithmetic is slow, become zero.
HK_INLINE Floats exp_of_negative(Floats x) {
  constexpr float kLeast = -80, kLog2E = 1.44269504f, kLn2High = 0.693359375f, kLn2Low = -2.12194440e-4f;
  constexpr float kRounder = 0x1.8p23f + 127;  // adding it leaves a biased exponent in the low bits
  const Floats bounded = at_least(x, kLeast);
  const Floats shifted = fma(bounded, splat(kLog2E), splat(kRounder)), power = shifted - kRounder;
  const Floats rest = fma(power, splat(-kLn2Low), fma(power, splat(-kLn2High), bounded));
  const Floats series = polynomial(rest, 1.f, 1.f, 1.f / 2, 1.f / 6, 1.f / 24, 1.f / 120, 1.f / 720, 1.f / 5040);
  return x < kLeast ? Floats{} : series * Floats(Words(shifted) << 23);
}

HK_INLINE Floats sigmoid(Floats x) {
  const Floats small = exp_of_negative(-abs(x));
  return (x < 0 ? small : splat(1)) / (1 + small);
}

struct Normal {
  Floats cdf, density;
};

// The standard normal distribution, by Abramowitz and Stegun's formula 26.2.17: the error is below 7.5e-8.
HK_INLINE Normal normal(Floats x) {
  const Floats density = 0.39894228f * exp_of_negative(-0.5f * x * x);
  const Floats t = 1 / fma(abs(x), splat(0.2316419f), splat(1));
  const Floats tail =
      density * t * polynomial(t, 0.31938153f, -0.356563782f, 1.781477937f, -1.821255978f, 1.330274429f);
  return {x < 0 ? tail : 1 - tail, density};
}
