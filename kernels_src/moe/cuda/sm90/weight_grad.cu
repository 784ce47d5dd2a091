// The weight gradients. The reduction runs over an expert's rows: `a` is by_row and `b` is by_token, gathered.
#include <algorithm>

#include "common/cuda/sm90/gemm.cuh"
#include "gather.cuh"

namespace hk::moe::sm90 {
namespace {

using namespace hk::sm90;

struct alignas(16) GradTile {
  int expert;
  int position;  // row-side tile * token_tiles + token-side tile
  int first_row, rows;

  __device__ __forceinline__ bool valid() const { return expert >= 0; }
};

template <class T, bool kTokenSideFirst>
struct OuterProducts {
  using Tile = GradTile;
  static constexpr int kMaxWidth = 128;
  static constexpr int kBand = 8;
  using GradRing = Ring<Tile, kMaxWidth>;

  CUtensorMap by_row, gathered, out;
  const char* by_token;  // null if it has been gathered
  const int *offsets, *row_slot;
  int* tile_counter;
  int experts, top_k, token_width, cluster;
  int row_tiles, token_tiles;  // along each side of an expert's gradient; a cluster's tiles count as one

  __device__ __forceinline__ auto tile_order() const {
    return [this](int index, int) -> Tile {
      const int expert = index / (row_tiles * token_tiles);
      if (expert >= experts) return {-1, 0, 0, 0};
      // A band of token-side tiles goes through all row-side tiles before the next begins, so that it stays in L2.
      index %= row_tiles * token_tiles;
      const int first = index / (kBand * row_tiles) * kBand, width = min(kBand, token_tiles - first);
      index -= first * row_tiles;
      const int first_row = offsets[expert];
      return {expert, index / width * token_tiles + first + index % width, first_row, offsets[expert + 1] - first_row};
    };
  }

  __device__ __forceinline__ bool gathers() const { return by_token != nullptr; }
  __device__ __forceinline__ int steps(const Tile& tile) const { return ceil_div(unsigned(tile.rows), kStepDepth); }
  __device__ __forceinline__ int result_stages() const { return 1; }
  __device__ __forceinline__ int row_feature(const Tile& tile) const {
    return tile.position / token_tiles * kTileHeight;
  }

  __device__ __forceinline__ int token_feature(const Tile& tile) const {
    return (tile.position % token_tiles * cluster + cluster_rank()) * kMaxWidth;
  }

  __device__ __forceinline__ void load(Loader<GradRing>& loader, const Tile& tile, int step) const {
    const int row = tile.first_row + step * kStepDepth, feature = row_feature(tile);
    const int blocks_of_b = gathers() ? 0 : kMaxWidth / 64;
    loader.load_a(by_row, blocks_of_b * kBlockBytes, [&](int block) { return Corner{0, row, feature + block * 64}; });
    for (int block = 0; block < blocks_of_b; ++block) {
      loader.load_b(block * kBlockBytes, gathered, {0, row, token_feature(tile) + block * 64});
    }
  }

  // A warp copies 16 rows a step, two at a time. Its lanes look up their tokens a step ahead. Padding is zero.
  __device__ __forceinline__ void gather(Gatherer<GradRing>& gatherer, const Tile& tile) const {
    constexpr int kRows = kStepDepth / kWarpsPerGroup;
    const int first = threadIdx.x / kWarpSize * kRows, chunk = threadIdx.x % 16, odd = threadIdx.x / 16 % 2;
    const int col = token_feature(tile) + chunk * kVectorSize;
    const bool inside = col < token_width;
    const char* source = by_token + (inside ? col * sizeof(T) : 0);
    const auto slot_at = [&](int row) { return row < tile.rows ? row_slot[tile.first_row + row] : -1; };

    int slot = slot_at(first + chunk);
#pragma unroll 1
    for (int done = 0; done < tile.rows; done += kStepDepth) {
      const int own_token = slot < 0 ? -1 : int(unsigned(slot) / top_k);
      slot = slot_at(done + kStepDepth + first + chunk);
      int tokens[kRows / 2];
#pragma unroll
      for (int i = 0; i < kRows / 2; ++i) tokens[i] = __shfl_sync(kAllLanes, own_token, 2 * i + odd);
      gatherer.step([&](uint32_t b) {
        const uint32_t block = b + chunk / 8 * kBlockBytes + first * kSwizzleBytes;
#pragma unroll
        for (int i = 0; i < kRows / 2; ++i) {
          copy_async(block + (swizzled(odd, chunk % 8) ^ swizzled(2 * i, 0)),
                     row_address(source, max(tokens[i], 0), token_width * sizeof(T)), inside && tokens[i] >= 0);
        }
      });
    }
  }

