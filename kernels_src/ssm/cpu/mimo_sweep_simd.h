// The recurrence itself. In fp32, token by token takes no more arithmetic than matrix products over chunks would.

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

// A slab of columns stays in the first cache for all tokens.
template <int kRank>
[[gnu::noinline]] void sweep_rank(const Sweep& sweep) {
  constexpr int kRegisters = kLanes == 16 ? 32 : 16, kVectors = 4 * kRank + 4 <= kRegisters ? 2 : 1;
  const Matrix matrix = sweep.matrix;
  const int64_t down = sweep.probes.length;
  for (int64_t column = 0; column < matrix.columns; column += kVectors * kLanes) {
    for (int64_t i = 0; i < sweep.tokens; ++i) {
      const int64_t token = sweep.reverse ? sweep.tokens - 1 - i : i;
      const Floats decay = splat(sweep.decays[token]);
      const float weight = sweep.weights ? sweep.weights[token] : 1;
      Floats right[kRank][kVectors], sums[kRank][kVectors];
      HK_UNROLL
      for (int r = 0; r < kRank; ++r) {
        HK_UNROLL
        for (int j = 0; j < kVectors; ++j) {
          right[r][j] = weight * load(sweep.right(token, r) + column + j * kLanes);
          sums[r][j] = Floats{};
        }
      }
      const float *probe = sweep.probes(token), *left = sweep.left(token), *end = probe + matrix.rows;
      for (float* row = matrix.data + column; probe < end; ++probe, ++left, row += matrix.stride) {
        Floats decayed[kVectors], updated[kVectors];
        HK_UNROLL
        for (int j = 0; j < kVectors; ++j) updated[j] = decayed[j] = decay * load(row + j * kLanes);
        HK_UNROLL
        for (int r = 0; r < kRank; ++r) {
          const Floats reading = splat(probe[r * down]), writing = splat(left[r * down]);
          HK_UNROLL
          for (int j = 0; j < kVectors; ++j) {
            sums[r][j] = fma(reading, decayed[j], sums[r][j]);
            updated[j] = fma(writing, right[r][j], updated[j]);
          }
        }
        HK_UNROLL
        for (int j = 0; j < kVectors; ++j) store(row + j * kLanes, updated[j]);
      }
      HK_UNROLL
      for (int r = 0; r < kRank; ++r) {
        HK_UNROLL
        for (int j = 0; j < kVectors; ++j) store(sweep.out(token, r) + column + j * kLanes, sums[r][j]);
      }
    }
  }
}

inline void run(const Sweep& sweep, int64_t rank) {
  with_rank(rank, [&](auto constant) { sweep_rank<constant()>(sweep); });
}

// From dense [rows, count], or from zeros if that is null.
inline void read_matrix(const Matrix& to, const float* from, int64_t count) {
  for (int64_t row = 0; row < to.rows; ++row) read_row(to.row(row), {from, Dtype::kFloat32, row * count}, count);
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
  if (!from || count < to.columns) std::fill_n(to.data, to.rows * to.stride, 0.f);
  if (from) transpose_matrix(to.data, to.stride, from, stride, count, to.rows);
}
