#include "tiles.h"

#include <memory>

#include "common/cpu/parallel.h"
#include "common/cpu/rows.h"

namespace hk::gemm {
namespace {

// The factor whose vectors are the matrix's rows.
cpu::Factor factor_of(const Matrix& matrix) {
  return {matrix.data, matrix.row_major() ? matrix.row_stride : matrix.col_stride, !matrix.row_major()};
}

void multiply_into(Tile& tile, const Matrix& a, const Matrix& b, bool streamed) {
  const cpu::Product product{factor_of(a), factor_of(b.transposed()), a.rows, b.cols, a.cols, a.dtype};
  streamed ? cpu::multiply_few(product, tile) : cpu::multiply(product, tile);
}

// A dense fp32 copy in the same order.
Matrix widened(const Matrix& matrix, float* memory) {
  if (!matrix.row_major()) return widened(matrix.transposed(), memory).transposed();
  for (int64_t row = 0; row < matrix.rows; ++row) {
    cpu::load_row(memory + row * matrix.cols, matrix.at(row, 0), matrix.dtype, matrix.cols);
  }
  return {memory, matrix.rows, matrix.cols, matrix.cols, 1, Dtype::kFloat32};
}

// The shared product has no fp16, so that goes through fp32, a slab of the depth at a time.
void multiply_halves(Tile& tile, const Matrix& a, const Matrix& b) {
  constexpr int64_t kSlab = 256;
  thread_local const std::unique_ptr<float[]> memory(new float[(Tile::kMaxRows + Tile::kMaxCols) * kSlab]);
  Tile& addend = cpu::thread_tile(1);
  for (int64_t first = 0; first < a.cols; first += kSlab) {
    const int64_t count = std::min(kSlab, a.cols - first);
    const Matrix left = widened(col_range(a, first, count), memory.get());
    const Matrix right = widened(b.row_range(first, count), memory.get() + Tile::kMaxRows * kSlab);
    multiply_into(first == 0 ? tile : addend, left, right, false);
    if (first == 0) continue;
    for (int64_t row = 0; row < a.rows; ++row) cpu::add_row(tile.rows[row], addend.rows[row], Dtype::kFloat32, b.cols);
  }
}

}  // namespace

int threads_for_product(int64_t rows, int64_t cols, int64_t depth) {
  return cpu::threads_for(std::min(rows * cols, kMaxSize) * depth);
}

Tile& multiply(const Matrix& a, const Matrix& b, bool streamed) {
  Tile& tile = cpu::thread_tile(0);
  a.dtype == Dtype::kFloat16 ? multiply_halves(tile, a, b) : multiply_into(tile, a, b, streamed);
  return tile;
}

}  // namespace hk::gemm
