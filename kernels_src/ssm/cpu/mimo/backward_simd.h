// The backward pass of one head's block, by chunks or by tokens.
//
// By tokens it takes four sweeps: U forward and its gradient G in reverse, each from both sides. The gradients of
// log_decay and of the turns are sums over G * U before a token, but the two are never at hand together. From one token
// to the next, though, those sums change only by products of vectors. So they are taken in full at the end of each
// block, and followed back from there. By chunks, the turns are followed back from the end of each chunk.
#include "cpu/mimo/block_simd.h"
#include "cpu/mimo/chunk_backward_simd.h"

struct HeadBackward : HeadBlock {
  const Backward& pass;
  const BackwardBlock& own;
  const Carry& carry;

  HeadBackward(const Backward& whole, const BackwardBlock& memory, const Carry& carried, const Place& place)
      : HeadBlock(whole.scan, memory, place), pass(whole), own(memory), carry(carried) {}

  // Both leave the gradients of v, k and q, and take carry.grad to before the block.
  void by_chunks(const float* checkpoint) const {
    const int64_t each = chunk_tokens(s), chunks = ceil_div(at.count, each);
    read_matrix(own.state(0), checkpoint, s.states);
    for (int64_t i = 0; i < chunks; ++i) {
      const Chunk chunk(block, s, i * each, at.count);
      if (needs_o()) chunk.find_outputs({own.state(i)});
      if (i + 1 < chunks || s.angles > 0) chunk.write(own.state(i + 1), {own.state(i)});
    }
    through_outputs();
    for (int64_t i = chunks - 1; i >= 0; --i) {
      ChunkBackward chunk(block, s, i * each, at.count);
      start_turns(own.state(i + 1));
      chunk.run(own, carry, own.state(i));
      for (int64_t t = chunk.tokens - 1; t >= 0; --t) {
        const int64_t token = chunk.first + t;
        pass.grads.per_token.log_decay[index(token)] = chunk.grad_log_decay[t];
        pass.grads.per_token.now[index(token)] = chunk.grad_now[t];
        pass.grads.per_token.later[index(token)] = chunk.grad_later[t];
        follow_turns(token);
      }
    }
  }

  void by_tokens(const float* checkpoint) const {
    find_scores();
    if (needs_o()) {
      read_transposed(block.transposed, checkpoint, s.states, s.width);
      outputs_by_tokens();
    }
    through_outputs();
    double product = through_states(checkpoint);
    for (int64_t t = at.count - 1; t >= 0; --t) {
      token_scalars(t, product);
      add_own_write(t);
    }
  }

  // From the gradients of v, k and q to those of x, b and c.
  void through_inputs(int64_t t) const {
    const int64_t width = block.v.length;
    std::fill_n(own.grad_row, width, 0.f);
    for (int64_t r = 0; r < s.rank; ++r) {
      pairs.turn(carry.grad_b(t, r), block.cos(t), block.sin(t), -1);
      pairs.turn(carry.grad_c(t, r), block.cos(t), block.sin(t), -1);
      for (int64_t p = 0; p < width; p += kLanes) {
        const Floats grad_v = load(own.grad_v(t, r) + p);
        add_to(own.grad_row + p, grad_v * load(block.weights.w_x + r * width + p));
        add_to(own.grads.w_x + r * width + p, grad_v * load(block.x(t) + p));
      }
    }
    add_row(own.grads.b_bias, carry.grad_b(t), block.k.token_stride);
    add_row(own.grads.c_bias, carry.grad_c(t), block.q.token_stride);
    write_row(pass.grads.x, scan.dtype, index(t) * s.width, own.grad_row, s.width);
  }

 private:
  bool needs_o() const { return output.gated || output.norm_width || scan.per_head.w_o; }

  // Leaves the gradient of each token's o in its place.
  void through_outputs() const {
    for (int64_t t = 0; t < at.count; ++t) {
      const Source grad_y = source(pass.grad_y, t, at.head);
      if (!needs_o()) {
        for (int64_t r = 0; r < s.rank; ++r) read_row(block.o(t, r), grad_y, s.width);
        continue;
      }
      read_row(block.y(0), grad_y, s.width);
      read_row(block.z(0), source(scan.z, t, at.head), s.width);
      output.backward(block.o(t), own.grad_row, own.grads, block.y(0), block.z(0), block.weights);
      if (output.gated) write_row(pass.grads.z, scan.dtype, index(t) * s.width, own.grad_row, s.width);
    }
  }

  // `state` is U where carry.grad is its gradient.
  void start_turns(const Matrix& state) const {
    std::fill_n(own.turns, padded(s.angles), 0.f);
    for (int64_t p = 0; p < s.width && s.angles > 0; ++p)
      pairs.add_cross(own.turns, carry.grad.row(p), state.row(p), 1);
  }

  // From after the token to before it. What the token reads of its own write cancels, if the gradients include it.
  void follow_turns(int64_t t) const {
    if (s.angles == 0) return;
    for (int64_t r = 0; r < s.rank; ++r) {
      pairs.add_cross(own.turns, block.q(t, r), carry.grad_c(t, r), 1);
      pairs.add_cross(own.turns, carry.grad_b(t, r), block.k(t, r), -1);
    }
    // Where nothing passes, no rounding error may either.
    if (block.decays[t] == 0) std::fill_n(own.turns, padded(s.angles), 0.f);
    std::copy_n(own.turns, s.angles, pass.grads.turns + index(t) * s.angles);
  }

