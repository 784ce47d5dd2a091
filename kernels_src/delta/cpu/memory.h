// A thread's working memory. Everything in it is fp32, and its rows are padded with zeros.
#pragma once

#include <algorithm>
#include <cstdint>

#include "common/cpu/memory.h"
#include "delta.h"

namespace hk::delta {

constexpr int kWindow = 64;       // the tokens that are widened at once, and those from one checkpoint to the next
constexpr int kMostColumns = 64;  // that a sweep takes at once, in any instruction set

struct Matrix {
  float* data;
  int64_t pitch;

  float* operator[](int64_t row) const { return data + row * pitch; }
  Matrix from_row(int64_t row) const { return {(*this)[row], pitch}; }
};

struct Memory {
  int64_t rows, columns;  // of a state, padded
  int64_t tokens;         // of the longest window
  // For each token of a window. `reads` is decay * k, which reads the state of the token before.
  Matrix q, k, decay, reads, v, y;
  float* beta;
  Matrix states;  // one after the other, for each head of the task
  // Only for the backward pass. An error is v - S^T k, and an update is beta times that.
  Matrix grad_q, grad_k, grad_g, grad_y, grad_v, updates, grad_after;
  Matrix checkpoints, errors;  // for each window and head: the state before it, and its tokens' errors
  int64_t size = 0;

  // With null data, this only finds the size. `windows` is 0 for the forward pass.
  Memory(const Rule& rule, int64_t windows, float* data) {
    rows = round_up(rule.key_width, cpu::kCacheLineFloats), columns = round_up(rule.value_width, kMostColumns);
    // One more line in each row spreads a column over the cache's sets.
    const auto take = [&](int64_t count, int64_t width) {
      const Matrix taken{data ? data + size : nullptr, width + cpu::kCacheLineFloats};
      size += count * taken.pitch;
      return taken;
    };
    tokens = std::min(rule.length, kWindow);
    for (Matrix* one : {&q, &k, &decay, &reads}) *one = take(tokens, rows);
    for (Matrix* one : {&v, &y}) *one = take(tokens, columns);
    beta = take(1, kWindow).data;
    states = take((windows ? rule.group() : 1) * rows, columns);
    if (!windows) return;
    for (Matrix* one : {&grad_q, &grad_k, &grad_g}) *one = take(tokens, rows);
    for (Matrix* one : {&grad_y, &grad_v, &updates}) *one = take(tokens, columns);
    grad_after = take(rows, columns);
    checkpoints = take(windows * rule.group() * rows, columns);
    errors = take(windows * rule.group() * tokens, columns);
  }
};

// The tokens [first, first + count) of a row.
struct Window {
  int row, first, count;
};

inline Window window_at(const Span& span, int index) {
  const int first = span.begin + index * kWindow;
  return {span.row, first, std::min(kWindow, span.end - first)};
}

inline int count_windows(const Span& span) { return ceil_div(span.end - span.begin, kWindow); }

}  // namespace hk::delta
