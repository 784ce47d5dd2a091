// The activations of common/gate.h, for SIMD sources. At a kink the slope is the one that PyTorch takes.

#include "common/cpu/vector_math.h"

// A function's value and derivative. Where only the value is used, the compiler drops the rest.
struct Curve {
  Floats value, slope;
};

// x * sigmoid(inner(x))
HK_INLINE Curve swish(Floats x, Floats inner, Floats inner_slope) {
  const Floats weight = sigmoid(inner);
  return {x * weight, fma(x * weight * (1 - weight), inner_slope, weight)};
}

HK_INLINE Curve activate(const Gate& gate, Floats x) {
  switch (gate.activation) {
    case Activation::kSilu: return swish(x, x, splat(1));
    case Activation::kGelu: {
      const Normal at_x = normal(x);
      return {x * at_x.cdf, fma(x, at_x.density, at_x.cdf)};
    }
    case Activation::kGeluTanh: {
      constexpr float kLinear = 1.59576912f, kCubic = kLinear * 0.044715f;  // (1 + tanh(u)) / 2 = sigmoid(2 u)
      return swish(x, x * (kLinear + kCubic * x * x), kLinear + 3 * kCubic * x * x);
    }
    case Activation::kRelu: return {at_least(x, 0), x <= 0 ? Floats{} : splat(1)};
    case Activation::kReluSquared: return {at_least(x, 0) * at_least(x, 0), 2 * at_least(x, 0)};
    case Activation::kClampedInput: {
      const Floats clamped = at_most(x, gate.limit);
      const Curve curve = swish(clamped, gate.alpha * clamped, splat(gate.alpha));
      return {curve.value, x > gate.limit ? Floats{} : curve.slope};
    }
    case Activation::kClampedOutput: {
      const Curve curve = swish(x, gate.alpha * x, splat(gate.alpha));
      return {at_most(curve.value, gate.limit), curve.value > gate.limit ? Floats{} : curve.slope};
    }
    default: return {x, splat(1)};
  }
}

// The factor that the activation is multiplied by.
HK_INLINE Curve multiplier(const Gate& gate, Floats up) {
  if (gate.activation < Activation::kClampedInput) return {up, splat(1)};
  const Floats clamped = at_least(at_most(up, gate.limit), -gate.limit);
  return {clamped + gate.up_offset, abs(up) > gate.limit ? Floats{} : splat(1)};
}
