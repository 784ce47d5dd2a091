// The two products of a low-rank term that read a wide matrix once. Memory bounds them, so mma.sync serves all GPUs.
// A block takes kTiles times 16 of the ranks.
#include <algorithm>

#include "common/cuda/any_dtype.cuh"
#include "common/cuda/sm80/gemm.cuh"
#include "row_tiles.cuh"

namespace hk::moe {
namespace {

using namespace hk::sm80;

constexpr int kWarps = kGemmThreads / kWarpSize, kGroupBytes = kGroupRows * kSwizzleBytes;
constexpr int kRankTile = 16, kMostTiles = 4;

// load(stage, step) starts a step's copies, kStages - 1 steps before use(stage) reads them.
template <int kStages, int kBytes, class Load, class Use>
__device__ __forceinline__ void stream(int steps, Load load, Use use) {
  extern __shared__ __align__(128) char shared_memory[];
  const auto stage = [&](int step) { return shared_address(shared_memory) + step % kStages * kBytes; };
  const auto start = [&](int step) {
    if (step < steps) load(stage(step), step);
    end_copy_group();
  };
  repeat<kStages - 1>(start);
#pragma unroll 1
  for (int step = 0; step < steps; ++step) {
    wait_for_copy_groups<kStages - 2>();
    __syncthreads();
    start(step + kStages - 1);
    use(stage(step));
  }
}

// The wide matrix, by the rows of the routing.
template <class T>
struct Wide {
  const T* data;
  const int* row_slot;
  int width, top_k;  // top_k is 0 if it has a row for each row

  Wide(const Matrix& matrix, bool gathers, const Routing& routing)
      : data(static_cast<const T*>(matrix.data)),
        row_slot(routing.row_slot),
        width(matrix.cols),
        top_k(gathers ? routing.top_k : 0) {}

  __device__ __forceinline__ int slot_at(int row, int end) const { return row < end ? row_slot[row] : -1; }

  // Its row for a row of the routing, or -1 for padding.
  __device__ __forceinline__ int row_for(int row, int slot) const {
    return slot < 0 ? -1 : top_k ? int(unsigned(slot) / unsigned(top_k)) : row;
  }

  __device__ __forceinline__ void copy(uint32_t block, int group, int row, int col) const {
    const bool valid = row >= 0 && col < width;
    copy_chunk(block, group, valid ? data + int64_t(row) * width + col : data, valid);
  }
};

// A step has kBlocks blocks of 64 columns, each with the tile's rows and then the factor's.
template <class T, int kTiles, int kWarpGroups, int kBlocks, int kStages>
struct Shrink {
  static constexpr int kGroups = kWarps * kWarpGroups, kPartBytes = (kGroups + kTiles) * kGroupBytes;
  static constexpr int kSharedBytes = kStages * kBlocks * kPartBytes;

  Wide<T> input;
  Weights a;
  float scale;
  Routing routing;
  Matrix low;

  __host__ __device__ int columns() const { return ceil_div(int(low.cols), kTiles * kRankTile); }
  int64_t blocks() const {
    return columns() * (routing.slots() / (kGroups * kGroupRows) + std::min(routing.experts, routing.slots()));
  }

