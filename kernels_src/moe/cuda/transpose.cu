// Each thread transposes a small square in registers. A block's squares make whole cache lines on both sides.
#include "kernels.cuh"

namespace hk::moe {
namespace {

constexpr int kSide = 16;  // squares along each side of a block's patch
// A warp covers 4 x 8 squares, so that neither its loads nor its stores touch less than 64 bytes in a row.
constexpr int kWarpCols = 8;

template <class Element, int kSize>
struct alignas(sizeof(Element) * kSize) Run {
  Element values[kSize];
};

// rows and cols count squares.
template <class Element, int kSize>
__global__ void __launch_bounds__(kSide* kSide)
    transpose_squares(const Run<Element, kSize>* in, Run<Element, kSize>* out, int64_t rows, int64_t cols) {
  follow_previous_kernel();
  const unsigned patch_cols = ceil_div(cols, kSide), patch_rows = ceil_div(rows, kSide);
  const int64_t expert = blockIdx.x / patch_cols / patch_rows;
  const int t = threadIdx.x;
  const int64_t row = int64_t(blockIdx.x / patch_cols % patch_rows) * kSide + t / kWarpCols % kSide;
  const int64_t col = int64_t(blockIdx.x % patch_cols) * kSide + t / (kWarpCols * kSide) * kWarpCols + t % kWarpCols;
  if (row >= rows || col >= cols) return;

  Run<Element, kSize> square[kSize];
#pragma unroll
  for (int i = 0; i < kSize; ++i) square[i] = in[((expert * rows + row) * kSize + i) * cols + col];
#pragma unroll
  for (int j = 0; j < kSize; ++j) {
    Run<Element, kSize> column;
#pragma unroll
    for (int i = 0; i < kSize; ++i) column.values[i] = square[i].values[j];
    out[((expert * cols + col) * kSize + j) * rows + row] = column;
  }
}

// Takes the largest square that the sizes and the address allow.
template <class Element, int kSize>
void transpose_as(const Launcher& launch, const void* in, void* out, int64_t experts, int64_t rows, int64_t cols) {
  using Vector = Run<Element, kSize>;
  if constexpr (kSize > 1) {
    if (rows % kSize || cols % kSize || reinterpret_cast<uintptr_t>(in) % sizeof(Vector)) {
      return transpose_as<Element, kSize / 2>(launch, in, out, experts, rows, cols);
    }
  }
  rows /= kSize, cols /= kSize;
  launch(transpose_squares<Element, kSize>, {experts * ceil_div(rows, kSide) * ceil_div(cols, kSide), kSide * kSide},
         static_cast<const Vector*>(in), static_cast<Vector*>(out), rows, cols);
}

}  // namespace

void transpose(Context& context, const void* in, void* out, int64_t experts, int64_t rows, int64_t cols,
               int64_t element_size) {
  const Launcher launch(context);
  switch (element_size) {
    case 1: return transpose_as<uint8_t, 8>(launch, in, out, experts, rows, cols);
    case 2: return transpose_as<uint16_t, 8>(launch, in, out, experts, rows, cols);
    case 4: return transpose_as<uint32_t, 4>(launch, in, out, experts, rows, cols);
    default: return transpose_as<uint64_t, 2>(launch, in, out, experts, rows, cols);
  }
}

}  // namespace hk::moe