  // Returns the sum of G * U after the block's last token.
  double through_states(const float* checkpoint) const {
    const int64_t count = at.count;
    const RankRows& grad_o = block.o;
    const Matrix& state = own.first_state;
    read_matrix(state, checkpoint, s.states);
    run({state, block.decays, block.later, grad_o, block.v, block.k, carry.grad_c, count, false}, s.rank);
    const double product = inner_product(carry.grad, state);
    start_turns(state);

    // In reverse, a token meets the decay of the one after it.
    block.decays[count] = 1;
    read_transposed(block.transposed, carry.grad.data, carry.grad.stride, s.width);
    run({block.transposed, block.decays + 1, nullptr, block.k, block.q, grad_o, own.grad_v, count, true}, s.rank);
    run({carry.grad, block.decays + 1, nullptr, block.v, grad_o, block.q, carry.grad_b, count, true}, s.rank);
    for (int64_t p = 0; p < s.width; ++p) scale_row(carry.grad.row(p), carry.grad.columns, block.decays[0]);
    return product;
  }

  // Takes the sums over G * U from after the token to before it. The vectors hold what the sweeps read.
  void token_scalars(int64_t t, double& product) const {
    const float later = block.later[t], grad_later = dot(block.v(t), own.grad_v(t), block.v.token_stride);
    product += double(dot(block.q(t), carry.grad_c(t), block.q.token_stride)) - double(later) * grad_later;
    if (block.decays[t] == 0) product = 0;
    pass.grads.per_token.later[index(t)] = grad_later;
    pass.grads.per_token.log_decay[index(t)] = product;
    scale_row(own.grad_v(t), block.v.token_stride, later);
    scale_row(carry.grad_b(t), block.k.token_stride, later);
    follow_turns(t);
  }

  // Adds what the token reads of its own write.
  void add_own_write(int64_t t) const {
    const int64_t width = block.v.length, states = block.k.length;
    const float now = block.now[t];
    float grad_now = 0;
    for (int64_t r = 0; r < s.rank; ++r) {
      for (int64_t u = 0; u < s.rank; ++u) {
        const float* grad_o = block.o(t, r);
        const float grad_score = dot(grad_o, block.v(t, u), width);
        grad_now += grad_score * score(t, r, u);
        if (u == r) *own.grads.skip += grad_score;
        add_row(own.grad_v(t, u), grad_o, width, now * score(t, r, u) + (u == r ? *block.weights.skip : 0));
        add_row(carry.grad_b(t, u), block.q(t, r), states, now * grad_score);
        add_row(carry.grad_c(t, r), block.k(t, u), states, now * grad_score);
      }
    }
    pass.grads.per_token.now[index(t)] = grad_now;
  }
};

// A head's blocks come last to first. `totals` gathers the gradients of its weights.
void block_backward(const Backward& pass, const BackwardBlock& own, const Carry& carry, const Weights& totals,
                    const Place& at) {
  const Sizes& s = pass.scan.sizes;
  const int64_t size = s.width * s.states, interval = checkpoint_interval(s.rank), unit = at.batch * s.heads + at.head;
  const float* checkpoint = pass.checkpoints + (unit * ceil_div(s.length, interval) + at.begin / interval) * size;
  if (at.begin + at.count == s.length) {
    read_matrix(carry.grad, pass.grad_last ? pass.grad_last + unit * size : nullptr, s.states);
    std::fill_n(totals.b_bias, totals.size, 0.f);
  }
  std::fill_n(own.grads.b_bias, own.grads.size, 0.f);

  const HeadBackward tokens(pass, own, carry, at);
  tokens.read_tokens();
  tokens.goes_by_chunks() ? tokens.by_chunks(checkpoint) : tokens.by_tokens(checkpoint);
  for (int64_t t = at.count - 1; t >= 0; --t) tokens.through_inputs(t);
  add_row(totals.b_bias, own.grads.b_bias, totals.size);

  if (at.begin > 0 || !pass.grads.first) return;
  for (int64_t p = 0; p < s.width; ++p) {
    std::copy_n(carry.grad.row(p), s.states, pass.grads.first + unit * size + p * s.states);
  }
}

// The gradients of b and c for some tokens of a block: the sums over a group's heads, whose carries begin at `slot`.
void sum_heads(const Backward& pass, const Pool<Carry>& carries, int64_t slot, int64_t batch, int64_t group,
               int64_t begin, int64_t from, int64_t to) {
  const Sizes& s = pass.scan.sizes;
  const Carry total = carries[slot];
  for (int64_t head = 1; head < s.heads / s.groups; ++head) {
    const Carry other = carries[slot + head];
    add_row(total.grad_b(from), other.grad_b(from), (to - from) * total.grad_b.token_stride);
    add_row(total.grad_c(from), other.grad_c(from), (to - from) * total.grad_c.token_stride);
  }
  for (int64_t t = from; t < to; ++t) {
    for (int64_t r = 0; r < s.rank; ++r) {
      const int64_t offset = (((batch * s.length + begin + t) * s.rank + r) * s.groups + group) * s.states;
      write_row(pass.grads.b, pass.scan.dtype, offset, total.grad_b(t, r), s.states);
      write_row(pass.grads.c, pass.scan.dtype, offset, total.grad_c(t, r), s.states);
    }
  }
}
