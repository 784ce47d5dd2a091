// Intel's tile instructions. They are assembly because GCC's intrinsics don't declare the memory that they read.
#pragma once

#include <cstdint>

namespace hk::cpu::amx {

constexpr int kRows = 16;  // each of 64 bytes

// While this lives, the calling thread has eight tile registers of full size.
class Session {
 public:
  Session() {
    struct alignas(64) Config {
      uint8_t palette = 1, reserved[15] = {};
      uint16_t row_bytes[16] = {64, 64, 64, 64, 64, 64, 64, 64};
      uint8_t rows[16] = {kRows, kRows, kRows, kRows, kRows, kRows, kRows, kRows};
    };
    static constexpr Config kConfig{};
    asm volatile("ldtilecfg %0" ::"m"(kConfig));
  }
  ~Session() { asm volatile("tilerelease" ::); }
};

template <int kTile>
inline void zero() {
  asm volatile("tilezero %%tmm%c0" ::"i"(kTile));
}

template <int kTile>
inline void load(const float* from, int64_t stride) {
  asm volatile("tileloadd (%0,%1,4), %%tmm%c2" ::"r"(from), "r"(stride), "i"(kTile) : "memory");
}

// For data that should not displace the rest of the L1 cache.
template <int kTile>
inline void stream(const float* from, int64_t stride) {
  asm volatile("tileloaddt1 (%0,%1,4), %%tmm%c2" ::"r"(from), "r"(stride), "i"(kTile) : "memory");
}

template <int kTile>
inline void store(float* to, int64_t stride) {
  asm volatile("tilestored %%tmm%c2, (%0,%1,4)" ::"r"(to), "r"(stride), "i"(kTile) : "memory");
}

// sums[i][j] += the sum over k of dot(left[i][k], right[k][j]), where those are pairs of bf16.
template <int kSums, int kLeft, int kRight>
inline void multiply_add() {
  asm volatile("tdpbf16ps %%tmm%c2, %%tmm%c1, %%tmm%c0" ::"i"(kSums), "i"(kLeft), "i"(kRight));
}

}  // namespace hk::cpu::amx
