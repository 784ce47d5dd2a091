// U, or its gradient, between registers and global memory.
#pragma once

#include "chunk.cuh"

namespace hk::ssm::mimo {

using State = Sums<kStates>;

// Calls function(offset, first, second) for each two values that are adjacent in a dense [width, states].
template <class Function>
__device__ __forceinline__ void for_each_stored_pair(State& state, const Chunk& chunk, Function function) {
  constexpr int kPartner = kStates / 8;  // the distance, in a thread's columns, between those that an angle turns
  const int first_row = opaque(State::row(0)), first_col = opaque(State::col(0));
#pragma unroll
  for (int i = 0; i < kPartner; i += 2) {
    for (int half : {0, 1}) {
      const int row = first_row + 8 * half, col = first_col + 4 * i, start = row * chunk.states;
      if (row >= chunk.width || 2 * col >= chunk.states) continue;
      float &e0 = state.at(half, i), &e1 = state.at(half, i + 1);
      float &f0 = state.at(half, i + kPartner), &f1 = state.at(half, i + kPartner + 1);
      if (chunk.adjacent) {
        function(start + 2 * col, e0, f0), function(start + 2 * col + 2, e1, f1);
      } else {
        function(start + col, e0, e1), function(start + col + chunk.states / 2, f0, f1);
      }
    }
  }
}

// state = decay * state + stored
__device__ __forceinline__ void carry_state(State& state, const Chunk& chunk, float decay, const float* stored) {
  for_each_stored_pair(state, chunk, [&](int offset, float& first, float& second) {
    const float2 both = *reinterpret_cast<const float2*>(stored + offset);
    first = fmaf(decay, first, both.x), second = fmaf(decay, second, both.y);
  });
}

__device__ __forceinline__ void store_state(State& state, const Chunk& chunk, float* stored) {
  for_each_stored_pair(state, chunk, [&](int offset, float first, float second) {
    *reinterpret_cast<float2*>(stored + offset) = {first, second};
  });
}

// A chunk's state in 16 bits is stored as [states / 8, width, 8], so that a warp writes whole lines.
__device__ __forceinline__ int64_t chunk_state_offset(const Chunk& chunk, const Window& window, int boundary) {
  return (chunk.head_number() * (window.count + 1) + boundary - window.first) * kStateVectors;
}

template <class T>
__device__ __forceinline__ void store_rounded(Operand<T, kStates> state, uint4* stored) {
  uint32_t* first = reinterpret_cast<uint32_t*>(stored + State::row(0)) + lane() % kLanesPerRow;
  state.for_each_pair([&](uint32_t pair, int half, int i) { first[(i / 2 * kWidth + 8 * half) * 4] = pair; });
}

// Starts copying its first `count` bands, each to a tile. Transposed, a tile has the layout of a transposed Band.
__device__ __forceinline__ void copy_rounded(Tile<64> (&bands)[2], const uint4* stored, int count) {
  const unsigned row = threadIdx.x % kWidth, odd = threadIdx.x / kWidth;
  repeat<kStateVectors / kThreads>([&](int i) {
    const unsigned part = i / 4, band = i / 2 % 2, owner = i % 2 * 2 + odd;
    if (band >= count) return;
    copy_async(bands[band].address() + Tile<64>::offset(row, 16 * owner + 8 * part),
               stored + i * kThreads + threadIdx.x, true);
  });
}

}  // namespace hk::ssm::mimo