  __device__ __forceinline__ void consume(Consumer<GradRing>& consumer, const Tile& tile) const {
    float sums[2][kMaxWidth / 2] = {};
    const int whole_steps = tile.rows / kStepDepth, slices = tile.rows % kStepDepth / kSliceDepth;
    if (whole_steps > 0) {
      consumer.template multiply<T, kMaxWidth, Major::kWidth, Major::kWidth>(sums, whole_steps, true);
    }
    if (slices > 0) consumer.template multiply_slices<T, kMaxWidth, Major::kWidth, Major::kWidth>(sums, slices);
    consumer.put_results(true, [&](const Results& results) {
#pragma unroll
      for (int i = 0; i < 4; ++i)
        store_block<T, kTokenSideFirst>(results.at(i * kBlockBytes), sums[i / 2] + i % 2 * 32);
    });
  }

  __device__ __forceinline__ void store(Storer<GradRing>& storer, const Tile& tile) const {
    const int first_row = row_feature(tile) + storer.consumer * kTileHeight / kConsumers,
              first_col = token_feature(tile);
    storer.store(true, [&](const Results& results) {
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const int row = first_row + i / 2 * 64, col = first_col + i % 2 * 64;
        const Corner corner = kTokenSideFirst ? Corner{tile.expert, col, row} : Corner{tile.expert, row, col};
        store_box(out, corner, results.at(i * kBlockBytes));
      }
    });
  }
};

CUtensorMap step_map(const Matrix& matrix) {
  return tensor_map(matrix.data, dense_shape(1, matrix.rows, matrix.cols), kStepDepth);
}

template <class T, bool kTokenSideFirst>
void weight_grad_as(const Launcher& launch, const WeightGrad& operands, const Routing& routing) {
  const int64_t row_width = operands.by_row.cols, token_width = operands.by_token.cols;
  OuterProducts<T, kTokenSideFirst> problem{};
  problem.by_row = step_map(operands.by_row);
  problem.offsets = routing.offsets;
  problem.row_slot = routing.row_slot;
  problem.experts = routing.experts;
  problem.top_k = routing.top_k;
  problem.row_tiles = ceil_div(row_width, kTileHeight);

  const auto launch_for_token_side = [&](int64_t first, int64_t width) {
    TensorShape shape = kTokenSideFirst ? dense_shape(routing.experts, token_width, row_width)
                                        : dense_shape(routing.experts, row_width, token_width);
    (kTokenSideFirst ? shape.rows : shape.cols) = width;
    problem.out = tensor_map(static_cast<T*>(operands.out) + first * (kTokenSideFirst ? row_width : 1), shape, 64);
    problem.tile_counter = launch.zeros<int>(1);
    problem.token_width = width;
    problem.cluster = width > problem.kMaxWidth ? 2 : 1;
    problem.token_tiles = ceil_div(width, problem.kMaxWidth * problem.cluster);
    launch_gemm(launch, problem);
  };
  if (!repays_gathering_first(row_width, routing)) {
    problem.by_token = static_cast<const char*>(operands.by_token.data);
    return launch_for_token_side(0, token_width);
  }

  // One band at a time, because this is where a training step's memory peaks.
  const int64_t band = std::min<int64_t>(problem.kBand * 2 * problem.kMaxWidth, token_width);
  Matrix rows = scratch_matrix(launch.context, routing.rows(), band, operands.by_token.dtype);
  for (int64_t first = 0; first < token_width; first += band) {
    rows.cols = std::min(band, token_width - first);
    gather_rows(launch, operands.by_token, first, routing, rows);
    problem.gathered = step_map(rows);
    launch_for_token_side(first, rows.cols);
  }
}

}  // namespace

void weight_grad(const Launcher& launch, const WeightGrad& operands, const Routing& routing) {
  with_half_type(operands.by_row.dtype, [&](auto type) {
    using T = decltype(type);
    operands.token_side_first ? weight_grad_as<T, true>(launch, operands, routing)
                              : weight_grad_as<T, false>(launch, operands, routing);
  });
}

}  // namespace hk::moe::sm90
