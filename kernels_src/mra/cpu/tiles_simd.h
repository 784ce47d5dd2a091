// The steps of tiles.h for one instruction set.
#include "common/cpu/float16.h"
#include "common/cpu/padded_rows.h"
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

void load_rows(Rows& to, const Block& from) {
  with_type(from.dtype, [&]<class T>(T) { read_rows(static_cast<const T*>(from.data), from, to); });
}

void store_rows(const Block& to, const Rows& from) {
  with_type(to.dtype, [&]<class T>(T) { write_rows(static_cast<T*>(to.data), to, from); });
}

void scale_scores(Scores& scores, int rows, float scale) { scale_row(scores.at[0], rows * kBlock, scale); }

void scale_rows(Rows& rows, int64_t dim, const float* factors) {
  for (int i = 0; i < kBlock; ++i) scale_row(rows.at[i], dim, factors[i]);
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
  for (int i = 0; i < kBlock; ++i) dots[i] = dot(a.at[i], b.at[i], dim);
}

template <int... kLane>
HK_INLINE Words lane_bits(std::integer_sequence<int, kLane...>) {
  return Words{(1u << kLane)...};
}

// Zero in the lanes whose bit is not set, whatever they held.
HK_INLINE Floats where_set(uint32_t bits, int first_lane, Floats value) {
  return (bits & lane_bits(Lanes{}) << first_lane) != 0 ? value : Floats{};
}

void weigh(Scores& logits, const Meeting& meeting, Softmax& softmax, float* keep) {
  constexpr int kVectors = kBlock / kLanes;
  const Positions& keys = meeting.rows;
  Floats tops[kVectors], totals[kVectors] = {};
  std::memcpy(tops, softmax.tops, sizeof tops);
  for (int row = 0; row < keys.count; ++row) {
    HK_UNROLL
    for (int i = 0; i < kVectors; ++i) {
      const Floats logit = load(logits.at[row] + i * kLanes);
      tops[i] = logit > tops[i] ? logit : tops[i];
    }
  }
  for (int row = 0; row < keys.count; ++row) {
    HK_UNROLL
    for (int i = 0; i < kVectors; ++i) {
      float* at = logits.at[row] + i * kLanes;
      const Floats weight =
          where_set(meeting.pairs[row], i * kLanes, keys.tokens[row] * exp_of_negative(load(at) - tops[i]));
      store(at, weight);
      totals[i] += weight;
    }
  }
  for (int i = 0, lane = 0; i < kVectors; ++i, lane += kLanes) {
    const Floats kept = exp_of_negative(load(softmax.tops + lane) - tops[i]);
    store(keep + lane, kept);
    store(softmax.tops + lane, tops[i]);
    store(softmax.sums + lane, fma(load(softmax.sums + lane), kept, totals[i]));
  }
}

template <bool kQueries>
void weigh_backward(Scores& logits, Scores& grads, const Meeting& meeting, const QueryTerms& terms, float scale) {
  const Positions& queries = kQueries ? meeting.lanes : meeting.rows;
  float log_sums[Positions::kMost], deltas[Positions::kMost];
  for (int i = 0; i < queries.count; ++i) {
    log_sums[i] = terms.log_sums[queries.at[i]];
    deltas[i] = terms.deltas[queries.at[i]];
  }
  for (int row = 0; row < meeting.rows.count; ++row) {
    HK_UNROLL
    for (int lane = 0; lane < kBlock; lane += kLanes) {
      const Floats log_sum = kQueries ? load(log_sums + lane) : splat(log_sums[row]);
      const Floats delta = kQueries ? load(deltas + lane) : splat(deltas[row]);
      const Floats tokens = kQueries ? splat(meeting.rows.tokens[row]) : load(meeting.lanes.tokens + lane);
      float *logit = logits.at[row] + lane, *grad = grads.at[row] + lane;
      const Floats share = tokens * exp_of_negative(load(logit) - log_sum);
      store(logit, where_set(meeting.pairs[row], lane, share));
      store(grad, where_set(meeting.pairs[row], lane, scale * share * (load(grad) - delta)));
    }
  }
}
