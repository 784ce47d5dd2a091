// One tile of a matrix product, on the calling thread. The factors are read where they lie.
#pragma once

#include <cstdint>
#include <optional>

#include "common/context.h"
#include "common/formats.h"

namespace hk::cpu {

// The part of one packed matrix that starts at a row, and at a column that is a multiple of kChunk.
struct PackedLines {
  const PackedWeights* weights = nullptr;
  int64_t matrix = 0;
  int row = 0, col = 0;

  PackedLines from(int rows, int cols) const { return {weights, matrix, row + rows, col + cols}; }
};

// A factor: one vector of `depth` values for each row, or each column, of the product. It is stored as lines of
// adjacent elements.
struct Factor {
  const void* data;
  int64_t stride;                   // elements from one line to the next
  bool depth_major = false;         // a line holds one value of every vector, instead of one whole vector
  const int32_t* index = nullptr;   // if given, line i starts at data + index[i] * stride
  PackedLines packed = {};          // a right factor may have these as its lines, instead of data
  std::optional<Dtype> dtype = {};  // of data, if it is not the product's

  Factor transposed() const { return {data, stride, !depth_major, index, packed, dtype}; }
};

struct Tile {
  static constexpr int kMaxRows = 256, kMaxCols = 512;
  static constexpr int kColStep = 32;            // other widths cost as much as the next multiple
  static constexpr int kStride = kMaxCols + 16;  // no power of two, so that rows spread over the cache's sets

  alignas(64) float rows[kMaxRows][kStride];
};

// The calling thread's tile 0 or 1. A thread keeps them and its packing buffers, 1.4 MiB in all, until it ends.
Tile& thread_tile(int which = 0);

// Element (i, j) is dot(vector i of left, vector j of right), summed in fp32. Its bits don't depend on the number of
// rows and columns. In a product of bf16, a factor may also be in fp32: a CPU that multiplies bf16 then rounds it.
struct Product {
  Factor left, right;
  int64_t rows, cols, depth;
  Dtype dtype;
};

// Where a product goes. Junk is written up to the next multiple of Tile::kColStep columns and, in a product of bf16, of
// kRowStep rows.
struct Sums {
  static constexpr int kRowStep = 16;

  float* data;
  int64_t stride;
  bool resume = false;  // add to what is there
};

void multiply(const Product& product, const Sums& sums);
inline void multiply(const Product& product, Tile& tile) { multiply(product, Sums{tile.rows[0], Tile::kStride}); }

// The same for at most kFewRows rows, at the speed at which memory delivers `right`. The sums are taken in another
// order. Both factors are in the product's dtype, fp32 or bf16. `left` must not be depth-major, and `right` must have
// no index.
constexpr int kFewRows = 4;
void multiply_few(const Product& product, Tile& tile);

// The values of `count` whole rows, one after another. Each is computed in fp32, and rounded once.
void unpack_rows(const PackedLines& lines, int count, Dtype dtype, void* out);

}  // namespace hk::cpu