  __device__ __forceinline__ void run() const {
    const RowTile tile =
        RowTileWalk<kGroups>(routing.offsets, routing.experts, {columns(), 1, 1, false})(blockIdx.x, 0);
    if (!tile.valid()) return;
    const int warp = threadIdx.x / kWarpSize, first_rank = tile.column * kTiles * kRankTile;
    const T* factor = static_cast<const T*>(a.data) + tile.expert * a.expert_stride;
    int rows[kGroups];
    repeat<kGroups>([&](int i) {
      rows[i] = input.slot_at(tile.first_row + copy_row(i), tile.first_row + tile.groups * kGroupRows);
    });
    repeat<kGroups>([&](int i) { rows[i] = input.row_for(tile.first_row + copy_row(i), rows[i]); });

    const auto load = [&](uint32_t stage, int step) {
      repeat<kBlocks>([&](int block) {
        const int col = (step * kBlocks + block) * kStepDepth + copy_col();
        repeat<kGroups>([&](int i) {
          if (i < tile.groups) input.copy(stage + block * kPartBytes, i, rows[i], col);
        });
        repeat<kTiles>([&](int i) {
          const int rank = first_rank + copy_row(i);
          const bool valid = rank < a.out && col < input.width;
          copy_chunk(stage + block * kPartBytes, kGroups + i, valid ? factor + rank * a.out_stride + col : factor,
                     valid);
        });
      });
    };
    float sums[kWarpGroups][2 * kTiles][4] = {};
    stream<kStages, kBlocks * kPartBytes>(ceil_div(input.width, kBlocks * kStepDepth), load, [&](uint32_t stage) {
      if (warp >= tile.groups) return;
      repeat<4 * kBlocks>([&](int slice) {
        const uint32_t part = stage + slice / 4 * kPartBytes;
        uint32_t left[kWarpGroups][4], right[kTiles][4];
        repeat<kWarpGroups>(
            [&](int m) { load_fragment<Major::kDepth>(left[m], part, (warp + m * kWarps) * kGroupRows, slice % 4); });
        repeat<kTiles>(
            [&](int n) { load_fragment<Major::kDepth>(right[n], part, (kGroups + n) * kGroupRows, slice % 4); });
        repeat<kWarpGroups>([&](int m) {
          repeat<2 * kTiles>([&](int n) { mma<T>(sums[m][n], left[m], right[n / 2][n % 2], right[n / 2][n % 2 + 2]); });
        });
      });
    });

    repeat<kWarpGroups>([&](int m) {
      repeat<4 * kTiles>([&](int i) {
        const int group = warp + m * kWarps, n = i / 2, lower = i % 2, rank = first_rank + 8 * n + own_lane() % 4 * 2;
        const int64_t row = tile.first_row + group * kGroupRows + 8 * lower + own_lane() / 4;
        if (group >= tile.groups || rank >= low.cols) return;
        static_cast<uint32_t*>(low.data)[(row * low.cols + rank) / 2] =
            pack<T>(scale * sums[m][n][2 * lower], scale * sums[m][n][2 * lower + 1]);
      });
    });
  }
};

// A block takes kBlocks times 64 columns of all of one expert's rows, kGroups groups at a step.
template <class T, int kTiles, int kGroups, int kBlocks, int kStages>
struct FactorGrad {
  static constexpr int kRows = kGroups * kGroupRows, kPartBytes = kGroups * kGroupBytes;
  static constexpr int kChunks = 2 * kTiles, kLowRowBytes = 16 * (kChunks + 1);  // padded against bank conflicts
  static constexpr int kStageBytes = kBlocks * kPartBytes + round_up(kRows * kLowRowBytes, 128);
  static constexpr int kSharedBytes = kStages * kStageBytes;

  Wide<T> wide;
  Matrix low;
  const int* offsets;
  Array out;

  __host__ __device__ int slabs() const { return ceil_div(wide.width, kBlocks * kStepDepth); }
  __host__ __device__ int rank_parts() const { return ceil_div(int(low.cols), kTiles * kRankTile); }
  int64_t blocks() const { return out.sizes[0] * slabs() * rank_parts(); }

