// The SIMD steps, each on one block of positions or one pair of blocks in fp32.
//
// One block of a pair lies along the vector lanes and the other along the rows, whose elements are broadcast. No step
// sums across lanes, and any head size fills whole vectors.
#pragma once

#include <cstdint>

#include "mra.h"

namespace hk::mra::cpu {

// Element (row, step) of a product's left factor is data[row * row_stride + step * step_stride].
struct Factor {
  const float* data;
  int64_t rows, steps, row_stride, step_stride;

  Factor transposed() const { return {data, steps, rows, step_stride, row_stride}; }
};

// A block as [position][feature]. Rows are an odd number of cache lines apart, to spread them over the cache's sets.
struct alignas(64) Rows {
  static constexpr int kStride = kMaxDim + 16;
  float at[kBlock][kStride];

  Factor factor(int64_t dim) const { return {at[0], kBlock, dim, kStride, 1}; }
};

// A block as [feature][position].
struct alignas(64) Panel {
  float at[kMaxDim * kBlock];
};

// A pair of blocks as [row][lane].
struct alignas(64) Square {
  float at[kBlock * kBlock];
};

// The rows of one block in a tensor. Only the positions in `present` are read, and the others count as zero.
struct Block {
  void* data;
  Dtype dtype;
  int64_t row_stride, rows, dim;
  uint32_t present;
};

void load(Rows& to, const Block& from);
void load(Panel& to, const Block& from);
void store(const Block& to, const Panel& from);

// out = scale * left @ right, and out = keep * out + scale * left @ right with one `keep` a lane, or 1 if it is null.
// right and out have kBlock columns.
void set_product(float* out, const Factor& left, const float* right, float scale = 1);
void add_product(float* out, const Factor& left, const float* right, float scale = 1, const float* keep = nullptr);

// sums[d] = the sum over i of weights[i] * rows[i][d]. Null weights are 1.
void sum_rows(float* sums, const Rows& rows, int64_t dim, const float* weights = nullptr);

// dots[i] = the sum over d of a[i][d] * b[i][d].
void dot_rows(float* dots, const Rows& a, const Rows& b, int64_t dim);

// Which elements of a square count, and for how many tokens each key stands.
struct Pairs {
  uint32_t lanes[kBlock];  // of each row
  float counts[kBlock];
};

// An online softmax of the queries along the lanes.
struct Softmax {
  float tops[kBlock], sums[kBlock];
};

// Turns logits into weights, and gives the factors by which earlier weights shrink. Each key in `present` can raise
// the top, whether or not it counts.
void weigh(Square& logits, const Pairs& pairs, uint32_t present, Softmax& softmax, float* keep);

// Of each query: the logarithm of its softmax's denominator, and the dot product of its result and that one's gradient.
struct QueryTerms {
  float log_sums[kBlock], deltas[kBlock];
};

enum class OnLanes { kQueries, kKeys };

// Turns logits into shares of the softmax, and the gradients of those shares into the gradients of the logits.
void weigh_backward(Square& logits, Square& grads, const Pairs& pairs, const QueryTerms& terms, OnLanes on_lanes);

}  // namespace hk::mra::cpu
