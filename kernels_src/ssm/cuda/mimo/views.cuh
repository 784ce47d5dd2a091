// Single values of any dtype, and the rotation's rate.
#pragma once

#include "common/cuda/numeric.cuh"
#include "mimo.h"

namespace hk::ssm::mimo {

constexpr float kPi = 3.14159265f;

// A View in the form that takes a kernel the fewest instructions.
class Source {
 public:
  Source(const View& view)
      : data_(static_cast<const char*>(view.data)),
        size_(view.data ? size_of(view.dtype) : 0),
        shift_(view.data && view.dtype == Dtype::kBFloat16 ? 16 : 0),
        is_half_(view.data && view.dtype == Dtype::kFloat16) {
    for (int axis = 0; axis < 4; ++axis) steps_[axis] = view.strides[axis] * size_;
  }

  __device__ __forceinline__ explicit operator bool() const { return size_; }

  // A value on its way. There is no branch, so that the loads of many are under way together.
  struct Pending {
    const Source& source;
    uint32_t bits;

    __device__ __forceinline__ operator float() const {
      return source.is_half_ ? unpack<half>(bits).x : __uint_as_float(bits << source.shift_);
    }
  };

  __device__ __forceinline__ Pending at(uint32_t a, uint32_t b = 0, uint32_t c = 0, uint32_t d = 0) const {
    return load(0, a, b, c, d);
  }

  // An absent weight is 1.
  __device__ __forceinline__ Pending weight_at(uint32_t a, uint32_t b, uint32_t c = 0) const {
    return load(1, a, b, c, 0);
  }

 private:
  __device__ __forceinline__ Pending load(float absent, uint64_t a, uint64_t b, uint64_t c, uint64_t d) const {
    uint32_t bits = __float_as_uint(absent);
    asm volatile(
        "{ .reg .pred four, two; setp.eq.b32 four, %2, 4; setp.eq.b32 two, %2, 2;\n"
        "@four ld.global.b32 %0, [%1]; @two ld.global.u16 %0, [%1]; }"
        : "+r"(bits)
        : "l"(data_ + a * steps_[0] + b * steps_[1] + c * steps_[2] + d * steps_[3]), "r"(size_));
    return {*this, bits};
  }

  const char* data_;
  uint32_t steps_[4];
  int size_, shift_;
  bool is_half_;
};

__device__ __forceinline__ void store_value(void* data, Dtype dtype, int64_t at, float value) {
  if (dtype == Dtype::kFloat32) {
    static_cast<float*>(data)[at] = value;
  } else {
    static_cast<uint16_t*>(data)[at] = dtype == Dtype::kBFloat16 ? pack<nv_bfloat16>(value, 0) : pack<half>(value, 0);
  }
}

// An angle as a fraction of a turn in 32 bits, so that sums are exact and wrap by themselves.
__device__ __forceinline__ uint32_t to_fixed(float half_turns) { return __float2ll_rn(half_turns * 0x1p31f); }

// In [0, 2 pi).
__device__ __forceinline__ float to_radians(uint32_t fixed) {
  const float radians = fixed * (kPi * 0x1p-31f);
  return radians < 2 * kPi ? radians : 0;
}

}  // namespace hk::ssm::mimo
