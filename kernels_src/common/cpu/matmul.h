// One tile of a matrix product, on the calling thread. The factors, in fp32 or bf16, are read where they lie.
#pragma once

#include <cstdint>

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
  int64_t stride;                  // elements from one line to the next
  bool depth_major = false;        // a line holds one value of every vector, instead of one whole vector
  const int32_t* index = nullptr;  // if given, line i starts at data + index[i] * stride
  PackedLines packed = {};         // a right factor may have these as its lines, instead of data
};

struct Tile {
  static constexpr int kMaxRows = 256, kMaxCols = 512;
  static constexpr int kColStep = 32;            // other widths cost as much as the next multiple
  static constexpr int kStride = kMaxCols + 16;  // no power of two, so that rows spread over the cache's sets

  alignas(64) float rows[kMaxRows][kStride];
};

// The calling thread's tile 0 or 1. A thread keeps them and its packing buffers, 1.4 MiB in all, until it ends.
Tile& thread_tile(int which = 0);

// tile.rows[i][j] = dot(vector i of left, vector j of right), summed in fp32. The rest of the tile is overwritten
// with junk. An element's bits don't depend on the number of rows and columns.
struct Product {
  Factor left, right;
  int64_t rows, cols, depth;
  Dtype dtype;
};

void multiply(const Product& product, Tile& tile);

// The same for at most kFewRows rows, at the speed at which memory delivers `right`. The sums are taken in another
// order. `left` must not be depth-major, and `right` must have no index.
constexpr int kFewRows = 4;
void multiply_few(const Product& product, Tile& tile);

// The values of `count` whole rows, one after another. Each is computed in fp32, and rounded once.
void unpack_rows(const PackedLines& lines, int count, Dtype dtype, void* out);

}  // namespace hk::cpu
