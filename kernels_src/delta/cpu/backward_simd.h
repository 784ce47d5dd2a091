// The SIMD source of delta.cpp, and its backward pass. With P the decayed state and D the gradient of the state, a
// token takes these steps back:
//
//   D += q grad_y^T            grad_q = S grad_y
//   grad_update = D^T k        grad_v = beta * grad_update      grad_beta = error . grad_update
//   grad_k = D update - P grad_v
//   D -= k grad_v^T            grad_g = the sums of the rows of D * P
//   D *= decay
//
// grad_g is summed from its own terms. The usual running sum of q grad_q - k grad_k cancels under a strong decay.

#include "cpu/forward_simd.h"

// Takes D back through the window, and leaves each token's grad_update in grad_v.
inline void sweep_back(const Memory& memory, const Rule& rule, int count, Matrix grad) {
  const int64_t rows = rule.key_width;
  for (int64_t column = 0; column < rule.value_width; column += kColumns) {
    Floats grad_v[kVectors];
    // One pass ends the token t + 1 and begins the token t.
    const auto pass = [&](int t, auto ends, auto begins) HK_LAMBDA {
      Floats grad_y[kVectors], read[kVectors] = {};
      const int ended = ends ? t + 1 : t, begun = begins ? t : t + 1;
      HK_UNROLL
      for (int j = 0; j < kVectors; ++j) grad_y[j] = load(memory.grad_y[begun] + column + j * kLanes);
      const float *q = memory.q[begun], *k = memory.k[begun], *decay = memory.decay[ended],
                  *reads = memory.reads[ended];
      float* row = grad.data + column;
      for (int64_t i = 0; i < rows; ++i, row += grad.pitch) {
        const Floats q_i = splat(q[i]), k_i = splat(k[i]), decay_i = splat(decay[i]), reads_i = splat(reads[i]);
        HK_UNROLL
        for (int j = 0; j < kVectors; ++j) {
          Floats cell = load(row + j * kLanes);
          if (ends) cell = fma(-reads_i, grad_v[j], decay_i * cell);
          if (begins) cell = fma(q_i, grad_y[j], cell), read[j] = fma(k_i, cell, read[j]);
          store(row + j * kLanes, cell);
        }
      }
      if (!begins) return;
      HK_UNROLL
      for (int j = 0; j < kVectors; ++j) {
        store(memory.grad_v[t] + column + j * kLanes, read[j]);
        grad_v[j] = memory.beta[t] * read[j];
      }
    };
    pass(count - 1, std::false_type{}, std::true_type{});
    for (int t = count - 2; t >= 0; --t) pass(t, std::true_type{}, std::true_type{});
    pass(-1, std::true_type{}, std::false_type{});
  }
}

// Once the updates and grad_v are known, each cell of S and of D follows a recurrence of its own. So here a vector
// holds a piece of a column, and the sums along the rows need no shuffles.
constexpr int kAtOnce = HK_SIMD_BITS == 512 ? 8 : 4;

// Adds the terms of kAtOnce columns to grad_q, grad_k and grad_g.
inline void add_terms(const Memory& memory, int count, int64_t row, int64_t column, const Floats* first_state,
                      const Floats* last_grad) {
  const Matrix q = memory.q, k = memory.k, decay = memory.decay, updates = memory.updates;
  const Matrix grad_q = memory.grad_q, grad_k = memory.grad_k, grad_g = memory.grad_g;
  const Matrix grad_y = memory.grad_y, grad_v = memory.grad_v;
  Floats decayed[kWindow][kAtOnce], cells[kAtOnce];
  std::copy_n(first_state, kAtOnce, cells);
  for (int t = 0; t < count; ++t) {
    const Floats k_t = load(k[t] + row), decay_t = load(decay[t] + row);
    Floats for_q = load(grad_q[t] + row);
    HK_UNROLL
    for (int j = 0; j < kAtOnce; ++j) {
      decayed[t][j] = decay_t * cells[j];
      cells[j] = fma(k_t, splat(updates[t][column + j]), decayed[t][j]);
      for_q = fma(cells[j], splat(grad_y[t][column + j]), for_q);
    }
    store(grad_q[t] + row, for_q);
  }
  std::copy_n(last_grad, kAtOnce, cells);
  for (int t = count - 1; t >= 0; --t) {
    const Floats q_t = load(q[t] + row), k_t = load(k[t] + row), decay_t = load(decay[t] + row);
    Floats for_k = load(grad_k[t] + row), against_k = {}, for_g = load(grad_g[t] + row);
    HK_UNROLL
    for (int j = 0; j < kAtOnce; ++j) {
      const Floats grad_v_j = splat(grad_v[t][column + j]);
      const Floats after = fma(q_t, splat(grad_y[t][column + j]), cells[j]), before = fma(-k_t, grad_v_j, after);
      for_k = fma(after, splat(updates[t][column + j]), for_k);
      against_k = fma(decayed[t][j], grad_v_j, against_k);
      for_g = fma(before, decayed[t][j], for_g);
      cells[j] = decay_t * before;
    }
    store(grad_k[t] + row, for_k - against_k);
    store(grad_g[t] + row, for_g);
  }
}

inline void add_all_terms(const Memory& memory, const Rule& rule, int count, Matrix first_state, Matrix last_grad) {
  for (int64_t row = 0; row < rule.key_width; row += kLanes) {
    for (int64_t column = 0; column < rule.value_width; column += kLanes) {
      Floats state[kLanes], grad[kLanes];
      for (int i = 0; i < kLanes; ++i) {
        state[i] = load(first_state[row + i] + column), grad[i] = load(last_grad[row + i] + column);
      }
      transpose(state), transpose(grad);
      for (int j = 0; j < kLanes; j += kAtOnce) add_terms(memory, count, row, column + j, state + j, grad + j);
    }
  }
}

