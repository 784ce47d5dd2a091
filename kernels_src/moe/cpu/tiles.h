// What the kernels share: access to the operands, and the division of the experts' rows into tiles.
#pragma once

#include <algorithm>
#include <vector>

#include "common/arithmetic.h"
#include "common/cpu/matmul.h"
#include "common/cpu/memory.h"
#include "common/cpu/parallel.h"
#include "common/cpu/rows.h"
#include "low_rank.h"

namespace hk::moe {

using cpu::even_size;
using cpu::Factor;
using cpu::kTasksPerThread;
using cpu::Tile;

struct Span {
  int64_t first, count;

  int64_t end() const { return first + count; }
};

// Part `index` of [0, total), cut into parts of `size`.
inline Span part_of(int64_t total, int64_t size, int64_t index) {
  return {index * size, std::min(size, total - index * size)};
}

inline Span rows_of(const Routing& routing, int64_t expert) {
  return {routing.offsets[expert], routing.offsets[expert + 1] - routing.offsets[expert]};
}

inline int64_t used_rows(const Routing& routing) { return routing.offsets[routing.experts]; }

// Into how many parts to cut the work on `rows` rows, so that each is at most one of `tasks` equal shares of the whole.
inline int64_t parts_for_balance(const Routing& routing, int64_t rows, int64_t tasks) {
  return rows == 0 ? 1 : ceil_div(tasks * rows, used_rows(routing));
}

inline void* at(const Matrix& matrix, int64_t row, int64_t col) {
  return cpu::element(matrix.data, matrix.dtype, row * matrix.cols + col);
}

inline void prefer_huge_pages(const Matrix& matrix) {
  cpu::prefer_huge_pages(matrix.data, matrix.rows * matrix.cols * size_of(matrix.dtype));
}

void check_dtype(const Matrix& matrix);

float score_of(const Scores& scores, int64_t slot);

// The token of each used row.
std::vector<int32_t> row_tokens(const Routing& routing);

// Some of one expert's rows.
struct Block {
  int64_t expert;
  Span rows;
};

// tile = the block's rows of `input`, times the columns `cols` of the expert's layer, plus its bias and expansion.
// With an index, row r of the input is its row index[r].
void project(const Matrix& input, const int32_t* index, const Weights& weights, const Expansion& expansion,
             const Routing& routing, const Block& block, Span cols, Tile& tile);

// Tiles that cover all used rows and `width` columns, with enough of them to keep the threads evenly busy.
class Tiling {
 public:
  Tiling(const Routing& routing, const Weights& weights, int64_t width, int64_t max_cols, int64_t col_step);

  // Calls body(block, cols) for each tile, in parallel.
  template <class Body>
  void run(const Body& body) const {
    const int64_t parts = ceil_div(width_, cols_);
    cpu::parallel_tasks(blocks_.size() * parts, threads_,
                        [&](int64_t task, int) { body(blocks_[task / parts], part_of(width_, cols_, task % parts)); });
  }

 private:
  std::vector<Block> blocks_;
  int64_t width_, cols_;
  int threads_;
};

}  // namespace hk::moe
