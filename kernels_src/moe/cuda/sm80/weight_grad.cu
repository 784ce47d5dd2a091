// The weight gradients. The reduction runs over an expert's rows, and by_token is gathered along it.
#include "common/cuda/sm80/gemm.cuh"
#include "cuda/kernels.cuh"

namespace hk::moe::sm80 {
namespace {

using namespace hk::sm80;

template <class T>
__global__ void __launch_bounds__(kGemmThreads, 2)
    sum_outer_products(const WeightGrad operands, const Routing routing) {
  extern __shared__ __align__(128) char shared_memory[];
  follow_previous_kernel();
  const int row_width = operands.by_row.cols, token_width = operands.by_token.cols;
  const int row_tiles = ceil_div(row_width, kTileSide), token_tiles = ceil_div(token_width, kTileSide);
  const int expert = blockIdx.x / token_tiles / row_tiles;
  const int row_feature = blockIdx.x / token_tiles % row_tiles * kTileSide;
  const int token_feature = blockIdx.x % token_tiles * kTileSide;
  const int first_row = routing.offsets[expert], rows = routing.offsets[expert + 1] - first_row;
  const T* by_row = static_cast<const T*>(operands.by_row.data) + int64_t(first_row) * row_width;
  const T* by_token = static_cast<const T*>(operands.by_token.data);

  // A warp copies 16 rows a step, and its lanes look up their tokens a step ahead. Padding is zero.
  const int lane = own_lane();
  const auto slot_at = [&](int step) {
    const int row = step * kStepDepth + copy_row(lane % kCopiesPerBlock);
    return row < rows ? routing.row_slot[first_row + row] : -1;
  };
  int slot = slot_at(0);

  GemmTile<T, Major::kWidth, Major::kWidth> gemm(shared_memory);
  gemm.multiply(ceil_div(rows, kStepDepth), kTileSide / 16, [&](uint32_t a, uint32_t b, int step) {
    const uint32_t row_side = operands.token_side_first ? b : a, token_side = operands.token_side_first ? a : b;
    const int own_token = slot < 0 ? -1 : int(unsigned(slot) / unsigned(routing.top_k));
    slot = slot_at(step + 1);
#pragma unroll
    for (int block = 0; block < 2; ++block) {
      copy_block(row_side + block * kBlockBytes, by_row, rows, row_width, row_width, step * kStepDepth,
                 row_feature + 64 * block);
    }
#pragma unroll
    for (int i = 0; i < kCopiesPerBlock; ++i) {
      const int token = __shfl_sync(kAllLanes, own_token, i, 8);
#pragma unroll
      for (int block = 0; block < 2; ++block) {
        const int col = token_feature + 64 * block + copy_col();
        const bool valid = token >= 0 && col < token_width;
        copy_chunk(token_side + block * kBlockBytes, i, by_token + (valid ? int64_t(token) * token_width + col : 0),
                   valid);
      }
    }
  });

  const bool swapped = operands.token_side_first;
  const int height = swapped ? token_width : row_width, width = swapped ? row_width : token_width;
  const int top = swapped ? token_feature : row_feature, left = swapped ? row_feature : token_feature;
  constexpr int kThreadsPerRow = kTileSide / kVectorSize;
  const int col = threadIdx.x % kThreadsPerRow * kVectorSize;
  if (left + col >= width) return;
  T* out = static_cast<T*>(operands.out) + (int64_t(expert) * height + top) * width + left + col;
#pragma unroll 4
  for (int row = threadIdx.x / kThreadsPerRow; row < min(kTileSide, height - top);
       row += kGemmThreads / kThreadsPerRow) {
    store_vector(out + int64_t(row) * width, narrow<T>(gemm.sums_at(row, col)));
  }
}

}  // namespace

void weight_grad(const Launcher& launch, const WeightGrad& operands, const Routing& routing) {
  const int64_t tiles = ceil_div(operands.by_row.cols, kTileSide) * ceil_div(operands.by_token.cols, kTileSide);
  with_half_type(operands.by_row.dtype, [&](auto type) {
    launch(sum_outer_products<decltype(type)>, {routing.experts * tiles, kGemmThreads, kGemmSharedBytes}, operands,
           routing);
  });
}

}  // namespace hk::moe::sm80
