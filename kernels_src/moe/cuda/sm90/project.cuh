// The grouped GEMM behind both projections and their input gradients. `a` is the weights and `b` the rows.
#pragma once

#include <algorithm>

#include "project_epilogue.cuh"

#ifndef STAGES
#define STAGES 4
#endif

namespace hk::moe::sm90 {

using RowPipeline = Pipeline<RowTile, kMaxGroups * kGroupRows, STAGES, RowRing::kBytes>;

struct ProjectParams {
  CUtensorMap weights, rows;
  Outputs outputs;
  const char* tokens;  // the input if it is gathered, else null
  const int *offsets, *row_slot;
  int* tile_counter;
  int experts, top_k, depth, columns, cluster, band;
  Eviction weight_eviction;

  __device__ __forceinline__ int steps() const {
    const int count = ceil_div(depth, kStepDepth);
    __builtin_assume(count > 0);
    return count;
  }
};

template <Major kMajor>
__device__ __forceinline__ void load_tiles(RowPipeline& pipeline, const ProjectParams& params) {
  RowPipeline::Cursor cursor;
  RowTile tile;
  for (int round = 0; (tile = pipeline.mailbox.peek(round)).valid(); ++round) {
    const int groups = params.tokens ? 0 : tile.groups;
    const int bytes = kBlocksOfA * kBlockBytes + groups * kGroupBytes;
    pipeline.load_tile(cursor, params.steps(), bytes, [&](RowPipeline::Stage& stage, Barrier& barrier, int step) {
      const int depth = step * kStepDepth;
      RowPipeline::load_a(stage, barrier, params.weights, params.cluster, params.weight_eviction, [&](int block) {
        const int feature = params.outputs.weight_row(tile, block);
        return kMajor == Major::kDepth ? Corner{tile.expert, feature, depth} : Corner{tile.expert, depth, feature};
      });
      for (int group = 0; group < groups; ++group) {
        const Corner corner{0, tile.first_row + group * kGroupRows, depth};
        load_box(shared_address(stage.b) + group * kGroupBytes, params.rows, corner, barrier);
      }
    });
  }
}

// Eight threads copy the 128 bytes of a row. Padding rows repeat token 0; nothing reads their results.
__device__ __forceinline__ void gather_tiles(RowPipeline& pipeline, const ProjectParams& params) {
  constexpr int kRowsAtOnce = kGatherWarps * kWarpSize / 8, kCopies = kMaxGroups * kGroupRows / kRowsAtOnce;
  const int row = threadIdx.x / 8, chunk = threadIdx.x % 8;
  const uint32_t token_bytes = params.depth * 2;
  RowPipeline::Cursor cursor;
  RowTile tile;
  for (int round = 0; (tile = pipeline.mailbox.take(round)).valid(); ++round) {
    const int copies = tile.groups * kGroupRows / kRowsAtOnce;
    uint32_t tokens[kCopies];
#pragma unroll
    for (int i = 0; i < kCopies; ++i) tokens[i] = i < copies ? max(params.row_slot[tile.first_row + i * kRowsAtOnce + row], 0) : 0;
#pragma unroll
    for (int i = 0; i < kCopies; ++i) tokens[i] /= params.top_k;

    for (int col = chunk * kVectorSize; col < params.steps() * kStepDepth; col += kStepDepth, cursor.advance()) {
      const uint32_t destination = shared_address(pipeline.wait_until_consumed(cursor).b) + swizzled(row, chunk);
      const bool inside = col < params.depth;
      const char* source = params.tokens + (inside ? col * 2 : 0);
#pragma unroll
      for (int i = 0; i < kCopies; ++i) {
        if (i % 2 == 0 && i >= copies) break;
        copy_async(destination + i * kRowsAtOnce * kSwizzleBytes, row_address(source, tokens[i], token_bytes), inside);
      }
      pipeline.loaded[cursor.stage].arrive_after_copies();
    }
  }
  asm volatile("cp.async.wait_all;" ::: "memory");
}

// The width of a product is part of the instruction, so each has its own loop.
template <class T, Major kMajor, int kGroups = kMaxGroups>
__device__ __forceinline__ void multiply_groups(RowPipeline& pipeline, RowPipeline::Sums& sums,
                                                RowPipeline::Cursor& cursor, int consumer, const ProjectParams& params,
                                                int groups) {
  if constexpr (kGroups > 1) {
    if (groups < kGroups) return multiply_groups<T, kMajor, kGroups - 1>(pipeline, sums, cursor, consumer, params, groups);
  }
  pipeline.multiply<T, kGroups * kGroupRows, kMajor, Major::kDepth>(sums, cursor, consumer, params.cluster, params.steps());
}

template <class T, Major kMajor>
__device__ __forceinline__ void consume_tiles(RowPipeline& pipeline, const ProjectParams& params, int consumer) {
  Epilogue<T> epilogue(params.outputs, pipeline.staging[consumer], consumer);
  RowPipeline::Cursor cursor;
  RowTile tile;
  for (int round = 0; (tile = pipeline.mailbox.take(round)).valid(); ++round) {
    RowPipeline::Sums sums;
    multiply_groups<T, kMajor>(pipeline, sums, cursor, consumer, params, tile.groups);
    epilogue(sums, tile);
  }
  epilogue.drain();
}

template <class T, Major kMajor>
__global__ void __launch_bounds__(kThreads, 1) project_rows(const __grid_constant__ ProjectParams params) {
  extern __shared__ __align__(1024) char shared_memory[];
  auto& pipeline = *reinterpret_cast<RowPipeline*>(shared_memory);
  const int warp = __shfl_sync(kAllLanes, threadIdx.x / kWarpSize, 0);
  if (threadIdx.x == kLoadWarp * kWarpSize) prefetch_map(params.weights);
  pipeline.init(params.cluster, params.tokens != nullptr);
  follow_previous_kernel();

  if (warp < kWarpgroupSize / kWarpSize) {
    give_up_registers<kProducerRegisters>();
    if (warp == kSchedulerWarp) {
      if (cluster_rank() == 0) {
        pipeline.schedule(params.tile_counter, params.cluster,
                          RowTileWalk(params.offsets, params.experts, params.columns, params.cluster, params.band));
      }
    } else if (warp == kLoadWarp) {
      if (elect_one()) load_tiles<kMajor>(pipeline, params);
    } else if (params.tokens) {
      gather_tiles(pipeline, params);
    }
  } else {
    take_registers<kConsumerRegisters>();
    consume_tiles<T, kMajor>(pipeline, params, warp / (kWarpgroupSize / kWarpSize) - 1);
  }
  cluster_sync();  // the other block may still signal this one's barriers
}

inline CUtensorMap row_map(const Matrix& matrix, int halves = 1) {
  const int64_t width = matrix.cols / halves;
  return tensor_map(matrix.data, {halves, matrix.rows, width, width, matrix.cols}, kGroupRows);
}

inline CUtensorMap weight_map(const Weights& w) {
  const TensorShape shape = w.transposed() ? TensorShape{w.experts, w.in, w.out, w.expert_stride, w.in_stride}
                                           : TensorShape{w.experts, w.out, w.in, w.expert_stride, w.out_stride};
  return tensor_map(w.data, shape, 64);
}

template <class T>
void project(const Launcher& launch, const Projection& projection, const Routing& routing) {
  const Weights& weights = projection.weights;
  const int halves = projection.gate.gating == Gating::kHalves ? 2 : 1;
  ProjectParams params{};
  params.weights = weight_map(weights);
  if (projection.gathers) {
    params.tokens = static_cast<const char*>(projection.input.data);
  } else {
    params.rows = row_map(projection.input);
  }
  params.outputs.act = row_map(projection.act);
  params.outputs.keeps_pre = projection.pre.data != nullptr;
  if (params.outputs.keeps_pre) params.outputs.pre = row_map(projection.pre, halves);
  params.outputs.bias = weights.bias;
  params.outputs.gate = projection.gate;
  params.outputs.width = weights.out / halves;
  params.offsets = routing.offsets;
  params.row_slot = routing.row_slot;
  params.tile_counter = projection.tile_counter;
  params.experts = routing.experts;
  params.top_k = routing.top_k;
  params.depth = weights.in;
  params.columns = ceil_div(params.outputs.width, kTileHeight / halves);
  // Sharing the weights between two blocks pays once an expert has more rows than one block takes.
  params.cluster = knob("K_CLUSTER", routing.slots() > routing.experts * 144 ? 2 : 1);
  params.band = knob("K_BAND", 8);
  params.weight_eviction = knob("K_EVICT", 0) ? Eviction::kFirst : Eviction::kNormal;

  const Grid grid{launch.multiprocessors / params.cluster * params.cluster, kThreads, sizeof(RowPipeline), params.cluster};
  launch(weights.transposed() ? project_rows<T, Major::kWidth> : project_rows<T, Major::kDepth>, grid, params);
}

}  // namespace hk::moe::sm90
