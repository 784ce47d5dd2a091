// The products on mma.sync, for operands of any alignment.
#include "common/cuda/sm80/gemm.cuh"
#include "finish.cuh"

namespace hk::gemm::sm80 {
namespace {

using namespace hk::sm80;

constexpr int kWarps = kGemmThreads / kWarpSize, kGroups = kTileSide / 16;
static_assert(kTileSide == kTileLabels && kTileSide == kGemmThreads);

// Fills a block from (line, first) on. What lies outside the factor becomes zero.
__device__ __forceinline__ void load_block(char* memory, uint32_t block, const Factor& factor, int line, int first) {
  const auto* data = static_cast<const uint16_t*>(factor.data);
  if (factor.aligned() && (factor.length % kVectorSize == 0 || first + kSwizzleWidth <= factor.length)) {
    return copy_block(block, data, factor.lines, factor.length, factor.stride, line, first);
  }
  const int col = threadIdx.x % kSwizzleWidth;
  char* target = memory + (block - shared_address(memory)) + col % kVectorSize * 2;
#pragma unroll 16
  for (int row = threadIdx.x / kSwizzleWidth; row < 64; row += kGemmThreads / kSwizzleWidth) {
    const bool exists = line + row < factor.lines && first + col < factor.length;
    *reinterpret_cast<uint16_t*>(target + swizzled(row, col / kVectorSize)) =
        exists ? data[(line + row) * factor.stride + first + col] : 0;
  }
}

// One step of both factors, from the rows of each that `origin` gives.
__device__ __forceinline__ void load_step(char* memory, uint32_t stage, const Factor& a, const Factor& b, int2 origin,
                                          int step) {
#pragma unroll 1
  for (int block = 0; block < 4; ++block) {
    const Factor& factor = block < 2 ? a : b;
    const int row = (block < 2 ? origin.x : origin.y) + block % 2 * 64, depth = step * kStepDepth;
    const bool by_row = factor.major == Major::kDepth;
    load_block(memory, stage + block * kBlockBytes, factor, by_row ? row : depth, by_row ? depth : row);
  }
}

template <class T, Major kMajorA, Major kMajorB>
__device__ __forceinline__ void multiply(char* memory, const Factor& a, const Factor& b, int2 origin, int steps,
                                         int split = 0, int splits = 1) {
  GemmTile<T, kMajorA, kMajorB>(memory).multiply(
      ceil_div(steps - split, splits), kGroups,
      [&](uint32_t stage, uint32_t, int step) { load_step(memory, stage, a, b, origin, step * splits + split); });
}

// The sums lie in the same way for all layouts.
template <class T>
using Multiplied = GemmTile<T, Major::kDepth, Major::kDepth>;

template <class T>
__global__ void __launch_bounds__(kGemmThreads) product_tile(const __grid_constant__ Product product) {
  extern __shared__ __align__(1024) char memory[];
  follow_previous_kernel();
  const Extent extent = product.extent();
  const int row_tiles = ceil_div(extent.rows, kTileSide), col_tiles = ceil_div(product.cols, kTileSide);
  if (blockIdx.x >= int64_t(extent.splits) * row_tiles * col_tiles) return;
  const int split = blockIdx.x / row_tiles / col_tiles;
  const TilePlace place = place_of(blockIdx.x - split * row_tiles * col_tiles, row_tiles, col_tiles);
  const int2 origin{place.row * kTileSide, place.col * kTileSide};
  with_majors(product, [&]<Major kMajorA, Major kMajorB>() {
    multiply<T, kMajorA, kMajorB>(memory, product.a, product.b, origin, extent.steps, split, extent.splits);
  });

  const Multiplied<T> tile(memory);
  const Finish finish(product.epilogue, product.out.dtype);
  const RowFinisher<T> finish_rows(product, finish, split, origin.y);
  const int rows = min(kTileSide, product.rows - origin.x);
#pragma unroll 1
  for (int row = threadIdx.x / kWarpSize * finish_rows.kRows; row < rows; row += kWarps * finish_rows.kRows) {
    finish_rows(origin.x + row, [&](int i, int col) { return tile.sum_at(row + i, col); });
  }
}

// The tile is [labels, rows], and a thread takes one row through its labels.
template <class T>
__global__ void __launch_bounds__(kGemmThreads) negatives_tile(const __grid_constant__ Negatives negatives) {
  extern __shared__ __align__(1024) char memory[];
  __shared__ float bias[kTileSide];
  const Terms& terms = negatives.terms;
  const int rows = negatives.x.lines, labels = negatives.weight.lines, row_tiles = ceil_div(rows, kTileSide);
  const int2 origin{int(blockIdx.x / row_tiles * kTileSide), int(blockIdx.x % row_tiles * kTileSide)};
  follow_previous_kernel();
  bias[threadIdx.x] = bias_of<T>(negatives.bias, origin.x + threadIdx.x, labels);
  multiply<T, Major::kDepth, Major::kDepth>(memory, negatives.weight, negatives.x, origin,
                                            ceil_div(negatives.x.length, kStepDepth));

  const int row = origin.y + threadIdx.x, stored = terms.grads.data ? labels - origin.x : 0;
  if (row >= rows) return;
  const Multiplied<T> tile(memory);
  T* grads = static_cast<T*>(terms.grads.data) + origin.x * terms.grads.row_stride + row;
  const float scale = scale_of(terms, row);
  float loss = 0;
#pragma unroll 1
  for (int first = 0; first < kTileSide; first += SoftplusSum::kMostTerms) {
    SoftplusSum sum;
#pragma unroll 8
    for (int label = first; label < first + SoftplusSum::kMostTerms; ++label, grads += terms.grads.row_stride) {
      const float probability = sum.add(tile.sum_at(label, threadIdx.x) + bias[label]);
      if (label < stored) *grads = T(scale * probability);
    }
    loss += sum.total();
  }
  if (terms.loss) terms.loss[int64_t(origin.x / kTileSide) * rows + row] = loss;
}

}  // namespace

Tiling tiling(const Launcher& launch) { return {kTileSide, kTileSide, 2 * launch.multiprocessors}; }

void product(const Launcher& launch, const Product& product) {
  const int64_t tiles = int64_t(ceil_div(product.rows, kTileSide)) * ceil_div(product.cols, kTileSide);
  const int64_t blocks = std::max<int64_t>(tiles * product.splits, product.live ? tiling(launch).at_once : 0);
  with_half_type(product.dtype, [&](auto type) {
    launch(product_tile<decltype(type)>, {blocks, kGemmThreads, kGemmSharedBytes}, product);
  });
}

void negatives(const Launcher& launch, const Negatives& negatives, Dtype dtype) {
  const int64_t tiles = int64_t(ceil_div(negatives.weight.lines, kTileSide)) * ceil_div(negatives.x.lines, kTileSide);
  with_half_type(dtype, [&](auto type) {
    launch(negatives_tile<decltype(type)>, {tiles, kGemmThreads, kGemmSharedBytes}, negatives);
  });
}

}  // namespace hk::gemm::sm80