  __device__ __forceinline__ void run() const {
    // Blocks that gather take the same columns at the same time, which then come from L2.
    const int experts = out.sizes[0], task = blockIdx.x / rank_parts();
    const int expert = wide.top_k ? task % experts : task / slabs(),
              slab = wide.top_k ? task / experts : task % slabs();
    const int first_rank = blockIdx.x % rank_parts() * kTiles * kRankTile, first_col = slab * kBlocks * kStepDepth;
    const int first_row = offsets[expert], end = offsets[expert + 1], warp = threadIdx.x / kWarpSize, lane = own_lane();

    int slots[kGroups];  // read one step ahead
    const auto read_slots = [&](int row) {
      repeat<kGroups>([&](int i) { slots[i] = wide.slot_at(row + copy_row(i), end); });
    };
    read_slots(first_row);
    const auto load = [&](uint32_t stage, int step) {
      const int base = first_row + step * kRows;
      repeat<kGroups>([&](int i) {
        const int row = wide.row_for(base + copy_row(i), slots[i]);
        repeat<kBlocks>([&](int block) {
          wide.copy(stage + block * kPartBytes, i, row, first_col + block * kStepDepth + copy_col());
        });
      });
      for (int i = threadIdx.x; i < kRows * kChunks; i += kGemmThreads) {
        const int row = i / kChunks, rank = first_rank + i % kChunks * kVectorSize;
        const bool valid = base + row < end && rank < low.cols;
        const T* source = static_cast<const T*>(low.data) + (valid ? (base + row) * low.cols + rank : 0);
        copy_async(stage + kBlocks * kPartBytes + row * kLowRowBytes + i % kChunks * 16, source, valid);
      }
      read_slots(base + kRows);
    };
    // A warp has 16 columns of each block.
    float sums[kTiles][2 * kBlocks][4] = {};
    stream<kStages, kStageBytes>(ceil_div(end - first_row, kRows), load, [&](uint32_t stage) {
      repeat<kGroups>([&](int slice) {
        const int row = slice * kSliceDepth + lane / 16 * 8 + lane % 8;
        uint32_t left[kTiles][4], right[kBlocks][4];
        repeat<kTiles>([&](int m) {
          load_matrices<true>(left[m], stage + kBlocks * kPartBytes + row * kLowRowBytes + (2 * m + lane / 8 % 2) * 16);
        });
        repeat<kBlocks>(
            [&](int n) { load_fragment<Major::kWidth>(right[n], stage + n * kPartBytes, 16 * warp, slice); });
        repeat<kTiles>([&](int m) {
          repeat<2 * kBlocks>(
              [&](int n) { mma<T>(sums[m][n], left[m], right[n / 2][n % 2], right[n / 2][n % 2 + 2]); });
        });
      });
    });

    repeat<2 * kTiles>([&](int half) {
      const int rank = first_rank + 8 * half + lane / 4;
      repeat<2 * kBlocks>([&](int n) {
        const int col = first_col + n / 2 * kStepDepth + 16 * warp + n % 2 * 8 + lane % 4 * 2;
        if (rank >= out.sizes[1] || col >= wide.width) return;
        const float first = sums[half / 2][n][half % 2 * 2], second = sums[half / 2][n][half % 2 * 2 + 1];
        const int64_t pair = (expert * out.strides[0] + rank * out.strides[1] + col) / 2;
        if (out.dtype == Dtype::kFloat32) {
          static_cast<float2*>(out.data)[pair] = {first, second};
        } else {
          static_cast<uint32_t*>(out.data)[pair] =
              out.dtype == Dtype::kBFloat16 ? pack<nv_bfloat16>(first, second) : pack<__half>(first, second);
        }
      });
    });
  }
};

template <class Problem>
__global__ void __launch_bounds__(kGemmThreads) low_rank_kernel(const __grid_constant__ Problem problem) {
  follow_previous_kernel();
  problem.run();
}

template <class Problem>
void launch_problem(const Launcher& launch, const Problem& problem) {
  launch(low_rank_kernel<Problem>, {problem.blocks(), kGemmThreads, Problem::kSharedBytes}, problem);
}

// One thread a vector.
template <class T>
__global__ void __launch_bounds__(kGemmThreads) apply_scores(Matrix low, Scores scores, const int* row_slot, T* out) {
  follow_previous_kernel();
  const int64_t first = (int64_t(blockIdx.x) * kGemmThreads + threadIdx.x) * kVectorSize, row = first / low.cols;
  if (row >= low.rows) return;
  Floats scored{};
  if (const int slot = row_slot[row]; slot >= 0) {
    add_scaled(scored, score_of<T>(scores, slot), widen<T>(load_vector(static_cast<const T*>(low.data) + first)));
  }
  store_vector(out + first, narrow<T>(scored));
}

}  // namespace

void shrink(Context& context, const Matrix& input, bool gathers, const Weights& a, float scale, const Routing& routing,
            const Matrix& low) {
  const Launcher launch(context);
  with_half_type(low.dtype, [&]<class T>(T) {
    const Wide<T> wide(input, gathers, routing);
    if (low.cols > kRankTile)
      return launch_problem(launch, Shrink<T, kMostTiles, 2, 1, 3>{wide, a, scale, routing, low});
    launch_problem(launch, Shrink<T, 1, 2, 1, 2>{wide, a, scale, routing, low});
  });
}

void dense_factor_grad(Context& context, const Matrix& low, const Scores& scores, const Matrix& wide, bool gathers,
                       const Routing& routing, const Array& out) {
  const Launcher launch(context);
  with_half_type(low.dtype, [&]<class T>(T) {
    const Matrix scored = scores.data ? scratch_matrix(context, low.rows, low.cols, low.dtype) : low;
    if (scores.data) {
      launch(apply_scores<T>, {ceil_div(low.rows * low.cols / kVectorSize, kGemmThreads), kGemmThreads}, low, scores,
             routing.row_slot, static_cast<T*>(scored.data));
    }
    const Wide<T> rows(wide, gathers, routing);
    if (low.cols > kRankTile)
      return launch_problem(launch, FactorGrad<T, kMostTiles, 4, 2, 3>{rows, scored, routing.offsets, out});
    launch_problem(launch, FactorGrad<T, 1, 2, 4, 3>{rows, scored, routing.offsets, out});
  });
}

}  // namespace hk::moe
