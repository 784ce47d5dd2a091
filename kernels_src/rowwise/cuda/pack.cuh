// Adjacent elements of a row that move in one access, and stay packed in registers until they are used.
#pragma once

#include "common/cuda/launch.cuh"
#include "common/cuda/packed.cuh"
#include "instructions.cuh"

namespace hk::rowwise {

// 16 bytes at an aligned address.
template <class T>
struct Vector {
  using Element = T;
  static constexpr int kSize = sizeof(uint4) / sizeof(T);

  uint4 bits;

  static __device__ __forceinline__ Vector once(const T* from) { return {load_streamed(from)}; }
  static __device__ __forceinline__ Vector reused(const T* from) { return {load_reused(from)}; }

  static __device__ __forceinline__ Vector ones() {
    constexpr uint32_t kWord = kSize == 4 ? 0x3f800000 : Packed<T>::kOnes;
    return {{kWord, kWord, kWord, kWord}};
  }

  // Writes value(i) for each i in [0, kSize).
  template <class Function>
  static __device__ __forceinline__ void store(T* to, Function value) {
    const auto word = [&](int i) {
      if constexpr (kSize == 4) {
        return __float_as_uint(value(i));
      } else {
        return pack<T>(value(2 * i), value(2 * i + 1));
      }
    };
    store_once(to, {word(0), word(1), word(2), word(3)});
  }

  __device__ __forceinline__ float operator[](int i) const {
    const uint32_t words[] = {bits.x, bits.y, bits.z, bits.w};
    if constexpr (kSize == 4) {
      return __uint_as_float(words[i]);
    } else {
      return i % 2 ? unpack<T>(words[i / 2]).y : unpack<T>(words[i / 2]).x;
    }
  }
};

// One element, with the interface of Vector.
template <class T>
struct Scalar {
  using Element = T;
  static constexpr int kSize = 1;

  T element;

  static __device__ __forceinline__ Scalar once(const T* from) { return {*from}; }
  static __device__ __forceinline__ Scalar reused(const T* from) { return {*from}; }
  static __device__ __forceinline__ Scalar ones() { return {T(1.f)}; }

  template <class Function>
  static __device__ __forceinline__ void store(T* to, Function value) {
    *to = T(value(0));
  }

  __device__ __forceinline__ float operator[](int) const { return float(element); }
};

// row + column, computed where it is used and in one instruction.
template <class T>
__device__ __forceinline__ T* at(T* row, int column) {
  return reinterpret_cast<T*>(const_cast<char*>(row_address(reinterpret_cast<const char*>(row), column, sizeof(T))));
}

}  // namespace hk::rowwise
