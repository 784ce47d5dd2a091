// Single values of a View, and the rotation's rate.
#pragma once

#include "common/cuda/any_dtype.cuh"
#include "mimo/mimo.h"

namespace hk::ssm::mimo {

constexpr float kPi = 3.14159265f;

// A View in the form that takes a kernel the fewest instructions.
class Source {
 public:
  // An absent view reads the first value of `any` instead, and ignores it.
  Source(const View& view, const View& any)
      : data_(static_cast<const char*>(view.data ? view.data : any.data)),
        dtype_(view.data ? view.dtype : any.dtype),
        present_(view.data) {
    for (int axis = 0; axis < 4; ++axis) steps_[axis] = view.data ? view.strides[axis] * size_of(view.dtype) : 0;
  }

  __device__ __forceinline__ explicit operator bool() const { return present_; }

  // A value on its way.
  struct Pending {
    const Source& source;
    uint32_t bits;

    // For a view that is present.
    __device__ __forceinline__ operator float() const { return value_of(bits, source.dtype_); }
    __device__ __forceinline__ float or_else(float absent) const { return source ? float(*this) : absent; }
  };

  __device__ __forceinline__ Pending at(uint32_t a, uint32_t b = 0, uint32_t c = 0, uint32_t d = 0) const {
    const auto step = [&](int axis, uint64_t index) { return index * steps_[axis]; };
    return {*this, load_bits(data_ + step(0, a) + step(1, b) + step(2, c) + step(3, d), dtype_)};
  }

 private:
  const char* data_;
  uint32_t steps_[4];
  Dtype dtype_;
  bool present_;
};

// An angle as a fraction of a turn in 32 bits, so that sums are exact and wrap by themselves.
__device__ __forceinline__ uint32_t to_fixed(float half_turns) { return __float2ll_rn(half_turns * 0x1p31f); }

// NaN for what has no fixed form, and else zero.
__device__ __forceinline__ float lost_in_fixed(float value) { return 0 * value; }

// In [0, 2 pi).
__device__ __forceinline__ float to_radians(uint32_t fixed) {
  const float radians = fixed * (kPi * 0x1p-31f);
  return radians < 2 * kPi ? radians : 0;
}

}  // namespace hk::ssm::mimo
