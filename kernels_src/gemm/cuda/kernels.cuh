// What the two tiers implement. The sm90a build has both, since its own takes only operands that TMA can address.
#pragma once

#include <algorithm>

#include "common/cuda/launch.cuh"
#include "common/cuda/memory.cuh"
#include "gemm.h"

namespace hk::gemm {

// One side of a product, [size, depth], as it lies in memory.
struct Factor {
  const void* data;
  int lines, length;
  int64_t stride;
  Major major;

  explicit Factor(const Matrix& matrix)
      : data(matrix.data),
        lines(matrix.row_major() ? matrix.rows : matrix.cols),
        length(matrix.row_major() ? matrix.cols : matrix.rows),
        stride(lines == 1           ? round_up(length, 8)
               : matrix.row_major() ? matrix.row_stride
                                    : matrix.col_stride),
        major(matrix.row_major() ? Major::kDepth : Major::kWidth) {}

  HK_HOST_DEVICE bool aligned() const { return reinterpret_cast<uintptr_t>(data) % 16 == 0 && stride % 8 == 0; }
};

// How much of a product is computed.
struct Extent {
  int rows, steps, splits;
};

// out = epilogue(a @ b.T). Several splits take turns along the depth, and `out` then has each one's rows in turn.
struct Product {
  Factor a, b;
  int rows, cols, steps;  // the last counts kStepDepth at a time
  int splits;
  Dtype dtype;
  Matrix out;
  Epilogue epilogue;

  // Where only the device knows the extent, the sizes above are its bounds. Its rows are then whole tiles, or all rows,
  // and it has several splits only if their tiles all run at once.
  const Extent* live = nullptr;

  __device__ __forceinline__ Extent extent() const { return live ? *live : Extent{rows, steps, splits}; }
};

// Calls function<kMajorA, kMajorB>() for the factors' layouts.
template <class Function>
__device__ __forceinline__ void with_majors(const Product& product, Function function) {
  constexpr Major kDepth = Major::kDepth, kWidth = Major::kWidth;
  switch (2 * int(product.a.major) + int(product.b.major)) {
    case 0: return function.template operator()<kDepth, kDepth>();
    case 1: return function.template operator()<kDepth, kWidth>();
    case 2: return function.template operator()<kWidth, kDepth>();
    default: return function.template operator()<kWidth, kWidth>();
  }
}

struct TilePlace {
  int row, col;
};

// Tiles go down a band of rows and then across, so that those that run together share both factors in L2.
__device__ __forceinline__ TilePlace place_of(int index, int row_tiles, int col_tiles) {
  constexpr int kBand = 8;
  const int first = index / (kBand * col_tiles) * kBand, height = min(kBand, row_tiles - first);
  index -= first * col_tiles;
  return {first + index % height, index / height};
}

// A tile of `negatives` has this many labels.
constexpr int kTileLabels = 128;

struct Negatives {
  Factor x, weight;
  Vector bias;
  Terms terms;  // its loss is [tiles, rows] here, and is overwritten
};

// How many results a thread block, or a cluster of them, makes at once, and how many of those fill the GPU.
struct Tiling {
  int rows, cols, at_once;
};

constexpr int kLeastStepsPerSplit = 8;

// All splits together have no more tiles than run at once, which bounds their memory.
HK_HOST_DEVICE int splits_for(const Tiling& tiling, int rows, int cols, int steps) {
  const int64_t tiles = int64_t(ceil_div(rows, tiling.rows)) * ceil_div(cols, tiling.cols);
  return std::max<int64_t>(std::min<int64_t>(tiling.at_once / tiles, steps / kLeastStepsPerSplit), 1);
}

// The unsplit product a @ b, and the tier that suits its factors.
Product product_of(const Matrix& a, const Matrix& b, const Matrix& out, const Epilogue& epilogue);
Tiling tiling_for(const Launcher& launch, const Product& product);
void launch_product(const Launcher& launch, const Product& product);

// out = epilogue(the sum of `splits` dense parts), for factors of that dtype.
void add_splits(const Launcher& launch, const float* parts, int splits, Dtype dtype, const Matrix& out,
                const Epilogue& epilogue);

namespace sm80 {
Tiling tiling(const Launcher& launch);
void product(const Launcher& launch, const Product& product);
void negatives(const Launcher& launch, const Negatives& negatives, Dtype dtype);
}  // namespace sm80

namespace sm90 {
Tiling tiling(const Launcher& launch, int64_t cols);
void product(const Launcher& launch, const Product& product);
void negatives(const Launcher& launch, const Negatives& negatives, Dtype dtype);
bool in_one_pass(const Launcher& launch, const GradProducts& products);
}  // namespace sm90

inline bool suits_sm90(const Launcher& launch, const Factor& a, const Factor& b) {
  return launch.wgmma && a.aligned() && b.aligned();
}

}  // namespace hk::gemm
