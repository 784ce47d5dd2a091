// The backward pass of one head's block, in four sweeps: U forward and its gradient G in reverse, each from both sides.
//
// The gradients of log_decay and of the turns are sums over G * U before a token, but the two are never at hand
// together. From one token to the next, though, those sums change only by products of vectors. So they are taken in
// full at the end of each block, and followed back from there.
#include "cpu/mimo/block_simd.h"

struct HeadBackward : HeadBlock {
  const Backward& pass;
  const BackwardBlock& own;
  const Carry& carry;

  HeadBackward(const Backward& whole, const BackwardBlock& memory, const Carry& carried, const Place& place)
      : HeadBlock(whole.scan, memory, place), pass(whole), own(memory), carry(carried) {}

  // Leaves the gradient of each token's o in its place.
  void through_outputs(const float* checkpoint) const {
    const bool needs_o = output.gated || output.norm_width || scan.per_head.w_o;
    if (needs_o) {
      read_transposed(block.transposed, checkpoint, s.states, s.width);
      find_outputs();
    }
    for (int64_t t = 0; t < at.count; ++t) {
      const Source grad_y = source(pass.grad_y, t, at.head);
      if (!needs_o) {
        for (int64_t r = 0; r < s.rank; ++r) read_row(block.o(t, r), grad_y, s.width);
        continue;
      }
      read_row(block.y(0), grad_y, s.width);
      read_row(block.z(0), source(scan.z, t, at.head), s.width);
      output.backward(block.o(t), own.grad_row, own.grads, block.y(0), block.z(0), block.weights);
      if (output.gated) write_row(pass.grads.z, scan.dtype, index(t) * s.width, own.grad_row, s.width);
    }
  }

  // Returns the sum of G * U after the block's last token, and leaves that token's cross products in own.turns.
  double through_states(const float* checkpoint) const {
    const int64_t count = at.count;
    const RankRows& grad_o = block.o;
    read_matrix(own.state, checkpoint, s.states);
    run({own.state, block.decays, block.later, grad_o, block.v, block.k, carry.grad_c, count, false}, s.rank);

    // The carried gradient has yet to pass through the decay of the token after the block.
    const float next = at.begin + count < s.length ? std::exp(scan.per_token.log_decay[index(count)]) : 1;
    block.decays[count] = next;
    double product = 0;
    std::fill_n(own.turns, padded(s.angles), 0.f);
    for (int64_t p = 0; p < s.width; ++p) {
      product += next * dot(carry.grad.row(p), own.state.row(p), own.state.columns);
      pairs.add_cross(own.turns, carry.grad.row(p), own.state.row(p), next);
    }

    read_transposed(block.transposed, carry.grad.data, carry.grad.stride, s.width);
    run({block.transposed, block.decays + 1, nullptr, block.k, block.q, grad_o, own.grad_v, count, true}, s.rank);
    run({carry.grad, block.decays + 1, nullptr, block.v, grad_o, block.q, carry.grad_b, count, true}, s.rank);
    return product;
  }

  // Takes the sums over G * U from after the token to before it. The vectors hold what the sweeps read.
  void token_scalars(int64_t t, double& product) const {
    const float later = block.later[t], grad_later = dot(block.v(t), own.grad_v(t), block.v.token_stride);
    product += double(dot(block.q(t), carry.grad_c(t), block.q.token_stride)) - double(later) * grad_later;
    for (int64_t r = 0; r < s.rank && s.angles > 0; ++r) {
      pairs.add_cross(own.turns, block.q(t, r), carry.grad_c(t, r), 1);
      pairs.add_cross(own.turns, carry.grad_b(t, r), block.k(t, r), -later);
    }
    if (block.decays[t] == 0) {  // Nothing passes, so no rounding error may either.
      product = 0;
      std::fill_n(own.turns, padded(s.angles), 0.f);
    }
    pass.grads.per_token.later[index(t)] = grad_later;
    pass.grads.per_token.log_decay[index(t)] = product;
    if (s.angles > 0) std::copy_n(own.turns, s.angles, pass.grads.turns + index(t) * s.angles);
  }

  // Adds what the token reads of its own write, and goes on to x, b and c.
  void token_vectors(int64_t t) const {
    const int64_t width = block.v.length, states = block.k.length;
    const float now = scan.per_token.now[index(t)];
    scale_row(own.grad_v(t), block.v.token_stride, block.later[t]);
    scale_row(carry.grad_b(t), block.k.token_stride, block.later[t]);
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
  tokens.through_outputs(checkpoint);
  double product = tokens.through_states(checkpoint);
  for (int64_t t = at.count - 1; t >= 0; --t) {
    tokens.token_scalars(t, product);
    tokens.token_vectors(t);
  }
  add_row(totals.b_bias, own.grads.b_bias, totals.size);

  if (at.begin > 0 || !pass.grads.first) return;
  for (int64_t p = 0; p < s.width; ++p) {
    scale_row(carry.grad.row(p), carry.grad.columns, own.decays[0]);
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
