// The weight gradients. The reduction runs over an expert's rows, and by_token is gathered along it.
#include "pipeline.cuh"

namespace hk::moe::sm80 {
namespace {

template <class T, bool kTokenSideFirst>
class SumOuterProducts {
 public:
  using Element = T;
  using Sums = WarpSums<64>;
  static constexpr Major kMajorA = Major::kWidth, kMajorB = Major::kWidth;
  static constexpr bool kHasShortTiles = false;

  struct Tile {
    static constexpr int groups = kTileRows / 16;
    int expert, top, left, first_row, slices;

    __device__ __forceinline__ bool valid() const { return expert >= 0; }
  };

  struct Operands : WeightGrad {
    Routing routing;
  };

  __device__ __forceinline__ explicit SumOuterProducts(const Operands& operands)
      : operands_(operands), routing_(operands.routing) {}

  __device__ __forceinline__ Tile find(unsigned index) const {
    const unsigned row_tiles = ceil_div(height(), kTileRows), col_tiles = ceil_div(width(), kTileCols);
    const int expert = index / col_tiles / row_tiles;
    if (expert >= routing_.experts) return {-1};
    const int top = index / col_tiles % row_tiles * kTileRows, left = index % col_tiles * kTileCols;
    const int first_row = routing_.offsets[expert];
    return {expert, top, left, first_row, (routing_.offsets[expert + 1] - first_row) / kSliceDepth};
  }

  __device__ __forceinline__ void begin(const Tile& tile) {
    const auto [expert, top, left, first_row, slices] = tile;
    end_row_ = first_row + slices * kSliceDepth;
    const Matrix& by_row = operands_.by_row;
    by_row_.aim(by_row.data, end_row_, by_row.cols, by_row.cols, first_row + RowPlace::line(),
                (kTokenSideFirst ? left : top) + 64 * RowPlace::block() + RowPlace::col());
    token_col_ = (kTokenSideFirst ? top : left) + 64 * TokenPlace::block() + TokenPlace::col();
    row_ = first_row + TokenPlace::first_line() + lane_index() % kTokenLines;
    slot_ = slot_at(row_);
    next_token();
  }

  __device__ __forceinline__ int turn_step() const { return 0; }
  __device__ __forceinline__ void turn(const Tile&) const {}

  __device__ __forceinline__ void copy_a(uint32_t target, int i) {
    kTokenSideFirst ? gather(target, i) : by_row_.copy(target, i);
  }
  __device__ __forceinline__ void copy_b(uint32_t target, int i) {
    kTokenSideFirst ? by_row_.copy(target, i) : gather(target, i);
  }

  __device__ __forceinline__ void finish(const Tile& tile, const Sums& sums, char* scratch) const {
    T* out = static_cast<T*>(operands_.out) + (int64_t(tile.expert) * height() + tile.top) * width() + tile.left;
    sums.store(scratch, out, height() - tile.top, width() - tile.left, width());
  }

 private:
  static constexpr int kTokenLines = kTokenSideFirst ? kLinesOfA : kLinesOfB;
  static constexpr int kRowLines = kTokenSideFirst ? kLinesOfB : kLinesOfA;
  using TokenPlace = CopyPlace<kTokenLines>;
  using RowPlace = CopyPlace<kRowLines>;

  __device__ __forceinline__ int height() const {
    return (kTokenSideFirst ? operands_.by_token : operands_.by_row).cols;
  }
  __device__ __forceinline__ int width() const {
    return (kTokenSideFirst ? operands_.by_row : operands_.by_token).cols;
  }
  __device__ __forceinline__ int slot_at(int row) const { return row < end_row_ ? routing_.row_slot[row] : -1; }

  // Each lane looks up one of the warp's lines, a step ahead. Padding is zero.
  __device__ __forceinline__ void next_token() {
    token_ = slot_ < 0 ? -1 : int(unsigned(slot_) / unsigned(routing_.top_k));
    slot_ = slot_at(row_ += kStepDepth);
  }

  __device__ __forceinline__ void gather(uint32_t target, int i) {
    const int cols = operands_.by_token.cols;
    const int token = __shfl_sync(kAllLanes, token_, i * kLinesAtOnce + own_lane() / 8);
    const char* first = static_cast<const char*>(operands_.by_token.data) + token_col_ * sizeof(T);
    copy_vector(target, i, row_address(first, token, cols * sizeof(T)), token >= 0 && token_col_ < cols);
    if (i + 1 == kTokenLines / kLinesAtOnce) next_token();
  }

  const WeightGrad& operands_;
  const Routing& routing_;
  Window<Major::kWidth, kRowLines> by_row_;
  int token_col_, row_, end_row_, slot_, token_;
};

}  // namespace

void weight_grad(const Launcher& launch, const WeightGrad& operands, const Routing& routing) {
  int64_t height = operands.by_row.cols, width = operands.by_token.cols;
  if (operands.token_side_first) std::swap(height, width);
  const int64_t tiles = routing.experts * ceil_div(height, kTileRows) * ceil_div(width, kTileCols);
  with_half_type(operands.by_row.dtype, [&](auto type) {
    using T = decltype(type);
    int* counter = launch.zeros<int>(1);
    operands.token_side_first ? launch_gemm<SumOuterProducts<T, true>>(launch, tiles, counter, {operands, routing})
                              : launch_gemm<SumOuterProducts<T, false>>(launch, tiles, counter, {operands, routing});
  });
}

}  // namespace hk::moe::sm80
