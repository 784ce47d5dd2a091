// The SIMD source of gate.h.

#include "common/cpu/gate_simd.h"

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
