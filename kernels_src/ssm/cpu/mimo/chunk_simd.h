// The recurrence over a chunk of tokens, as matrix products in bf16. A row is one rank of one token. With M the weight
// of each pair of rows,
//
//   o = from_start * (q @ U.T) + (M * (q @ k.T)) @ v + skip * v          U = total * U + (writes * v).T @ k

using cpu::Factor;

// U or its gradient.
struct State {
  Matrix matrix;
  bool transposed = false;

  // As one vector for each place in the width.
  Factor factor() const { return {matrix.data, matrix.stride, transposed}; }
};

// A value for each pair of rows.
struct alignas(64) Square {
  float at[kChunkRows][kChunkRows];

  Factor factor() const { return {at, kChunkRows}; }
};

inline void multiply_rounded(Factor left, Factor right, int64_t rows, int64_t cols, int64_t depth, cpu::Sums sums) {
  left.dtype = right.dtype = Dtype::kFloat32;
  cpu::multiply({left, right, rows, cols, depth, Dtype::kBFloat16}, sums);
}

class Chunk {
 public:
  const Block& block;
  const Sizes& s;
  const int64_t first, tokens, rows;

  // Of each row. `to_end` is the decay after its token, and `writes` that times its `later`.
  alignas(64) float token_of[kChunkRows], from_start[kChunkRows], to_end[kChunkRows], writes[kChunkRows];
  float total = 1;
  Square decays, weights;  // by token and row: the decay between them, and M

  // The chunk that starts at token `begin` of a block of `count`.
  Chunk(const Block& memory, const Sizes& sizes, int64_t begin, int64_t count)
      : block(memory), s(sizes), first(begin), tokens(std::min(chunk_tokens(s), count - begin)), rows(tokens * s.rank) {
    alignas(64) float later[kChunkRows] = {};
    std::fill_n(token_of, kChunkRows, float(kChunkRows));
    for (int64_t t = 0, row = 0; t < tokens; ++t) {
      total *= block.decays[first + t];
      for (int64_t r = 0; r < s.rank; ++r, ++row) {
        token_of[row] = t, from_start[row] = total, later[row] = block.later[first + t];
      }
    }
    for (int lane = 0; lane < kChunkRows; lane += kLanes) {
      const Floats token = load(token_of + lane);
      Floats decay = {};
      for (int t = 0; t < tokens; ++t) {
        decay = token == float(t) ? splat(1) : decay * block.decays[first + t];
        store(decays.at[t] + lane, decay);
        store(weights.at[t] + lane, token == float(t) ? splat(block.now[first + t]) : decay * load(later + lane));
      }
      store(to_end + lane, decay);
      store(writes + lane, decay * load(later + lane));
    }
  }

  float* row(const RankRows& all, int64_t index) const { return all(first) + index * all.length; }
  Factor factor(const RankRows& all) const { return {all(first), all.length}; }

  // pairs[i][j] = dot(left[i], right[j])
  void find_pairs(Square& pairs, const RankRows& left, const RankRows& right) const {
    multiply_rounded(factor(left), factor(right), rows, rows, left.length, {pairs.at[0], kChunkRows});
  }

  // Multiplies by M. Later tokens become zero whatever they held.
  void weigh(Square& pairs) const {
    for (int64_t i = 0; i < rows; ++i) {
      for (int lane = 0; lane < kChunkRows; lane += kLanes) {
        const Floats weighed = load(pairs.at[i] + lane) * load(weights.at[int(token_of[i])] + lane);
        store(pairs.at[i] + lane, load(token_of + lane) <= token_of[i] ? weighed : Floats{});
      }
    }
  }

  // Leaves probes @ state in the rows of block.sums, which has `length` columns.
  void read(const RankRows& probes, Factor state, int64_t depth, int64_t length) const {
    multiply_rounded(factor(probes), state, rows, length, depth, {block.sums.data, block.sums.length});
  }

  // out = scales * block.sums + pairs @ values
  void combine(const RankRows& out, const float* scales, Factor pairs, const RankRows& values) const {
    const RankRows& sums = block.sums;
    for (int64_t i = 0; i < rows; ++i) scale_row(sums(i), out.length, scales[i]);
    multiply_rounded(pairs, factor(values).transposed(), rows, out.length, rows, {sums.data, sums.length, true});
    for (int64_t i = 0; i < rows; ++i) copy_row(row(out, i), sums(i), out.length);
  }

  // next = total * state + (scales * values).T @ keys. The two states may be one.
  void advance(const Matrix& next, const State& state, const float* scales, const RankRows& values,
               const RankRows& keys) const {
    for (int64_t i = 0; i < padded(next.rows); ++i) copy_row(next.row(i), state.matrix.row(i), next.columns, total);
    for (int64_t i = 0; i < rows; ++i) copy_row(block.sums(i), row(values, i), values.length, scales[i]);
    Factor left{block.sums.data, block.sums.length, true}, right = factor(keys).transposed();
    if (state.transposed) std::swap(left, right);
    multiply_rounded(left, right, next.rows, next.columns, rows, {next.data, next.stride, true});
  }

  // From U as it is before the chunk.
  void find_outputs(const State& state) const {
    Square scores;
    find_pairs(scores, block.q, block.k);
    weigh(scores);
    read(block.q, state.factor(), s.states, block.o.length);
    combine(block.o, from_start, scores.factor(), block.v);
    add_row(block.o(first), block.v(first), rows * block.v.length, *block.weights.skip);
  }

  void write(const Matrix& next, const State& state) const { advance(next, state, writes, block.v, block.k); }
};
