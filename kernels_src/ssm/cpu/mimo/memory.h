// The working memory of the selective scan on the CPU.
//
// Rows are in fp32 and padded with zeros to whole slabs, so that no inner loop has a remainder.
#pragma once

#include <cmath>
#include <numeric>

#include "common/cpu/flush_to_zero.h"
#include "common/cpu/matmul.h"
#include "common/cpu/memory.h"
#include "common/cpu/parallel.h"
#include "common/cpu/simd.h"
#include "mimo/mimo.h"

namespace hk::ssm::mimo_cpu {

constexpr int64_t kLine = cpu::kCacheLineFloats;

inline int64_t padded(int64_t count) { return round_up(count, 2 * kLine); }

// Hands out consecutive parts of a buffer. Without one, it only measures them.
class Arena {
 public:
  explicit Arena(float* data = nullptr) : data_(data) {}

  float* take(int64_t count) {
    float* part = data_ ? data_ + used_ : nullptr;
    used_ += round_up(count, kLine);
    return part;
  }

  int64_t used() const { return used_; }

 private:
  float* data_;
  int64_t used_ = 0;
};

// Scratch memory for `count` of a struct that takes its parts from an Arena.
template <class Parts>
class Pool {
 public:
  Pool(Context& context, const Sizes& sizes, int64_t count) : sizes_(sizes) {
    Arena arena;
    Parts{sizes, arena};
    each_ = arena.used();
    data_ = context.scratch<float>(count * each_);
  }

  Parts operator[](int64_t index) const {
    Arena arena(data_ + index * each_);
    return {sizes_, arena};
  }

 private:
  Sizes sizes_;
  int64_t each_;
  float* data_;
};

// One head's part of PerHead in padded rows, or its gradients. It is `size` adjacent floats from b_bias on.
struct Weights : PerHead<float> {
  int64_t size;

  Weights(const Sizes& sizes, Arena& arena) {
    const int64_t before = arena.used();
    for (float** rows : {&b_bias, &c_bias}) *rows = arena.take(sizes.rank * padded(sizes.states));
    for (float** rows : {&w_x, &w_z, &w_o}) *rows = arena.take(sizes.rank * padded(sizes.width));
    skip = arena.take(1);
    norm_w = arena.take(padded(sizes.width));
    size = arena.used() - before;
  }
};

// U or its gradient, as it is or transposed. Rows are an odd number of lines apart, and so spread over the cache.
struct Matrix {
  int64_t rows, columns, stride;
  float* data;

  Matrix(int64_t height, int64_t length, Arena& arena)
      : rows(height), columns(padded(length)), stride(columns + kLine), data(arena.take(size())) {}

  int64_t size() const { return padded(rows) * stride; }
  float* row(int64_t index) const { return data + index * stride; }
};

// [tokens, rank] padded rows.
struct RankRows {
  int64_t length, token_stride;
  float* data;

  RankRows(int64_t tokens, int64_t rank, int64_t count, Arena& arena)
      : length(padded(count)), token_stride(rank * length), data(arena.take(tokens * token_stride)) {}

  float* operator()(int64_t token, int64_t rank = 0) const { return data + token * token_stride + rank * length; }
};

inline int64_t block_length(const Sizes& sizes) { return std::min(sizes.length, checkpoint_interval(sizes.rank)); }

// Matrix products take a block in chunks of at most this many rows, each of which is one rank of a token.
constexpr int kChunkRows = 32;
static_assert(kChunkRows % cpu::Tile::kColStep == 0 && kChunkRows % cpu::Sums::kRowStep == 0);

inline int64_t chunk_tokens(const Sizes& sizes) { return kChunkRows / sizes.rank; }

// What a thread holds of one head for the tokens from one checkpoint to the next.
struct Block {
  Weights weights;
  RankRows x, z, y, v, o, k, q, cos, sin;
  RankRows sums;                         // of a chunk's products
  float *scores, *decays, *now, *later;  // q_r . k_u as [tokens, rank, rank]; decays has room for one more token
  Matrix transposed;

  Block(const Sizes& s, Arena& arena)
      : weights(s, arena),
        x(block_length(s), 1, s.width, arena),
        z(1, 1, s.width, arena),
        y(1, 1, s.width, arena),
        v(block_length(s), s.rank, s.width, arena),
        o(block_length(s), s.rank, s.width, arena),
        k(block_length(s), s.rank, s.states, arena),
        q(block_length(s), s.rank, s.states, arena),
        cos(block_length(s), 1, s.angles, arena),
        sin(block_length(s), 1, s.angles, arena),
        sums(kChunkRows, 1, std::max(s.width, s.states), arena),
        scores(arena.take(block_length(s) * s.rank * s.rank)),
        decays(arena.take(block_length(s) + 1)),
        now(arena.take(block_length(s))),
        later(arena.take(block_length(s))),
        transposed(s.states, s.width, arena) {}
};

struct Place {
  int64_t batch, head;
  int64_t begin, count;  // tokens
};

}  // namespace hk::ssm::mimo_cpu
