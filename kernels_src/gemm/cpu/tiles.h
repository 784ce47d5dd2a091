// Cutting a product into tiles, and multiplying one.
#pragma once

#include <algorithm>

#include "common/cpu/matmul.h"
#include "common/cpu/parallel.h"
#include "gemm.h"

namespace hk::gemm {

using cpu::Tile;

// [0, total), in the fewest parts of at most `limit`, all about equal and all but the last a multiple of `step`.
struct Cut {
  int64_t total, size, parts;

  Cut(int64_t total, int64_t limit, int64_t step = 1)
      : total(total), size(cpu::even_size(total, limit, step)), parts(ceil_div(total, size)) {}

  int64_t first(int64_t part) const { return part * size; }
  int64_t count(int64_t part) const { return std::min(size, total - part * size); }
};

inline Matrix col_range(const Matrix& matrix, int64_t first, int64_t count) {
  return matrix.transposed().row_range(first, count).transposed();
}

// How many threads are worth waking for a product of these sizes.
int threads_for_product(int64_t rows, int64_t cols, int64_t depth);

// a @ b, in a tile of the calling thread. With `streamed`, a is row-major and has at most cpu::kFewRows rows.
Tile& multiply(const Matrix& a, const Matrix& b, bool streamed = false);

}  // namespace hk::gemm
