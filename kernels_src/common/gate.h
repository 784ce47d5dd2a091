// The activations of experts and of dense MLPs.
#pragma once

#include <cstdint>

#include "common/check.h"

namespace hk {

// Both enums are numbered as in the op runtime's gates.py.
enum class Activation {
  kIdentity,
  kSilu,
  kGelu,
  kGeluTanh,
  kRelu,
  kReluSquared,
  kClampedInput,   // swish(min(gate, limit)), with swish(x) = x * sigmoid(alpha * x)
  kClampedOutput,  // min(swish(gate), limit)
};

enum class Gating {
  kNone,         // activation(x)
  kHalves,       // activation(gate) * up, with the gate in the first half of the columns
  kInterleaved,  // the same, with the gate in the even columns
};

// The clamped activations are always gated, and multiply by clamp(up, -limit, limit) + up_offset. NaN stays NaN.
struct Gate {
  Activation activation = Activation::kIdentity;
  Gating gating = Gating::kNone;
  float alpha = 1, limit = 0, up_offset = 0;

  int64_t width(int64_t pre_width) const { return gating == Gating::kNone ? pre_width : pre_width / 2; }
};

inline Gate gate_of(int64_t activation, int64_t gating, double alpha, double limit, double up_offset, int64_t width) {
  HK_CHECK(activation >= 0 && activation <= int(Activation::kClampedOutput), "unknown activation ", activation,
           "; expected one of the numbers in gates.py");
  HK_CHECK(gating >= 0 && gating <= int(Gating::kInterleaved), "unknown gating ", gating,
           "; expected one of the numbers in gates.py");
  const Gate gate{Activation(activation), Gating(gating), float(alpha), float(limit), float(up_offset)};
  if (gate.gating == Gating::kNone) {
    HK_CHECK(gate.activation < Activation::kClampedInput, "expected a gate with a clamped activation, got none");
  } else {
    HK_CHECK(width % 2 == 0, "expected an even width for gate and up, got ", width);
  }
  return gate;
}

}  // namespace hk
