// One head at its two resolutions. Both are attention between blocks of 32 positions, and share all their loops:
// a position of the fine level is a token, and one of the coarse level is the mean of a fine block.
#pragma once

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>

#include "common/cpu/matmul.h"
#include "common/cpu/memory.h"
#include "common/cpu/parallel.h"
#include "tiles.h"

namespace hk::mra::cpu {

inline uint32_t first_bits(int64_t count) { return count >= 32 ? ~0u : (1u << count) - 1; }

// Of each row of a block: the lanes of another block with which it counts.
using Pairs = std::array<uint32_t, kBlock>;

// What a block's sum is divided by to give its mean.
inline float mean_divisor(uint32_t tokens) { return std::popcount(tokens) + kEpsilon; }

// Calls body(head, part) for `parts` parts of every head, each of which takes about `products` products of tiles.
template <class Body>
void for_each_part(const Sizes& sizes, int64_t parts, int64_t products, const Body& body) {
  const int64_t tasks = sizes.all_heads() * parts;
  const int threads = hk::cpu::threads_for(tasks * products * kBlock * sizes.dim);
  hk::cpu::parallel_tasks(tasks, threads, [&](int64_t task, int) { body(task / parts, task % parts); });
}

// Advises on a result of the binding, which is dense.
inline void prefer_huge_pages(const Sizes& sizes, Dtype dtype, const Heads& result) {
  hk::cpu::prefer_huge_pages(result.data, sizes.all_heads() * sizes.length * sizes.dim * size_of(dtype));
}

class Fine {
 public:
  Fine(const Sizes& sizes, Dtype dtype, const Summary& summary, const uint32_t* selection, int64_t head)
      : sizes(sizes),
        head(head),
        dtype_(dtype),
        tokens_(summary.tokens + head / sizes.heads * sizes.blocks()),
        selection_(selection ? selection + head * sizes.blocks() * sizes.words() : nullptr) {}

  Fine(const Attention& attention, int64_t head)
      : Fine(attention.sizes, attention.dtype, attention.summary, attention.selection, head) {}

  const Sizes sizes;
  const int64_t head;  // counted over the whole batch

  int64_t length() const { return sizes.length; }
  int64_t blocks() const { return sizes.blocks(); }
  uint32_t present(int64_t block) const { return tokens_[block] & first_bits(length() - block * kBlock); }
  int tokens(int64_t) const { return 1; }
  uint32_t selected(int64_t a, int64_t word) const { return selection_[a * sizes.words() + word]; }
  bool meet(int64_t a, int64_t b) const { return (selected(a, b / 32) >> b % 32 & 1) && present(a) && present(b); }

  // Whether test(block) holds for any block that has tokens.
  template <class Test>
  bool any_block(const Test& test) const {
    for (int64_t block = 0; block < blocks(); ++block) {
      if (present(block) && test(block)) return true;
    }
    return false;
  }

  // The same among the blocks that query block a meets.
  template <class Test>
  bool any_partner(int64_t a, const Test& test) const {
    for (int64_t word = 0; word < sizes.words(); ++word) {
      for (uint32_t bits = selected(a, word) & first_bits(blocks() - word * 32); bits; bits &= bits - 1) {
        if (const int64_t b = word * 32 + std::countr_zero(bits); meet(a, b) && test(b)) return true;
      }
    }
    return false;
  }

  Block block(const Heads& heads, int64_t block) const {
    const int64_t first = block * kBlock;
    const int64_t offset =
        head / sizes.heads * heads.batch_stride + head % sizes.heads * heads.head_stride + first * heads.row_stride;
    return {hk::cpu::element(heads.data, dtype_, offset), dtype_,    heads.row_stride,
            std::min<int64_t>(kBlock, length() - first),  sizes.dim, present(block)};
  }

  Pairs pairs(int64_t a, int64_t b, OnLanes on_lanes) const {
    Pairs pairs;
    pairs.fill(present(on_lanes == OnLanes::kQueries ? a : b));
    return pairs;
  }

 private:
  Dtype dtype_;
  const uint32_t *tokens_, *selection_;
};

// Its tensors are dense [batch, heads, fine blocks, dim] in fp32.
class Coarse {
 public:
  explicit Coarse(const Fine& fine) : sizes(fine.sizes), head(fine.head), fine_(fine) {}

