// The grouped GEMM behind both projections and their input gradients. `a` is the rows and `b` the weights.
#include "finish.cuh"
#include "packed_lines.cuh"
#include "pipeline.cuh"

namespace hk::moe::sm80 {
namespace {

constexpr int kMaxGroups = kTileRows / kGroupRows;
using PlaceInB = CopyPlace<kLinesOfB>;

// A thread takes the same columns of several rows.
template <class T, Gating kGating, int kWarpCols>
__device__ __forceinline__ void finish_group(char* sums, const Projection& projection, int expert, int first_row,
                                             const Columns<kWarpCols>& columns) {
  using Sums = WarpSums<kWarpCols>;
  constexpr int kThreadsPerRow = kWarpCols / kVectorSize / (kGating == Gating::kNone ? 1 : 2);
  constexpr int kDistance = kGating == Gating::kHalves ? Columns<kWarpCols>::kHalf : kVectorSize;
  const int own_col = lane_index() % kThreadsPerRow * kVectorSize * (kGating == Gating::kInterleaved ? 2 : 1);
  const int col = Sums::first_col() + own_col;
  if (columns.left(col) <= 0) return;
#pragma unroll 1
  for (int row = lane_index() / kThreadsPerRow; row < kGroupRows; row += kWarpSize / kThreadsPerRow) {
    finish_vector<T, kGating>(projection, expert, first_row + row, columns.weight_row(col),
                              [&](int v, int) { return Sums::shared_at(sums, row, own_col + v * kDistance); });
  }
}

// What does not depend on how the weights are stored. The steps of a low-rank term follow those of the weight.
template <class T, Major kWeightMajor, int kWarpCols>
class Project {
 public:
  using Element = T;
  using Sums = WarpSums<kWarpCols>;
  static constexpr Major kMajorA = Major::kDepth, kMajorB = kWeightMajor;

  struct Tile : RowTile {
    int slices;
  };

  struct Operands {
    Projection projection;
    Routing routing;
    TileOrder order;
  };

  __device__ __forceinline__ explicit Project(const Operands& operands)
      : projection_(operands.projection), routing_(operands.routing) {
    if (warp_index() == kFindingWarp) walk() = Walk(routing_.offsets, routing_.experts, operands.order);
  }

  __device__ __forceinline__ Tile find(int index) {
    const int rank = projection_.expansion.low.cols;
    return {walk()(index, 0), (own_steps() + ceil_div(rank, kStepDepth)) * kSlices};
  }

  __device__ __forceinline__ int turn_step() const { return projection_.expansion.low.cols ? own_steps() : 0; }

  __device__ __forceinline__ void copy_a(uint32_t target, int i) {
    copy_vector(target, i, inputs_[i], depth_left_ > 0);
    inputs_[i] += kStepDepth;
    if (i == 3) depth_left_ -= kStepDepth;
  }

  __device__ __forceinline__ void finish(const Tile& tile, const Sums& sums, char* scratch) const {
    const Columns<kWarpCols> columns(projection_, tile.column);
    const Matrix& act = projection_.act;
    const Gate& gate = projection_.gate;
    if (gate.gating == Gating::kNone && gate.activation == Activation::kIdentity && !projection_.weights.bias &&
        !projection_.pre.data) {
      return sums.store(scratch, static_cast<T*>(act.data) + tile.first_row * act.cols + columns.first,
                        tile.groups * kGroupRows, columns.left(0), act.cols);
    }
#pragma unroll 1
    for (int group = 0; group < Sums::groups_of(tile.groups); ++group) {
      sums.share(scratch, group);
      const int row = tile.first_row + Sums::first_row(group);
      switch (gate.gating) {
        case Gating::kNone: finish_group<T, Gating::kNone>(scratch, projection_, tile.expert, row, columns); break;
        case Gating::kHalves: finish_group<T, Gating::kHalves>(scratch, projection_, tile.expert, row, columns); break;
        default: finish_group<T, Gating::kInterleaved>(scratch, projection_, tile.expert, row, columns);
      }
    }
  }

 protected:
  __device__ __forceinline__ void begin_rows(const RowTile& tile) {
    tile.valid() ? aim_rows(tile, projection_.input, projection_.gathers) : void(depth_left_ = 0);
  }

  __device__ __forceinline__ void turn_rows(const RowTile& tile) { aim_rows(tile, projection_.expansion.low, false); }

  const Projection& projection_;

