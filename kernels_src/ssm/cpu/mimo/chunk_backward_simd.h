// The backward pass of a chunk. With G the gradient of U after it, and B = M * (grad_o @ v.T),
//
//   grad_q = from_start * (grad_o @ U) + B @ k                grad_k = writes * (v @ G) + B.T @ q
//   grad_v = writes * (k @ G.T) + (M * (q @ k.T)).T @ grad_o + skip * grad_o

struct ChunkBackward : Chunk {
  using Chunk::Chunk;

  // Of each token: the gradients of its scalars.
  float grad_log_decay[kChunkRows], grad_now[kChunkRows], grad_later[kChunkRows];

  // block.o holds its own gradient. Leaves those of v, k and q, and takes carry.grad to before the chunk.
  void run(const BackwardBlock& own, const Carry& carry, const Matrix& state) {
    const RankRows& grad_o = block.o;
    const State before{state}, grad{carry.grad};
    Square scores, grad_scores, terms;
    find_pairs(scores, block.q, block.k);
    find_pairs(grad_scores, grad_o, block.v);
    for (int64_t i = 0; i < rows; ++i) {
      *own.grads.skip += grad_scores.at[i][i];
      for (int lane = 0; lane < kChunkRows; lane += kLanes) {
        const Floats term = load(scores.at[i] + lane) * load(grad_scores.at[i] + lane);
        store(terms.at[i] + lane, load(token_of + lane) <= token_of[i] ? term : Floats{});
      }
    }
    weigh(scores);
    weigh(grad_scores);

    alignas(64) float reads[kChunkRows], written[kChunkRows] = {};
    read(grad_o, before.factor().transposed(), s.width, block.q.length);
    for (int64_t i = 0; i < rows; ++i) reads[i] = from_start[i] * dot(row(block.q, i), block.sums(i), block.q.length);
    combine(carry.grad_c, from_start, grad_scores.factor(), block.k);

    read(block.v, grad.factor().transposed(), s.width, block.k.length);
    for (int64_t i = 0; i < rows; ++i) written[i] = dot(row(block.k, i), block.sums(i), block.k.length);
    combine(carry.grad_b, writes, grad_scores.factor().transposed(), block.q);

    read(block.k, grad.factor(), s.states, block.v.length);
    combine(own.grad_v, writes, scores.factor().transposed(), grad_o);
    add_row(own.grad_v(first), grad_o(first), rows * grad_o.length, *block.weights.skip);

    find_scalars(terms, reads, written, total * inner_product(carry.grad, state));
    advance(carry.grad, grad, from_start, grad_o, block.q);
  }

 private:
  // A token's decay touches the pairs that straddle it, the later reads of U, the earlier writes, and U itself. Only
  // those are summed: a difference over the whole chunk would keep the rounding errors of all other terms.
  void find_scalars(const Square& terms, const float* reads, const float* written, float through_state) {
    // Of each row's write: what it is worth to the tokens from t on, with its `later` and without.
    alignas(64) float weighed[kChunkRows], bare[kChunkRows];
    for (int lane = 0; lane < kChunkRows; lane += kLanes) {
      store(weighed + lane, load(writes + lane) * load(written + lane));
      store(bare + lane, load(to_end + lane) * load(written + lane));
    }
    for (int t = tokens - 1; t >= 0; --t) {
      const int64_t begin = t * s.rank, end = begin + s.rank;
      grad_later[t] = std::accumulate(bare + begin, bare + end, 0.f);
      through_state = std::accumulate(reads + begin, reads + end, through_state);
      Floats own = {}, straddling = {};
      for (int lane = 0; lane < kChunkRows; lane += kLanes) {
        const Floats token = load(token_of + lane);
        Floats term = {};
        for (int64_t i = begin; i < end; ++i) term += load(terms.at[i] + lane);
        add_to(bare + lane, term * load(decays.at[t] + lane));
        add_to(weighed + lane, term * load(weights.at[t] + lane));
        own += token == float(t) ? term : Floats{};
        straddling += token < float(t) ? load(weighed + lane) : Floats{};
      }
      grad_now[t] = sum(own);
      grad_log_decay[t] = through_state + sum(straddling);
    }
  }
};
