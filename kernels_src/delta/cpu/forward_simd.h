// The forward pass. A part of the SIMD source of delta.cpp.

#include "cpu/window_simd.h"

// A state's columns don't meet, so a sweep takes a few through a whole window while they stay in the first cache.
constexpr int kVectors = HK_SIMD_BITS == 512 ? 4 : 2, kColumns = kVectors * kLanes;
static_assert(kMostColumns % kColumns == 0);

// Takes the state through the window, and writes each token's y, or else its error.
template <bool kWritesY>
inline void sweep(const Memory& memory, const Rule& rule, int count, Matrix state, Matrix results) {
  const int64_t rows = rule.key_width;
  for (int64_t column = 0; column < rule.value_width; column += kColumns) {
    Floats read[kVectors] = {};
    for (int64_t i = 0; i < rows; ++i) {
      const Floats reads = splat(memory.reads[0][i]);
      HK_UNROLL
      for (int j = 0; j < kVectors; ++j) read[j] = fma(reads, load(state[i] + column + j * kLanes), read[j]);
    }
    for (int t = 0; t < count; ++t) {
      Floats update[kVectors], y[kVectors] = {};
      HK_UNROLL
      for (int j = 0; j < kVectors; ++j) {
        const Floats error = load(memory.v[t] + column + j * kLanes) - read[j];
        if constexpr (!kWritesY) store(results[t] + column + j * kLanes, error);
        update[j] = memory.beta[t] * error, read[j] = Floats{};
      }
      // The same pass over the state reads it for the next token.
      const float *q = memory.q[t], *k = memory.k[t], *decay = memory.decay[t];
      const float* next = memory.reads[std::min(t + 1, count - 1)];
      float* row = state.data + column;
      for (int64_t i = 0; i < rows; ++i, row += state.pitch) {
        const Floats k_i = splat(k[i]), decay_i = splat(decay[i]), next_i = splat(next[i]);
        const Floats q_i = kWritesY ? splat(q[i]) : Floats{};
        HK_UNROLL
        for (int j = 0; j < kVectors; ++j) {
          const Floats cell = fma(k_i, update[j], decay_i * load(row + j * kLanes));
          store(row + j * kLanes, cell);
          read[j] = fma(next_i, cell, read[j]);
          if constexpr (kWritesY) y[j] = fma(q_i, cell, y[j]);
        }
      }
      if constexpr (kWritesY) {
        HK_UNROLL
        for (int j = 0; j < kVectors; ++j) store(results[t] + column + j * kLanes, y[j]);
      }
    }
  }
}

// The two states may be the same.
inline void forward_head(const Memory& memory, const Rule& rule, int sequence, int head, const float* first_state,
                         void* y, float* last_state) {
  const Span span = rule.span(sequence);
  load_state(memory.states, memory, rule, first_state, sequence, head);
  for (int index = 0; index < count_windows(span); ++index) {
    const Window window = window_at(span, index);
    load_keys(memory.q, memory, rule, rule.q, rule.scale, window, head / rule.group());
    load_keys(memory.k, memory, rule, rule.k, 1, window, head / rule.group());
    load_heads(memory.v, memory.columns, rule, rule.v, rule.value_width, window, head);
    load_gates(memory, rule, window, head);
    sweep<true>(memory, rule, window.count, memory.states, memory.y);
    store_heads(y, rule.dtype, rule.heads, rule.value_width, rule, memory.y, window, head);
  }
  if (last_state) store_state(last_state, rule, memory.states, sequence, head);
}
