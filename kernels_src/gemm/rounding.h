// Stochastic rounding, for host and device code. The Python package's rounding.py gives the same bits.
//
// An element's noise depends on the seed and on its row and column in the whole matrix, and on nothing else:
//
//   const uint32_t key = row_key(*rounding.seed, rounding.first_row + row);
//   out[row][col] = round_to_bfloat16(value, noise_at(key, col));
#pragma once

#include <cstdint>
#include <cstring>

#include "common/arithmetic.h"

namespace hk::gemm {

constexpr uint32_t kBiasColumn = 1u << 30;  // past every column of a weight

// MurmurHash3's finaliser.
HK_HOST_DEVICE uint32_t mix(uint32_t bits) {
  bits = (bits ^ bits >> 16) * 0x85ebca6bu;
  bits = (bits ^ bits >> 13) * 0xc2b2ae35u;
  return bits ^ bits >> 16;
}

constexpr uint32_t kGoldenStep = 0x9e3779b9u;

HK_HOST_DEVICE uint32_t row_key(int64_t seed, int64_t row) {
  const uint32_t key = mix(mix(uint32_t(uint64_t(seed) >> 32) + kGoldenStep) + uint32_t(seed));
  return mix(key + uint32_t(row) * kGoldenStep);
}

// The noise of column 2 * pair in the low half, and of the next column in the high half.
HK_HOST_DEVICE uint32_t noise_of_pair(uint32_t key, uint32_t pair) { return mix(key + pair * kGoldenStep); }

// Uniform in [0, 65536).
HK_HOST_DEVICE uint32_t noise_at(uint32_t key, uint32_t col) {
  return noise_of_pair(key, col / 2) >> (col % 2 * 16) & 0xffff;
}

template <class To, class From>
HK_HOST_DEVICE To same_bits(From from) {
  To to;
  memcpy(&to, &from, sizeof to);
  return to;
}

// These two return one of the value's two neighbours in the 16-bit type, each with a probability that makes the mean
// exact. The ordinary conversion then changes nothing but an overflow, which becomes infinite. NaN stays NaN.
HK_HOST_DEVICE float round_to_bfloat16(float value, uint32_t noise) {
  const float rounded = same_bits<float>((same_bits<uint32_t>(value) + noise) & 0xffff0000u);
  return value == value ? rounded : value;
}

// A subnormal half is first moved into the lowest normal binade, whose spacing is the same.
HK_HOST_DEVICE float round_to_float16(float value, uint32_t noise) {
  const uint32_t bits = same_bits<uint32_t>(value), sign = bits & 0x80000000u;
  const float size = same_bits<float>(bits ^ sign), lift = size < 0x1p-14f ? 0x1p-14f : 0.f;
  const float rounded = same_bits<float>((same_bits<uint32_t>(size + lift) + (noise >> 3)) & 0xffffe000u) - lift;
  return value == value ? same_bits<float>(same_bits<uint32_t>(rounded) | sign) : value;
}

}  // namespace hk::gemm
