// The steps of tiles.h for one instruction set.
#include "common/cpu/float16.h"
#include "common/cpu/vector_math.h"

// Rows are filled with zeros up to a whole vector.
template <class T>
void read_rows(const T* data, const Block& block, Rows& rows) {
  const int64_t dim = block.dim, whole = dim / kLanes * kLanes;
  for (int i = 0; i < kBlock; ++i) {
    if (!(block.present >> i & 1)) {
      std::fill_n(rows.at[i], round_up(dim, kLanes), 0.f);
      continue;
    }
    const T* row = data + i * block.row_stride;
    for (int64_t d = 0; d < whole; d += kLanes) store(rows.at[i] + d, load(row + d));
    if (whole < dim) {
      T rest[kLanes] = {};
      std::copy(row + whole, row + dim, rest);
      store(rows.at[i] + whole, load(rest));
    }
  }
}

template <class T>
void write_rows(T* data, const Block& block, const Rows& rows) {
  const int64_t dim = block.dim, whole = dim / kLanes * kLanes;
  for (int i = 0; i < block.rows; ++i) {
    T* row = data + i * block.row_stride;
    if (!(block.present >> i & 1)) {
      std::fill_n(row, dim, T{});
      continue;
    }
    for (int64_t d = 0; d < whole; d += kLanes) store(row + d, load(rows.at[i] + d));
    if (whole < dim) {
      T rest[kLanes];
      store(rest, load(rows.at[i] + whole));
      std::copy_n(rest, dim - whole, row + whole);
    }
  }
}

// Both sizes are rounded up to whole vectors.
void transpose_matrix(float* to, int64_t to_stride, const float* from, int64_t from_stride, int64_t rows,
                      int64_t columns) {
  for (int64_t row = 0; row < rows; row += kLanes) {
    for (int64_t column = 0; column < columns; column += kLanes) {
      Floats part[kLanes];
      HK_UNROLL
      for (int i = 0; i < kLanes; ++i) part[i] = load(from + (row + i) * from_stride + column);
      transpose(part);
      HK_UNROLL
      for (int i = 0; i < kLanes; ++i) store(to + (column + i) * to_stride + row, part[i]);
    }
  }
}

void load_rows(Rows& to, const Block& from) {
  with_type(from.dtype, [&]<class T>(T) { read_rows(static_cast<const T*>(from.data), from, to); });
}

void load_panel(Panel& to, const Block& from) {
  Rows rows;
  load_rows(rows, from);
  transpose_matrix(to.at, kBlock, rows.at[0], Rows::kStride, kBlock, from.dim);
}

void store_panel(const Block& to, const Panel& from) {
  Rows rows;
  transpose_matrix(rows.at[0], Rows::kStride, from.at, kBlock, to.dim, kBlock);
  with_type(to.dtype, [&]<class T>(T) { write_rows(static_cast<T*>(to.data), to, rows); });
}

// kRows rows of the product from `row` on, two vectors of each at a time.
template <int kRows, bool kAdd>
HK_INLINE void product_rows(float* out, const Factor& left, int64_t row, const float* right, float scale,
                            const float* keep) {
  const int64_t steps = left.steps, row_stride = left.row_stride, step_stride = left.step_stride;
  for (int lane = 0; lane < kBlock; lane += 2 * kLanes) {
    Floats sums[kRows][2] = {};
    const float* column = left.data + row * row_stride;
    for (int64_t step = 0; step < steps; ++step, column += step_stride) {
      const Floats low = load(right + step * kBlock + lane), high = load(right + step * kBlock + lane + kLanes);
      HK_UNROLL
      for (int i = 0; i < kRows; ++i) {
        const Floats factor = splat(column[i * row_stride]);
        sums[i][0] = fma(factor, low, sums[i][0]);
        sums[i][1] = fma(factor, high, sums[i][1]);
      }
    }
    HK_UNROLL
    for (int half = 0; half < 2; ++half) {
      const Floats kept = keep ? load(keep + lane + half * kLanes) : splat(1);
      HK_UNROLL
      for (int i = 0; i < kRows; ++i) {
        float* to = out + (row + i) * kBlock + lane + half * kLanes;
        store(to, kAdd ? fma(load(to), kept, scale * sums[i][half]) : scale * sums[i][half]);
      }
    }
  }
}