  const Sizes sizes;
  const int64_t head;

  int64_t length() const { return sizes.blocks(); }
  int64_t blocks() const { return sizes.words(); }
  int tokens(int64_t position) const { return std::popcount(fine_.present(position)); }
  bool meet(int64_t a, int64_t b) const { return present(a) && present(b); }

  uint32_t present(int64_t block) const {
    uint32_t bits = 0;
    for (int i = 0; i < rows(block); ++i) bits |= uint32_t{fine_.present(block * kBlock + i) != 0} << i;
    return bits;
  }

  Block block(float* data, int64_t block) const {
    return {row(data, block * kBlock), Dtype::kFloat32, sizes.dim, rows(block), sizes.dim, present(block)};
  }

  float* row(float* data, int64_t position) const { return data + (head * length() + position) * sizes.dim; }

  // The pairs that the fine level leaves out.
  Pairs pairs(int64_t a, int64_t b, OnLanes on_lanes) const {
    const uint32_t queries = present(a), keys = present(b);
    Pairs pairs{};
    for (int i = 0; i < kBlock; ++i) {
      if (!(queries >> i & 1)) continue;
      const uint32_t left = keys & ~fine_.selected(a * kBlock + i, b);
      if (on_lanes == OnLanes::kKeys) {
        pairs[i] = left;
      } else {
        for (int j = 0; j < kBlock; ++j) pairs[j] |= (left >> j & 1) << i;
      }
    }
    return pairs;
  }

  int64_t rows(int64_t block) const { return std::min<int64_t>(kBlock, length() - block * kBlock); }

 private:
  Fine fine_;
};

// The counterpart of Qkv on the coarse level.
struct Means {
  float *q, *k, *v;

  static int64_t size_of_one(const Sizes& sizes) { return sizes.all_heads() * sizes.blocks() * sizes.dim; }
  Means(const Sizes& sizes, float* data) : q(data), k(q + size_of_one(sizes)), v(k + size_of_one(sizes)) {}
};

// `means` are those of q or of k.
inline bool is_spoilt(const Fine& fine, float* means, int64_t block) {
  return std::isnan(*Coarse(fine).row(means, block));
}

inline bool is_spoilt(const Fine& fine, const Means& means) {
  return fine.any_block([&](int64_t b) { return is_spoilt(fine, means.q, b) || is_spoilt(fine, means.k, b); });
}

// Calls body(meeting) until `block` has met all its partners.
template <class Level, class Body>
void for_each_meeting(const Level& level, int64_t block, OnLanes on_lanes, const Body& body) {
  const uint32_t present = level.present(block);
  if (!present) return;
  const auto add = [&](Positions& to, int64_t position) {
    to.at[to.count] = position;
    to.tokens[to.count++] = level.tokens(position);
  };
  Meeting meeting;
  meeting.on_lanes = on_lanes;
  for (int i = 0; i < kBlock; ++i)
    add(meeting.lanes, block * kBlock + (present >> i & 1 ? i : std::countr_zero(present)));
  for (int64_t other = 0; other < level.blocks(); ++other) {
    const auto [a, b] = on_lanes == OnLanes::kQueries ? std::pair{block, other} : std::pair{other, block};
    if (!level.meet(a, b)) continue;
    if (meeting.rows.count + kBlock > Positions::kMost) {
      body(meeting);
      meeting.rows.count = 0;
    }
    const Pairs pairs = level.pairs(a, b, on_lanes);
    for (uint32_t bits = level.present(other); bits; bits &= bits - 1) {
      meeting.pairs[meeting.rows.count] = pairs[std::countr_zero(bits)];
      add(meeting.rows, other * kBlock + std::countr_zero(bits));
    }
  }
  if (meeting.rows.count > 0) body(meeting);
}

// Every position gets factor * row, or zeros if there is no row. The features that a product writes beyond dim are
// zero.
inline void broadcast(Rows& rows, int64_t dim, const float* row = nullptr, float factor = 1) {
  const int64_t padded = round_up(dim, hk::cpu::Tile::kColStep);
  for (int64_t d = 0; d < padded; ++d) rows.at[0][d] = row && d < dim ? factor * row[d] : 0.f;
  for (int i = 1; i < kBlock; ++i) std::copy_n(rows.at[0], padded, rows.at[i]);
}

}  // namespace hk::mra::cpu
