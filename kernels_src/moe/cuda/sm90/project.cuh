// The grouped GEMM behind both projections and their input gradients. `a` is the weights and `b` the rows,
// because wgmma's `b` side has any width while its `a` side is fixed.
#pragma once

#include "common/cuda/sm90/gemm.cuh"
#include "gather.cuh"
#include "project_epilogue.cuh"

namespace hk::moe::sm90 {

template <class T, Major kWeightMajor>
struct Project {
  using Tile = RowTile;
  static constexpr int kMaxWidth = kMaxGroups * kGroupRows;

  CUtensorMap weights, rows;
  RowEpilogue<T> epilogue;
  const T* tokens;  // the input if it is gathered, else null
  const int *offsets, *row_slot;
  int* tile_counter;
  int experts, top_k, depth, cluster;
  TileOrder order;

  __device__ __forceinline__ auto tile_order() const { return RowTileWalk<kMaxGroups>(offsets, experts, order); }
  __device__ __forceinline__ bool gathers() const { return tokens != nullptr; }
  __device__ __forceinline__ int steps(const Tile&) const { return ceil_div(unsigned(depth), kStepDepth); }
  __device__ __forceinline__ int result_stages() const { return 1 + epilogue.keeps_pre; }

  __device__ __forceinline__ void load(Loader<RowRing>& loader, const Tile& tile, int step) const {
    const int col = step * kStepDepth, groups = gathers() ? 0 : tile.groups;
    loader.load_a(weights, groups * kGroupBytes, [&](int block) {
      const int row = epilogue.weight_row(tile, block);
      return kWeightMajor == Major::kDepth ? Corner{tile.expert, row, col} : Corner{tile.expert, col, row};
    });
#pragma unroll 1
    for (int group = 0; group < groups; ++group) {
      loader.load_b(group * kGroupBytes, rows, {0, tile.first_row + group * kGroupRows, col});
    }
  }

  // Eight threads copy the 128 bytes of a row, so the warpgroup copies a group at once. Padding rows repeat token 0;
  // nothing reads their results.
  __device__ __forceinline__ void gather(Gatherer<RowRing>& gatherer, const Tile& tile) const {
    const int row = threadIdx.x / 8, chunk = threadIdx.x % 8;
    uint32_t token[kMaxGroups];
#pragma unroll
    for (int i = 0; i < kMaxGroups; ++i) {
      token[i] = i < tile.groups ? max(row_slot[tile.first_row + i * kGroupRows + row], 0) : 0;
    }
#pragma unroll
    for (int i = 0; i < kMaxGroups; ++i) token[i] /= top_k;

#pragma unroll 1
    for (int col = chunk * kVectorSize; col < steps(tile) * kStepDepth; col += kStepDepth) {
      const bool inside = col < depth;
      const char* source = reinterpret_cast<const char*>(tokens + (inside ? col : 0));
      gatherer.step([&](uint32_t b) {
#pragma unroll
        for (int i = 0; i < kMaxGroups; ++i) {
          const char* address = row_address(source, token[i], depth * sizeof(T));
          if (i < tile.groups) copy_async(b + i * kGroupBytes + swizzled(row, chunk), address, inside);
        }
      });
    }
  }

  __device__ __forceinline__ void consume(Consumer<RowRing>& consumer, const Tile& tile) const {
    RowSums sums;
    if (epilogue.bias) epilogue.start_from_bias(sums, tile, consumer.id);
    multiply(consumer, sums, tile);
    epilogue.put(consumer, sums, tile.groups);
  }

  __device__ __forceinline__ void store(Storer<RowRing>& storer, const Tile& tile) const {
    epilogue.store(storer, tile);
  }

  // The width of a product is part of the instruction, so each width has its own loop.
  template <int kGroups = kMaxGroups>
  __device__ __forceinline__ void multiply(Consumer<RowRing>& consumer, RowSums& sums, const Tile& tile) const {
    if constexpr (kGroups > 1) {
      if (tile.groups < kGroups) return multiply<kGroups - 1>(consumer, sums, tile);
    }
    consumer.multiply<T, kGroups * kGroupRows, kWeightMajor, Major::kDepth>(sums, steps(tile),
                                                                            epilogue.bias != nullptr);
  }
};

inline CUtensorMap row_map(const Matrix& matrix, int halves = 1) {
  const int64_t width = matrix.cols / halves;
  return tensor_map(matrix.data, {halves, matrix.rows, width, width, matrix.cols}, kGroupRows);
}

inline CUtensorMap weight_map(const Weights& w) {
  const TensorShape shape = w.transposed() ? TensorShape{w.experts, w.in, w.out, w.expert_stride, w.in_stride}
                                           : TensorShape{w.experts, w.out, w.in, w.expert_stride, w.out_stride};
  return tensor_map(w.data, shape, 64);
}

template <class T, Major kWeightMajor>
void project_as(const Launcher& launch, const Projection& projection, const Routing& routing) {
  const Weights& weights = projection.weights;
  const int halves = projection.gate.gating == Gating::kHalves ? 2 : 1;
  Project<T, kWeightMajor> problem{};
  RowEpilogue<T>& epilogue = problem.epilogue;
  epilogue.act = row_map(projection.act);
  epilogue.keeps_pre = projection.pre.data != nullptr;
  if (epilogue.keeps_pre) epilogue.pre = row_map(projection.pre, halves);
  epilogue.bias = static_cast<const T*>(weights.bias);
  epilogue.gate = projection.gate;
  epilogue.width = weights.out / halves;

  problem.weights = weight_map(weights);
  if (!projection.gathers) {
    problem.rows = row_map(projection.input);
  } else if (repays_gathering_first(weights.out, routing)) {
    const Matrix rows = scratch_matrix(launch.context, routing.rows(), weights.in, projection.input.dtype);
    gather_rows(launch, projection.input, 0, routing, rows);
    problem.rows = row_map(rows);
  } else {
    problem.tokens = static_cast<const T*>(projection.input.data);
  }
  problem.offsets = routing.offsets;
  problem.row_slot = routing.row_slot;
  problem.tile_counter = projection.tile_counter;
  problem.experts = routing.experts;
  problem.top_k = routing.top_k;
  problem.depth = weights.in;
  // Sharing the weights between two blocks pays once an expert has more rows than one block takes.
  problem.cluster = routing.slots() > routing.experts * problem.kMaxWidth ? 2 : 1;
  problem.order = {.columns = ceil_div(epilogue.width, kTileHeight / halves),
                   .cluster = problem.cluster,
                   .band = 8,
                   .by_size = weights.in >= 8192 && routing.slots() >= 1024 * routing.experts};
  launch_gemm(launch, problem);
}

template <class T>
void project(const Launcher& launch, const Projection& projection, const Routing& routing) {
  projection.weights.transposed() ? project_as<T, Major::kWidth>(launch, projection, routing)
                                  : project_as<T, Major::kDepth>(launch, projection, routing);
}

}  // namespace hk::moe::sm90