// Takes a gradient back through the scale and the norm, and stores it.
inline void store_key_grads(void* to, const Memory& memory, const Rule& rule, const Heads& heads, float scale,
                            Matrix grad, Window window, int key_head) {
  const Matrix given = memory.reads;  // which is no longer needed
  if (rule.normalize_qk) load_heads(given, memory.rows, rule, heads, rule.key_width, window, key_head);
  for (int t = 0; t < window.count; ++t) {
    float factor = scale;
    if (rule.normalize_qk) {
      const float inverse = inverse_norm(given[t], memory.rows);
      const float along = dot(given[t], grad[t], memory.rows) * inverse * inverse;
      cpu::add_row(grad[t], given[t], Dtype::kFloat32, memory.rows, -along);
      factor *= inverse;
    }
    scale_row(grad[t], memory.rows, factor);
  }
  store_heads(to, rule.dtype, rule.key_heads, rule.key_width, rule, grad, window, key_head);
}

// One head's window, with q and k loaded. `grad` is D after the window, and becomes that before it.
inline void backward_window(const Memory& memory, const Rule& rule, Window window, int head, Matrix checkpoint,
                            Matrix errors, Matrix grad, const Heads& grad_y, const Gradients& gradients) {
  const int64_t swept = round_up(rule.value_width, kColumns);
  load_heads(memory.grad_y, memory.columns, rule, grad_y, rule.value_width, window, head);
  load_gates(memory, rule, window, head);
  std::copy(grad[0], grad[memory.rows], memory.grad_after[0]);
  sweep_back(memory, rule, window.count, grad);
  for (int t = 0; t < window.count; ++t) {
    gradients.beta[place_of(rule, window, t, rule.heads, head)] = dot(errors[t], memory.grad_v[t], swept);
    scale_row(memory.grad_v[t], swept, memory.beta[t]);
    copy_row(memory.updates[t], errors[t], swept, memory.beta[t]);
  }
  store_heads(gradients.v, rule.dtype, rule.heads, rule.value_width, rule, memory.grad_v, window, head);

  std::fill(memory.grad_g[0], memory.grad_g[window.count], 0.f);
  add_all_terms(memory, rule, window.count, checkpoint, memory.grad_after);
  if (rule.channel_decay) {
    return store_heads(gradients.g, Dtype::kFloat32, rule.heads, rule.key_width, rule, memory.grad_g, window, head);
  }
  for (int t = 0; t < window.count; ++t) {
    Floats sums = {};
    for (int64_t i = 0; i < memory.rows; i += kLanes) sums += load(memory.grad_g[t] + i);
    gradients.g[place_of(rule, window, t, rule.heads, head)] = sum(sums);
  }
}

// All the heads that share q and k, whose gradients are then summed in one order.
inline void backward_group(const Memory& memory, const Rule& rule, int sequence, int key_head, const float* first_state,
                           const Heads& grad_y, const float* grad_last_state, const Gradients& gradients) {
  const Span span = rule.span(sequence);
  const int group = rule.group(), first_head = key_head * group, windows = count_windows(span);
  const auto state = [&](int h) { return memory.states.from_row(h * memory.rows); };
  const auto checkpoint = [&](int64_t at, int h) {
    return memory.checkpoints.from_row((at * group + h) * memory.rows);
  };
  const auto errors = [&](int64_t at, int h) { return memory.errors.from_row((at * group + h) * memory.tokens); };

  for (int h = 0; h < group; ++h) load_state(state(h), memory, rule, first_state, sequence, first_head + h);
  for (int at = 0; at < windows; ++at) {
    const Window window = window_at(span, at);
    load_keys(memory.k, memory, rule, rule.k, 1, window, key_head);
    for (int h = 0; h < group; ++h) {
      load_heads(memory.v, memory.columns, rule, rule.v, rule.value_width, window, first_head + h);
      load_gates(memory, rule, window, first_head + h);
      std::copy(state(h)[0], state(h)[memory.rows], checkpoint(at, h)[0]);
      sweep<false>(memory, rule, window.count, state(h), errors(at, h));
    }
  }

  for (int h = 0; h < group; ++h) load_state(state(h), memory, rule, grad_last_state, sequence, first_head + h);
  for (int at = windows - 1; at >= 0; --at) {
    const Window window = window_at(span, at);
    load_keys(memory.q, memory, rule, rule.q, rule.scale, window, key_head);
    load_keys(memory.k, memory, rule, rule.k, 1, window, key_head);
    for (const Matrix& grad : {memory.grad_q, memory.grad_k}) std::fill(grad[0], grad[window.count], 0.f);
    for (int h = 0; h < group; ++h) {
      backward_window(memory, rule, window, first_head + h, checkpoint(at, h), errors(at, h), state(h), grad_y,
                      gradients);
    }
    store_key_grads(gradients.q, memory, rule, rule.q, rule.scale, memory.grad_q, window, key_head);
    store_key_grads(gradients.k, memory, rule, rule.k, 1, memory.grad_k, window, key_head);
  }
  for (int h = 0; h < group && gradients.first_state; ++h) {
    store_state(gradients.first_state, rule, state(h), sequence, first_head + h);
  }
}
