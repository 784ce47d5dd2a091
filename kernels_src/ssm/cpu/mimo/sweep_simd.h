// The recurrence, token by token. In fp32, that takes no more arithmetic than matrix products over chunks would.

// For each token, and with sums over the ranks r:
//
//   matrix *= decay;  out_r = probe_r @ matrix;  matrix += weight * outer(left_r, right_r)
//
// The probes and `left` run down the matrix, so no sum crosses the lanes of a vector. To read it from the other
// side takes a second sweep, on the transposed matrix.
struct Sweep {
  const Matrix& matrix;
  const float *decays, *weights;  // null weights are 1
  const RankRows &probes, &left, &right, &out;
  int64_t tokens;
  bool reverse;
};

// Takes kVectors of each row through kTokens tokens, from the sweep's `done`th on, with one load and one store.
template <int kRank, int kVectors, int kTokens>
HK_INLINE void sweep_tokens(const Sweep& sweep, int64_t column, int64_t done) {
  const int64_t first = sweep.reverse ? sweep.tokens - 1 - done : done, direction = sweep.reverse ? -1 : 1;
  Floats decays[kTokens], right[kTokens][kRank][kVectors], sums[kTokens][kRank][kVectors];
  HK_UNROLL
  for (int t = 0; t < kTokens; ++t) {
    const int64_t token = first + t * direction;
    const float weight = sweep.weights ? sweep.weights[token] : 1;
    decays[t] = splat(sweep.decays[token]);
    HK_UNROLL
    for (int i = 0; i < kRank * kVectors; ++i) {
      const int r = i / kVectors, j = i % kVectors;
      right[t][r][j] = weight * load(sweep.right(token, r) + column + j * kLanes);
      sums[t][r][j] = Floats{};
    }
  }
  const int64_t stride = sweep.matrix.stride, down = sweep.probes.length, along = direction * kRank * down;
  const float *probe = sweep.probes(first), *left = sweep.left(first), *end = probe + sweep.matrix.rows;
  for (float* row = sweep.matrix.data + column; probe < end; ++probe, ++left, row += stride) {
    Floats values[kVectors], decayed[kVectors];
    HK_UNROLL
    for (int j = 0; j < kVectors; ++j) values[j] = load(row + j * kLanes);
    HK_UNROLL
    for (int t = 0; t < kTokens; ++t) {
      HK_UNROLL
      for (int j = 0; j < kVectors; ++j) values[j] = decayed[j] = decays[t] * values[j];
      HK_UNROLL
      for (int r = 0; r < kRank; ++r) {
        const Floats reading = splat(probe[t * along + r * down]), writing = splat(left[t * along + r * down]);
        HK_UNROLL
        for (int j = 0; j < kVectors; ++j) {
          sums[t][r][j] = fma(reading, decayed[j], sums[t][r][j]);
          values[j] = fma(writing, right[t][r][j], values[j]);
        }
      }
    }
    HK_UNROLL
    for (int j = 0; j < kVectors; ++j) store(row + j * kLanes, values[j]);
  }
  HK_UNROLL
  for (int i = 0; i < kTokens * kRank * kVectors; ++i) {
    const int t = i / (kRank * kVectors), r = i / kVectors % kRank, j = i % kVectors;
    store(sweep.out(first + t * direction, r) + column + j * kLanes, sums[t][r][j]);
  }
}

// A slab of columns stays in the first cache for all tokens. The registers limit its width and the tokens per pass.
template <int kRank>
[[gnu::noinline]] void sweep_rank(const Sweep& sweep) {
  constexpr int kFree = (kLanes == 16 ? 32 : 16) - 6, kVectors = 4 * kRank + 1 <= kFree ? 2 : 1;
  constexpr int kTokens = std::clamp(kFree / (2 * kRank * kVectors + 1), 1, 4);
  for (int64_t column = 0; column < sweep.matrix.columns; column += kVectors * kLanes) {
    int64_t done = 0;
    if constexpr (kTokens > 1) {
      for (; done + kTokens <= sweep.tokens; done += kTokens)
        sweep_tokens<kRank, kVectors, kTokens>(sweep, column, done);
    }
    for (; done < sweep.tokens; ++done) sweep_tokens<kRank, kVectors, 1>(sweep, column, done);
  }
}

inline void run(const Sweep& sweep, int64_t rank) {
  with_rank(rank, [&](auto constant) { sweep_rank<constant()>(sweep); });
}

// From dense [rows, count], or from zeros if that is null.
inline void read_matrix(const Matrix& to, const float* from, int64_t count) {
  for (int64_t row = 0; row < to.rows; ++row) read_row(to.row(row), {from, Dtype::kFloat32, row * count}, count);
  std::fill(to.row(to.rows), to.row(padded(to.rows)), 0.f);
}

inline double inner_product(const Matrix& a, const Matrix& b) {
  double product = 0;
  for (int64_t row = 0; row < a.rows; ++row) product += dot(a.row(row), b.row(row), a.columns);
  return product;
}

// to[column, row] = from[row, column] for `rows` x `columns`. Writes nothing else, and reads nothing else.
[[gnu::noinline]] inline void transpose_matrix(float* to, int64_t to_stride, const float* from, int64_t from_stride,
                                               int64_t rows, int64_t columns) {
  for (int64_t row = 0; row < rows; row += kLanes) {
    for (int64_t column = 0; column < columns; column += kLanes) {
      Floats part[kLanes] = {};
      for (int i = 0; i < kLanes && row + i < rows; ++i) {
        part[i] = load(from + (row + i) * from_stride + column, columns - column);
      }
      transpose(part);
      for (int i = 0; i < kLanes && column + i < columns; ++i) {
        store(to + (column + i) * to_stride + row, part[i], rows - row);
      }
    }
  }
}

// From [count, to.rows], or from zeros if that is null.
inline void read_transposed(const Matrix& to, const float* from, int64_t stride, int64_t count) {
  std::fill(to.row(!from || count < to.columns ? 0 : to.rows), to.row(padded(to.rows)), 0.f);
  if (from) transpose_matrix(to.data, to.stride, from, stride, count, to.rows);
}
