// What the two passes of an RMS norm share. A team takes one group of one row.
#pragma once

#include "common/cuda/gate.cuh"
#include "decoder.h"
#include "strided.cuh"
#include "team.cuh"

namespace hk::rowwise {

enum class Form { kPlain, kAdded, kGatedBefore, kGatedAfter };

inline Form form_of(const RmsNorm& norm) {
  return norm.gating == NormGate::kNone ? Form::kPlain : norm.gated_before() ? Form::kGatedBefore : Form::kGatedAfter;
}

// What a gate's value multiplies by.
__device__ __forceinline__ Sloped opening(const RmsNorm& norm, float gate) {
  const float sigmoid = precise_sigmoid(gate), slope = sigmoid * (1 - sigmoid);
  return norm.by_silu() ? Sloped{gate * sigmoid, fmaf(gate, slope, sigmoid)} : Sloped{sigmoid, slope};
}

}  // namespace hk::rowwise
