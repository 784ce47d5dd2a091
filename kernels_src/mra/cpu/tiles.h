// The steps of attention between one block of positions and its partners, with sums in fp32.
//
// The block lies along the vector lanes, and the partners along the rows. So no step of the softmax sums across lanes.
#pragma once

#include <cstdint>

#include "mra.h"

namespace hk::mra::cpu {

// A block as [position][feature]. Rows are an odd number of cache lines apart, to spread them over the cache's sets.
struct alignas(64) Rows {
  static constexpr int kStride = kMaxDim + 16;
  float at[kBlock][kStride];
};

// The rows of one block in a tensor. Only the positions in `present` are read, and the others count as zero.
struct Block {
  void* data;
  Dtype dtype;
  int64_t row_stride, rows, dim;
  uint32_t present;
};

void load(Rows& to, const Block& from);
void store(const Block& to, const Rows& from);

// rows[i] *= factors[i]
void scale_rows(Rows& rows, int64_t dim, const float* factors);

// sums[d] = the sum over i of weights[i] * rows[i][d]. Null weights are 1.
void sum_rows(float* sums, const Rows& rows, int64_t dim, const float* weights = nullptr);

// dots[i] = the sum over d of a[i][d] * b[i][d].
void dot_rows(float* dots, const Rows& a, const Rows& b, int64_t dim);

// Positions of one head that have tokens.
struct Positions {
  static constexpr int kMost = 8 * kBlock;

  int count = 0;
  int32_t at[kMost];
  float tokens[kMost];  // for how many each stands
};

enum class OnLanes { kQueries, kKeys };

// A block with some of its partners. A lane without a token repeats another's position, and is in no pair.
struct Meeting {
  OnLanes on_lanes;
  Positions lanes, rows;
  uint32_t pairs[Positions::kMost];  // of each row: the lanes with which it counts
};

// A value for each row and lane of a meeting.
struct alignas(64) Scores {
  float at[Positions::kMost][kBlock];
};

// These two read whole heads, each of which is given by its first block.
//
// scores[row][lane] = scale * dot(on_rows[row], on_lanes[lane])
void find_scores(Scores& scores, const Meeting& meeting, const Block& on_rows, const Block& on_lanes, float scale = 1);

// sums[lane] += the sum over the rows of weights[row][lane] * on_rows[row]
void add_weighted(Rows& sums, const Meeting& meeting, const Scores& weights, const Block& on_rows);

// An online softmax of the queries along the lanes.
struct Softmax {
  float tops[kBlock], sums[kBlock];
};

// Turns logits into weights, and gives the factors by which earlier weights shrink. Each key can raise the top, whether
// or not it counts.
void weigh(Scores& logits, const Meeting& meeting, Softmax& softmax, float* keep);

// Of each query of a head: the logarithm of its softmax's denominator, and the dot product of its result and that one's
// gradient.
struct QueryTerms {
  const float *log_sums, *deltas;
};

// Turns logits into shares of the softmax, and the gradients of those shares into `scale` times those of the logits.
void weigh_backward(Scores& logits, Scores& grads, const Meeting& meeting, const QueryTerms& terms, float scale);

}  // namespace hk::mra::cpu
