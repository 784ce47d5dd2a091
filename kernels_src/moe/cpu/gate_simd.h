// The SIMD source of gate.h. At a kink the slope is the one that PyTorch takes.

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

struct GateAndUp {
  Floats gate, up;
};

HK_INLINE GateAndUp load_pre(Gating gating, const PreRow& pre, int64_t col) {
  if (gating == Gating::kNone) return {load(pre.runs[0] + col), splat(1)};
  if (gating == Gating::kHalves) return {load(pre.runs[0] + col), load(pre.runs[1] + col)};
  const Floats low = load(pre.runs[0] + 2 * col), high = load(pre.runs[0] + 2 * col + kLanes);
  return {shuffle<unzip<0>>(low, high), shuffle<unzip<1>>(low, high)};
}

HK_INLINE void store_pre(Gating gating, const PreRow& pre, int64_t col, const GateAndUp& values) {
  if (gating == Gating::kInterleaved) {
    store(pre.runs[0] + 2 * col, shuffle<zip<0>>(values.gate, values.up));
    store(pre.runs[0] + 2 * col + kLanes, shuffle<zip<1>>(values.gate, values.up));
  } else {
    store(pre.runs[0] + col, values.gate);
    if (gating == Gating::kHalves) store(pre.runs[1] + col, values.up);
  }
}

inline void forward(const Gate gate, const PreRow pre, int64_t cols, float* act) {
  for (int64_t col = 0; col < cols; col += kLanes) {
    const GateAndUp x = load_pre(gate.gating, pre, col);
    store(act + col, activate(gate, x.gate).value * multiplier(gate, x.up).value);
  }
}

inline void backward(const Gate gate, const PreRow pre, int64_t cols, float score, float* grad, float* dots) {
  for (int64_t first = 0; first < cols; first += kDotCols) {
    Floats dot{};
    for (int64_t col = first; col < std::min(first + kDotCols, cols); col += kLanes) {
      const GateAndUp x = load_pre(gate.gating, pre, col);
      const Curve left = activate(gate, x.gate), right = multiplier(gate, x.up);
      const Floats act = left.value * right.value, unscaled = load(grad + col), scaled = score * unscaled;
      store_pre(gate.gating, pre, col, {scaled * left.slope * right.value, scaled * left.value * right.slope});
      store(grad + col, score * act);
      dot += first_lanes(unscaled * act, cols - col);
    }
    *dots++ = sum(dot);
  }
}