 private:
  using Walk = RowTileWalk<kMaxGroups>;

  // It lies in shared memory, since registers are scarce.
  static __device__ __forceinline__ Walk& walk() {
    __shared__ __align__(alignof(Walk)) char walks[kWarpSize * sizeof(Walk)];
    return reinterpret_cast<Walk*>(walks)[lane_index()];
  }

  __device__ __forceinline__ int own_steps() const { return ceil_div(int(projection_.weights.in), kStepDepth); }

  // A warp copies one group. Padding rows repeat token 0; nothing reads their results.
  __device__ __forceinline__ void aim_rows(const RowTile& tile, const Matrix& input, bool gathers) {
    const int first_row = tile.first_row + min(int(warp_index()), tile.groups - 1) * kGroupRows + lane_index() / 8;
    repeat<4>([&](int i) {
      const int row = first_row + i * kLinesAtOnce;
      const int input_row = gathers ? unsigned(max(routing_.row_slot[row], 0)) / unsigned(routing_.top_k) : row;
      inputs_[i] = static_cast<const T*>(input.data) + input_row * input.cols + PlaceInB::col();
    });
    depth_left_ = int(warp_index()) < tile.groups ? input.cols - PlaceInB::col() : 0;
  }

  const Routing& routing_;
  const T* inputs_[4];
  int depth_left_;
};

template <class T, Major kWeightMajor>
class ProjectPlain : public Project<T, kWeightMajor, 64> {
  using Base = Project<T, kWeightMajor, 64>;
  using Base::projection_;

 public:
  using Base::Base;
  static constexpr bool kHasShortTiles = true;

  __device__ __forceinline__ void begin(const RowTile& tile) {
    this->begin_rows(tile);
    tile.valid() ? aim(tile, projection_.weights) : weights_.close();
  }

  __device__ __forceinline__ void turn(const RowTile& tile) {
    this->turn_rows(tile);
    aim(tile, projection_.expansion.b);
  }

  __device__ __forceinline__ void copy_b(uint32_t target, int i) { weights_.copy(target, i); }

 private:
  __device__ __forceinline__ void aim(const RowTile& tile, const Weights& weights) {
    const Columns<Base::Sums::kCols> columns(projection_, tile.column);
    const T* matrix = static_cast<const T*>(weights.data) + tile.expert * weights.expert_stride;
    const int col = 64 * PlaceInB::block() + (kWeightMajor == Major::kDepth ? PlaceInB::line() : PlaceInB::col());
    const int row = columns.weight_row(col), end = row + columns.left(col);
    kWeightMajor == Major::kDepth ? weights_.aim(matrix, end, weights.in, weights.out_stride, row, PlaceInB::col())
                                  : weights_.aim(matrix, weights.in, end, weights.in_stride, PlaceInB::line(), row);
  }

  Window<kWeightMajor, kLinesOfB> weights_;
};

template <class T, Major kWeightMajor>
struct ProjectPacked : Project<T, kWeightMajor, PackedLines<T, kWeightMajor>::kCols> {
  using ProjectPacked::Project::Project;
  PackedLines<T, kWeightMajor> packed{this->projection_};

  __device__ __forceinline__ void begin(const RowTile& tile) { this->begin_rows(tile), packed.begin(tile); }
  __device__ __forceinline__ void turn(const RowTile& tile) { this->turn_rows(tile), packed.turn(); }
};

}  // namespace

void project(const Launcher& launch, const Projection& projection, const Routing& routing) {
  const Weights& weights = projection.weights;
  const int columns = ceil_div(weights.out, kTileCols);
  const int64_t most_row_tiles = routing.slots() / kTileRows + std::min(routing.experts, routing.slots());
  const TileOrder order{.columns = columns, .cluster = 1, .band = 16, .by_size = false};
  with_half_type(projection.input.dtype, [&]<class T>(T) {
    const auto run = [&]<class Problem>() {
      launch_gemm<Problem>(launch, most_row_tiles * columns, projection.tile_counter, {projection, routing, order});
    };
    const auto run_as = [&]<Major kMajor>() {
      weights.packed ? run.template operator()<ProjectPacked<T, kMajor>>()
                     : run.template operator()<ProjectPlain<T, kMajor>>();
    };
    weights.transposed() ? run_as.template operator()<Major::kWidth>() : run_as.template operator()<Major::kDepth>();
  });
}

}  // namespace hk::moe::sm80
