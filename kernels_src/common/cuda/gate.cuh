// The activations of common/gate.h and their derivatives, in fp32.
#pragma once

#include "common/cuda/numeric.cuh"
#include "common/gate.h"

namespace hk {

// A function's value and its derivative. The compiler drops the slope where it is not used.
struct Sloped {
  float value, slope;
};

// x * sigmoid(z), where z is a function of x.
template <bool kPrecise = false>
__device__ __forceinline__ Sloped swish(float x, Sloped z) {
  const float sigmoid = kPrecise ? precise_sigmoid(z.value) : fast_sigmoid(z.value);
  return {x * sigmoid, sigmoid + x * sigmoid * (1 - sigmoid) * z.slope};
}

// Without kPrecise, a sigmoid is as precise as a 16-bit result needs.
template <Activation kActivation, bool kPrecise = false>
struct GateMath {
  static constexpr bool kClamped =
      kActivation == Activation::kClampedInput || kActivation == Activation::kClampedOutput;
  const Gate& gate;

  __device__ __forceinline__ Sloped activate(float x) const {
    if constexpr (kActivation == Activation::kSilu) {
      return swish<kPrecise>(x, {x, 1});
    } else if constexpr (kActivation == Activation::kGelu) {
      constexpr float kSqrtHalf = 0.70710678f, kPeakDensity = 0.39894228f;
      const float below = 0.5f + 0.5f * erff(x * kSqrtHalf);
      return {x * below, below + x * kPeakDensity * __expf(-0.5f * x * x)};
    } else if constexpr (kActivation == Activation::kGeluTanh) {
      constexpr float kLinear = 1.59576912f, kCubic = kLinear * 0.044715f;  // 2 * sqrt(2 / pi)
      return swish<kPrecise>(x, {x * (kLinear + kCubic * x * x), kLinear + 3 * kCubic * x * x});
    } else if constexpr (kActivation == Activation::kRelu) {
      return {at_least(x, 0), x > 0 ? 1.0f : 0.0f};
    } else if constexpr (kActivation == Activation::kReluSquared) {
      const float positive = at_least(x, 0);
      return {positive * positive, 2 * positive};
    } else if constexpr (kActivation == Activation::kClampedInput) {
      const float clamped = at_most(x, gate.limit);
      const Sloped y = swish<kPrecise>(clamped, {gate.alpha * clamped, gate.alpha});
      return {y.value, x <= gate.limit ? y.slope : 0};
    } else if constexpr (kActivation == Activation::kClampedOutput) {
      const Sloped y = swish<kPrecise>(x, {gate.alpha * x, gate.alpha});
      return {at_most(y.value, gate.limit), y.value <= gate.limit ? y.slope : 0};
    } else {
      return {x, 1};
    }
  }

  // What the activation is multiplied by.
  __device__ __forceinline__ Sloped factor(float up) const {
    if constexpr (kClamped) {
      return {at_least(at_most(up, gate.limit), -gate.limit) + gate.up_offset, fabsf(up) <= gate.limit ? 1.0f : 0.0f};
    } else {
      return {up, 1};
    }
  }
};

// Calls function(GateMath<gate.activation>), so that the choice is made once, outside the function's loops.
template <bool kPrecise = false, class Function>
__device__ __forceinline__ void with_gate_math(const Gate& gate, Function function) {
  switch (gate.activation) {
    case Activation::kIdentity: return function(GateMath<Activation::kIdentity, kPrecise>{gate});
    case Activation::kSilu: return function(GateMath<Activation::kSilu, kPrecise>{gate});
    case Activation::kGelu: return function(GateMath<Activation::kGelu, kPrecise>{gate});
    case Activation::kGeluTanh: return function(GateMath<Activation::kGeluTanh, kPrecise>{gate});
    case Activation::kRelu: return function(GateMath<Activation::kRelu, kPrecise>{gate});
    case Activation::kReluSquared: return function(GateMath<Activation::kReluSquared, kPrecise>{gate});
    case Activation::kClampedInput: return function(GateMath<Activation::kClampedInput, kPrecise>{gate});
    case Activation::kClampedOutput: return function(GateMath<Activation::kClampedOutput, kPrecise>{gate});
  }
}

}  // namespace hk