template <bool kAdd>
void product(float* out, const Factor& left, const float* right, float scale, const float* keep) {
  constexpr int kMostRows = kLanes == 16 ? 8 : 6;  // what the registers hold
  int64_t row = 0;
  for (; row + kMostRows <= left.rows && left.rows - row != kMostRows + 2; row += kMostRows) {
    product_rows<kMostRows, kAdd>(out, left, row, right, scale, keep);
  }
  for (; row + 4 <= left.rows; row += 4) product_rows<4, kAdd>(out, left, row, right, scale, keep);
  for (; row < left.rows; ++row) product_rows<1, kAdd>(out, left, row, right, scale, keep);
}

void sum_rows(float* sums, const Rows& rows, int64_t dim, const float* weights) {
  for (int64_t d = 0; d < dim; d += kLanes) {
    Floats parts[4] = {};
    HK_UNROLL
    for (int i = 0; i < kBlock; ++i) parts[i % 4] = fma(splat(weights[i]), load(rows.at[i] + d), parts[i % 4]);
    store(sums + d, (parts[0] + parts[1]) + (parts[2] + parts[3]), dim - d);
  }
}

void dot_rows(float* dots, const Rows& a, const Rows& b, int64_t dim) {
  for (int i = 0; i < kBlock; ++i) {
    Floats parts = {};
    for (int64_t d = 0; d < dim; d += kLanes) parts = fma(load(a.at[i] + d), load(b.at[i] + d), parts);
    dots[i] = sum(parts);
  }
}

template <int... kLane>
HK_INLINE Words lane_bits(std::integer_sequence<int, kLane...>) {
  return Words{(1u << kLane)...};
}

// Zero in the lanes whose bit is not set, whatever they held.
HK_INLINE Floats where_set(uint32_t bits, int first_lane, Floats value) {
  return (bits & lane_bits(Lanes{}) << first_lane) != 0 ? value : Floats{};
}

void weigh(Square& logits, const Pairs& pairs, uint32_t present, Softmax& softmax, float* keep) {
  for (int lane = 0; lane < kBlock; lane += kLanes) {
    float* column = logits.at + lane;
    const Floats old_top = load(softmax.tops + lane);
    Floats top = old_top, total = {};
    for (int j = 0; j < kBlock; ++j) {
      const Floats logit = load(column + j * kBlock);
      if (present >> j & 1) top = logit > top ? logit : top;
    }
    for (int j = 0; j < kBlock; ++j) {
      const Floats weight =
          where_set(pairs.lanes[j], lane, pairs.counts[j] * exp_of_negative(load(column + j * kBlock) - top));
      store(column + j * kBlock, weight);
      total += weight;
    }
    const Floats kept = exp_of_negative(old_top - top);
    store(keep + lane, kept);
    store(softmax.tops + lane, top);
    store(softmax.sums + lane, fma(load(softmax.sums + lane), kept, total));
  }
}

template <bool kQueries>
void weigh_backward(Square& logits, Square& grads, const Pairs& pairs, const QueryTerms& terms) {
  for (int lane = 0; lane < kBlock; lane += kLanes) {
    for (int row = 0; row < kBlock; ++row) {
      const Floats log_sum = kQueries ? load(terms.log_sums + lane) : splat(terms.log_sums[row]);
      const Floats delta = kQueries ? load(terms.deltas + lane) : splat(terms.deltas[row]);
      const Floats count = kQueries ? splat(pairs.counts[row]) : load(pairs.counts + lane);
      const int at = row * kBlock + lane;
      const Floats share = count * exp_of_negative(load(logits.at + at) - log_sum);
      store(logits.at + at, where_set(pairs.lanes[row], lane, share));
      store(grads.at + at, where_set(pairs.lanes[row], lane, share * (load(grads.at + at) - delta)));
    }
  }
}
