// The forward pass of one head, a block of tokens at a time.
#include "cpu/mimo/head_simd.h"
#include "cpu/mimo/sweep_simd.h"
// This one needs the two above.
#include "cpu/mimo/chunk_simd.h"

// One head's tokens from one checkpoint to the next.
struct HeadBlock {
  const Scan& scan;
  const Sizes& s;
  const Block& block;
  const Pairs pairs;
  const Output output;
  Place at;

  HeadBlock(const Scan& whole, const Block& memory, const Place& place)
      : scan(whole),
        s(whole.sizes),
        block(memory),
        pairs(s, whole.pairing),
        output{s.rank, padded(s.width), whole.per_head.norm_w ? whole.norm_width : 0, whole.z.data != nullptr},
        at(place) {
    const auto view = [](const float* data, int64_t head_stride, int64_t rank_stride) {
      return View{data, Dtype::kFloat32, {head_stride, rank_stride, 1}};
    };
    const PerHead<const float>& given = whole.per_head;
    const int64_t biases = s.rank * s.states, weights = s.rank * s.width;
    const struct {
      View b_bias, c_bias, w_x, w_z, w_o, skip, norm_w;
    } views{view(given.b_bias, biases, s.states), view(given.c_bias, biases, s.states),
            view(given.w_x, weights, s.width),    view(given.w_z, weights, s.width),
            view(given.w_o, weights, s.width),    view(given.skip, 1, 1),
            view(given.norm_w, s.width, 1)};
    read_weights(block.weights, views, s, at.head);
  }

  // Into arrays of [batch, length, heads].
  int64_t index(int64_t token) const { return (at.batch * s.length + at.begin + token) * s.heads + at.head; }

  Source source(const Rows& rows, int64_t token, int64_t head, int64_t rank = 0) const {
    const int64_t position = at.batch * rows.batch_stride + (at.begin + token) * rows.token_stride;
    return {rows.data, scan.dtype, position + rank * rows.rank_stride + head * rows.head_stride};
  }

  float& score(int64_t token, int64_t r, int64_t u) const { return block.scores[(token * s.rank + r) * s.rank + u]; }

  void read_tokens() const {
    const int64_t group = at.head / (s.heads / s.groups);
    for (int64_t t = 0; t < at.count; ++t) {
      block.decays[t] = std::exp(scan.per_token.log_decay[index(t)]);
      block.now[t] = scan.per_token.now[index(t)];
      block.later[t] = scan.per_token.later[index(t)];
      read_row(block.x(t), source(scan.x, t, at.head), s.width);
    }
    for (int64_t t = 0; t < at.count; ++t) {
      project(block.v(t), block.x(t), block.weights, s.rank, block.v.length);
      for (int64_t r = 0; r < s.rank; ++r) {
        read_row(block.k(t, r), source(scan.b, t, group, r), s.states);
        read_row(block.q(t, r), source(scan.c, t, group, r), s.states);
      }
      if (scan.phases) cos_and_sin(block.cos(t), block.sin(t), scan.phases + index(t) * s.angles, s.angles);
      bias_and_turn(block, t, s.rank, pairs);
    }
  }

  // Whether the block goes by chunks, and not by tokens. In a product, a value that is not finite would reach the
  // tokens before it.
  bool goes_by_chunks() const {
    return scan.dtype == Dtype::kBFloat16 && cpu::bf16_unit() != cpu::Bf16Unit::kWidened &&
           at.count * s.rank >= kChunkRows / 2 && all_finite(block.v(0), at.count * block.v.token_stride);
  }

  void find_scores() const {
    for (int64_t t = 0; t < at.count; ++t) {
      for (int64_t r = 0; r < s.rank; ++r) {
        for (int64_t u = 0; u < s.rank; ++u) score(t, r, u) = dot(block.q(t, r), block.k(t, u), block.k.length);
      }
    }
  }

  // Both take the transposed U through the block, and leave each token's o. The second needs the scores.
  void outputs_by_chunks() const {
    const State state{block.transposed, true};
    for (int64_t first = 0; first < at.count; first += chunk_tokens(s)) {
      const Chunk chunk(block, s, first, at.count);
      chunk.find_outputs(state);
      chunk.write(state.matrix, state);
    }
  }

  void outputs_by_tokens() const {
    run({block.transposed, block.decays, block.later, block.q, block.k, block.v, block.o, at.count, false}, s.rank);
    for (int64_t t = 0; t < at.count; ++t) {
      for (int64_t r = 0; r < s.rank; ++r) {
        for (int64_t u = 0; u < s.rank; ++u) {
          add_row(block.o(t, r), block.v(t, u), block.v.length,
                  block.now[t] * score(t, r, u) + (u == r ? *block.weights.skip : 0));
        }
      }
    }
  }
};

void scan_head(const Scan& scan, const Block& block, int64_t batch, int64_t head, const float* first, void* y,
               float* last, float* checkpoints) {
  const Sizes& s = scan.sizes;
  const int64_t size = s.width * s.states, interval = checkpoint_interval(s.rank), unit = batch * s.heads + head;
  const Matrix& state = block.transposed;
  const auto save = [&](float* to) { transpose_matrix(to, s.states, state.data, state.stride, s.states, s.width); };
  read_transposed(state, first ? first + unit * size : nullptr, s.states, s.width);
  HeadBlock tokens(scan, block, {batch, head, 0, 0});
  for (int64_t begin = 0; begin < s.length; begin += interval) {
    if (checkpoints) save(checkpoints + (unit * ceil_div(s.length, interval) + begin / interval) * size);
    tokens.at = {batch, head, begin, std::min(interval, s.length - begin)};
    tokens.read_tokens();
    if (tokens.goes_by_chunks()) {
      tokens.outputs_by_chunks();
    } else {
      tokens.find_scores();
      tokens.outputs_by_tokens();
    }
    for (int64_t t = 0; t < tokens.at.count; ++t) {
      if (scan.z.data) read_row(block.z(0), tokens.source(scan.z, t, head), s.width);
      tokens.output.forward(block.y(0), block.o(t), block.z(0), block.weights);
      write_row(y, scan.dtype, tokens.index(t) * s.width, block.y(0), s.width);
    }
  }
  if (last) save(last + unit * size);
}
