// Adjacent elements of a row that move in one access, and stay packed in registers until they are used.
#pragma once

#include "common/cuda/launch.cuh"
#include "common/cuda/memory.cuh"
#include "common/cuda/packed.cuh"

namespace hk {

// For a row. It has no hint, since L1::no_allocate costs up to 3% of the bandwidth on an H100.
__device__ __forceinline__ uint4 load_streamed(const void* address) {
  uint4 v;
  asm volatile("ld.global.v4.b32 {%0, %1, %2, %3}, [%4];" : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w) : "l"(address));
  return v;
}

// For a weight or bias, which L1 should keep while rows stream past.
__device__ __forceinline__ uint4 load_reused(const void* address) {
  uint4 v;
  asm volatile("ld.global.L1::evict_last.v4.b32 {%0, %1, %2, %3}, [%4];"
               : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w)
               : "l"(address));
  return v;
}

__device__ __forceinline__ void store_once(void* address, const uint4& v) {
  asm volatile("st.global.L1::no_allocate.v4.b32 [%0], {%1, %2, %3, %4};" ::"l"(address), "r"(v.x), "r"(v.y), "r"(v.z),
               "r"(v.w));
}

// 16 bytes at an aligned address.
template <class T>
struct Vector {
  using Element = T;
  static constexpr int kSize = sizeof(uint4) / sizeof(T);

  uint4 bits;

  static __device__ __forceinline__ Vector once(const T* from) { return {load_streamed(from)}; }
  static __device__ __forceinline__ Vector reused(const T* from) { return {load_reused(from)}; }

  static __device__ __forceinline__ Vector ones() {
    uint32_t word = 0x3f800000;
    if constexpr (kSize > 4) word = Packed<T>::kOnes;
    return {{word, word, word, word}};
  }

  // Rounds value(i) for each i in [0, kSize).
  template <class Function>
  static __device__ __forceinline__ Vector of(Function value) {
    const auto word = [&](int i) {
      if constexpr (kSize == 4) {
        return __float_as_uint(value(i));
      } else {
        return pack<T>(value(2 * i), value(2 * i + 1));
      }
    };
    return {{word(0), word(1), word(2), word(3)}};
  }

  template <class Function>
  static __device__ __forceinline__ void store(T* to, Function value) {
    of(value).put(to);
  }

  __device__ __forceinline__ void put(T* to) const { store_once(to, bits); }

  // Keeps the compiler from holding the unpacked elements beyond this point, in twice as many registers.
  __device__ __forceinline__ void repack() {
    asm volatile("" : "+r"(bits.x), "+r"(bits.y), "+r"(bits.z), "+r"(bits.w));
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
  static __device__ __forceinline__ Scalar of(Function value) {
    return {T(value(0))};
  }

  template <class Function>
  static __device__ __forceinline__ void store(T* to, Function value) {
    of(value).put(to);
  }

  __device__ __forceinline__ void put(T* to) const { *to = element; }
  __device__ __forceinline__ void repack() {}
  __device__ __forceinline__ float operator[](int) const { return float(element); }
};

// row + column, computed where it is used and in one instruction.
template <class T>
__device__ __forceinline__ T* at(T* row, int column) {
  return reinterpret_cast<T*>(const_cast<char*>(row_address(reinterpret_cast<const char*>(row), column, sizeof(T))));
}

// As many floats as a pack has elements.
template <class Pack>
struct Widened {
  float values[Pack::kSize];

  __device__ __forceinline__ float& operator[](int i) { return values[i]; }
  __device__ __forceinline__ float operator[](int i) const { return values[i]; }
};

// From a weight or a table that many rows use, which is in fp32 or the pack's dtype.
template <class Pack, class T = typename Pack::Element>
__device__ __forceinline__ Widened<Pack> load_widened(const void* data, Dtype dtype, int64_t index) {
  Widened<Pack> wide;
  if (sizeof(T) == sizeof(float) || dtype != Dtype::kFloat32) {
    const Pack pack = Pack::reused(static_cast<const T*>(data) + index);
    repeat<Pack::kSize>([&](int i) { wide[i] = pack[i]; });
  } else {
    using Part = std::conditional_t<Pack::kSize == 1, Scalar<float>, Vector<float>>;
    repeat<Pack::kSize / Part::kSize>([&](int k) {
      const Part part = Part::reused(static_cast<const float*>(data) + index + k * Part::kSize);
      repeat<Part::kSize>([&](int i) { wide[k * Part::kSize + i] = part[i]; });
    });
  }
  return wide;
}

// Calls function(Pack{}) with a vector of the dtype's elements if they are `aligned`, and else with a scalar.
template <class Function>
void with_pack(Dtype dtype, bool aligned, Function function) {
  with_type(dtype, [&]<class T>(T) { aligned ? function(Vector<T>{}) : function(Scalar<T>{}); });
}

}  // namespace hk
