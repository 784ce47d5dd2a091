// U, or its gradient, between registers and global memory.
#pragma once

#include "rows.cuh"

namespace hk::ssm::mimo {

using State = Sums<kStates>;

// Calls function(offset, first, second) for each two values that are adjacent in a dense [width, states].
template <class Function>
__device__ __forceinline__ void for_each_stored_pair(State& state, const Chunk& chunk, Function function) {
  const Problem& problem = chunk.problem;
  constexpr int kPartner = kStates / 8;  // the distance, in a thread's columns, between those that an angle turns
  const int first_row = opaque(State::row(0)), first_col = opaque(State::col(0));
#pragma unroll
  for (int i = 0; i < kPartner; i += 2) {
    for (int half : {0, 1}) {
      const int row = first_row + 8 * half, col = first_col + 4 * i, start = row * problem.states;
      if (row >= problem.width || 2 * col >= problem.states) continue;
      float &e0 = state.at(half, i), &e1 = state.at(half, i + 1);
      float &f0 = state.at(half, i + kPartner), &f1 = state.at(half, i + kPartner + 1);
      if (chunk.adjacent) {
        function(start + 2 * col, e0, f0), function(start + 2 * col + 2, e1, f1);
      } else {
        function(start + col, e0, e1), function(start + col + problem.states / 2, f0, f1);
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

// A chunk's state in 16 bits is kept in the order of the registers, so that all accesses are whole lines.
__device__ __forceinline__ int64_t chunk_state_offset(const Chunk& chunk, const Window& window, int boundary) {
  const int64_t head = int64_t(chunk.sample) * chunk.problem.heads + chunk.head;
  return (head * (window.count + 1) + boundary - window.first) * kStateVectors;
}

template <class T>
__device__ __forceinline__ void store_rounded(const Operand<T, kStates>& state, uint4* stored) {
#pragma unroll
  for (int slice = 0; slice < kStates / kSliceDepth; ++slice) {
    const auto& [a, b, c, d] = state.slices[slice];
    stored[slice * kThreads + threadIdx.x] = {a, b, c, d};
  }
}

template <class T>
__device__ __forceinline__ Operand<T, kStates> load_rounded(const uint4* stored) {
  Operand<T, kStates> state;
#pragma unroll
  for (int slice = 0; slice < kStates / kSliceDepth; ++slice) {
    const uint4 vector = load_once(stored + slice * kThreads + threadIdx.x);
    auto& [a, b, c, d] = state.slices[slice];
    a = vector.x, b = vector.y, c = vector.z, d = vector.w;
  }
  return state;
}

}  // namespace hk::ssm::mimo
