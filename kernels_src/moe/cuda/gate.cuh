// How gate and up values lie in the pre-activation.
#pragma once

#include "common/cuda/gate.cuh"
#include "moe.h"

namespace hk::moe {

// Eight gate values and their up values, which lie in two vectors of the pre-activation. Without gating, `up` is
// unused.
struct GateAndUp {
  Floats gate, up;

  template <Gating kGating>
  static __device__ __forceinline__ GateAndUp split(const Floats& first, const Floats& second) {
    GateAndUp parts{first, second};
    if constexpr (kGating == Gating::kInterleaved) {
#pragma unroll
      for (int i = 0; i < kVectorSize; ++i) {
        const Floats& vector = i < kVectorSize / 2 ? first : second;
        parts.gate[i] = vector[2 * i % kVectorSize], parts.up[i] = vector[2 * i % kVectorSize + 1];
      }
    }
    return parts;
  }

  // The inverse of split: vector 0 or 1.
  template <Gating kGating>
  __device__ __forceinline__ Floats joined(int vector) const {
    Floats values = vector == 0 ? gate : up;
    if constexpr (kGating == Gating::kInterleaved) {
#pragma unroll
      for (int i = 0; i < kVectorSize; ++i) values[i] = (i % 2 ? up : gate)[(vector * kVectorSize + i) / 2];
    }
    return values;
  }
};

}  // namespace hk::moe
