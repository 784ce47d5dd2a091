// The SIMD source of rope.cpp. The compiler turns the loops over floats into vectors.

#include "common/cpu/float16.h"

void split_pairs(float* __restrict row, float* __restrict spare, int64_t pairs) {
  for (int64_t i = 0; i < pairs; ++i) spare[i] = row[2 * i], spare[pairs + i] = row[2 * i + 1];
  std::memcpy(row, spare, 2 * pairs * sizeof(float));
}

void join_pairs(float* __restrict row, float* __restrict spare, int64_t pairs) {
  for (int64_t i = 0; i < pairs; ++i) spare[2 * i] = row[i], spare[2 * i + 1] = row[pairs + i];
  std::memcpy(row, spare, 2 * pairs * sizeof(float));
}

// With an entry for each feature of split pairs.
void load_table(const Rope& rope, const void* table, int64_t start, float* row, float* spare) {
  const int64_t pairs = rope.rotary_dim / 2;
  with_type(rope.table_dtype,
            [&]<class T>(T) { convert(row, static_cast<const T*>(table) + start, rope.table_width); });
  if (rope.table_width == pairs) {
    std::memcpy(row + pairs, row, pairs * sizeof(float));
  } else if (!rope.split_output) {
    split_pairs(row, spare, pairs);
  }
}

void normalize(float* __restrict head, const float* __restrict gains, int64_t width, float eps) {
  Floats squares = {};
  for (int64_t i = 0; i < width; i += kLanes) squares += load(head + i, width - i) * load(head + i, width - i);
  const float scale = 1 / std::sqrt(sum(squares) / width + eps);
  for (int64_t i = 0; i < width; ++i) head[i] *= scale * gains[i];
}

void turn(float* __restrict a, float* __restrict b, const float* __restrict cos, const float* __restrict sin,
          int64_t pairs) {
  for (int64_t i = 0; i < pairs; ++i) {
    const float first = a[i], second = b[i];
    a[i] = first * cos[i] - second * sin[i], b[i] = second * cos[pairs + i] + first * sin[pairs + i];
  }
}

void turn_tokens(Span span, const Rope& rope, const float* const (&gains)[2], Workspace rows) {
  const int64_t pairs = rope.rotary_dim / 2, width = rope.head_dim;
  const bool split_from = rope.transposed ? rope.split_output : rope.split_input;
  const bool split_to = rope.transposed ? rope.split_input : rope.split_output;
  for (int64_t row = span.first; row < span.last; ++row) {
    const int64_t sequence = row / rope.tokens, token = row % rope.tokens;
    const int64_t start = sequence * rope.table_batch_stride + token * rope.table_width;
    load_table(rope, rope.cos, start, rows.cos, rows.spare);
    load_table(rope, rope.sin, start, rows.sin, rows.spare);
    for (int64_t i = 0; i < (rope.transposed ? pairs : 0); ++i) {
      rows.sin[i] = -std::exchange(rows.sin[pairs + i], -rows.sin[i]);
    }
    for (const int side : {0, 1}) {
      const Heads& heads = side ? rope.k : rope.q;
      with_type(rope.dtype, [&]<class T>(T) {
        for (int64_t head = 0; head < heads.count; ++head) {
          const int64_t offset = sequence * heads.batch_stride + token * heads.token_stride + head * heads.head_stride;
          convert(rows.head, static_cast<const T*>(heads.data) + offset, width);
          if (rope.normalize) normalize(rows.head, gains[side], width, rope.eps);
          if (!split_from) split_pairs(rows.head, rows.spare, pairs);
          turn(rows.head, rows.head + pairs, rows.cos, rows.sin, pairs);
          if (!split_to) join_pairs(rows.head, rows.spare, pairs);
          convert(static_cast<T*>(heads.out) + (row * heads.count + head) * width, rows.head, width);
        }
      });
    }
  }
}
