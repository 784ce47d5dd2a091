// Brings operands into a thread's memory, and results out of it. A part of the SIMD source of delta.cpp.

#include "common/cpu/padded_rows.h"
#include "common/cpu/vector_math.h"

inline float inverse_norm(const float* x, int64_t padded) { return 1 / sqrtf(dot(x, x, padded) + kNormEpsilon); }

inline void widen(float* to, int64_t padded, const void* from, Dtype dtype, int64_t width) {
  cpu::load_row(to, from, dtype, width);
  std::fill(to + width, to + padded, 0.f);
}

inline void load_heads(Matrix to, int64_t padded, const Rule& rule, const Heads& heads, int64_t width, Window window,
                       int head) {
  for (int t = 0; t < window.count; ++t) {
    const void* from = cpu::element(heads.data, rule.dtype, heads.index(window.row, window.first + t, head));
    widen(to[t], padded, from, rule.dtype, width);
  }
}

// q or k as the recurrence uses it.
inline void load_keys(Matrix to, const Memory& memory, const Rule& rule, const Heads& heads, float scale, Window window,
                      int key_head) {
  load_heads(to, memory.rows, rule, heads, rule.key_width, window, key_head);
  for (int t = 0; t < window.count; ++t) {
    scale_row(to[t], memory.rows, rule.normalize_qk ? scale * inverse_norm(to[t], memory.rows) : scale);
  }
}

// Where a token's head is among those of a dense tensor.
inline int64_t place_of(const Rule& rule, Window window, int t, int heads, int head) {
  return rule.token_index(window.row, window.first + t) * heads + head;
}

// Needs k.
inline void load_gates(const Memory& memory, const Rule& rule, Window window, int head) {
  for (int t = 0; t < window.count; ++t) {
    const int64_t place = place_of(rule, window, t, rule.heads, head);
    memory.beta[t] = rule.beta[place];
    Floats decay = rule.channel_decay ? Floats{} : exp_of_negative(splat(rule.g[place]));
    for (int64_t i = 0; i < memory.rows; i += kLanes) {
      if (rule.channel_decay) decay = exp_of_negative(load(rule.g + place * rule.key_width + i, rule.key_width - i));
      store(memory.decay[t] + i, decay);
      store(memory.reads[t] + i, decay * load(memory.k[t] + i));
    }
  }
}

inline void store_heads(void* to, Dtype dtype, int heads, int64_t width, const Rule& rule, Matrix from, Window window,
                        int head) {
  for (int t = 0; t < window.count; ++t) {
    cpu::store_row(cpu::element(to, dtype, place_of(rule, window, t, heads, head) * width), dtype, from[t], width);
  }
}

// Null states are zeros.
inline void load_state(Matrix to, const Memory& memory, const Rule& rule, const float* states, int sequence, int head) {
  const int64_t given = states ? rule.key_width : 0, start = rule.state_index(sequence, head);
  for (int64_t i = 0; i < given; ++i) {
    widen(to[i], memory.columns, states + start + i * rule.value_width, Dtype::kFloat32, rule.value_width);
  }
  std::fill(to[given], to[memory.rows], 0.f);
}

inline void store_state(float* states, const Rule& rule, Matrix from, int sequence, int head) {
  float* to = states + rule.state_index(sequence, head);
  for (int64_t i = 0; i < rule.key_width; ++i) convert(to + i * rule.value_width, from[i], rule.value_width);
}
