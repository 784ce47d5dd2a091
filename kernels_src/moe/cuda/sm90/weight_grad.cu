// The weight gradients. The reduction runs over an expert's rows: `a` is by_row and `b` is by_token, gathered.
#include "common/cuda/sm90/pipeline.cuh"
#include "common/cuda/sm90/store.cuh"
#include "cuda/kernels.cuh"

namespace hk::moe::sm90 {
namespace {

using namespace hk::sm90;

constexpr int kTileWidth = 128;

struct alignas(16) GradTile {
  int expert;
  int position;  // among the expert's tiles; see GradParams
  int first_row, rows;

  __device__ __forceinline__ bool valid() const { return expert >= 0; }
};

using GradRing = StoreRing<2, 64>;
using GradPipeline = Pipeline<GradTile, kTileWidth, 4, GradRing::kBytes>;

struct GradParams {
  CUtensorMap by_row, out;
  const char* by_token;
  const int *offsets, *row_slot;
  int* tile_counter;
  int experts, top_k, token_width, cluster;
  int row_tiles, token_tiles;  // along each side of an expert's gradient; a cluster's tiles count as one
  int band;

  __device__ __forceinline__ GradTile tile(int index) const {
    const int expert = index / (row_tiles * token_tiles);
    if (expert >= experts) return {-1, 0, 0, 0};
    // A band of token-side tiles goes through all row-side tiles before the next begins, so that it stays in L2.
    index %= row_tiles * token_tiles;
    const int first = index / (band * row_tiles) * band, width = min(band, token_tiles - first);
    index -= first * row_tiles;
    const int first_row = offsets[expert];
    return {expert, index / width * token_tiles + first + index % width, first_row, offsets[expert + 1] - first_row};
  }

  __device__ __forceinline__ int row_feature(const GradTile& tile) const {
    return tile.position / token_tiles * kTileHeight;
  }

  __device__ __forceinline__ int token_feature(const GradTile& tile) const {
    return (tile.position % token_tiles * cluster + cluster_rank()) * kTileWidth;
  }
};

__device__ __forceinline__ void load_tiles(GradPipeline& pipeline, const GradParams& params) {
  GradPipeline::Cursor cursor;
  GradTile tile;
  for (int round = 0; (tile = pipeline.mailbox.peek(round)).valid(); ++round) {
    const int feature = params.row_feature(tile), steps = ceil_div(tile.rows, kStepDepth);
    pipeline.load_tile(cursor, steps, kBlocksOfA * kBlockBytes, [&](GradPipeline::Stage& stage, Barrier& barrier, int step) {
      GradPipeline::load_a(stage, barrier, params.by_row, params.cluster, Eviction::kNormal, [&](int block) {
        return Corner{0, tile.first_row + step * kStepDepth, feature + block * 64};
      });
    });
  }
}

// A warp copies 32 rows a step, two at a time. Each lane looks up one row's token, a step ahead. Padding is zero.
__device__ __forceinline__ void gather_tiles(GradPipeline& pipeline, const GradParams& params) {
  const int lane = threadIdx.x % kWarpSize, chunk = lane % 16, first_row = threadIdx.x / kWarpSize * kWarpSize + lane / 16;
  const uint32_t token_bytes = params.token_width * 2;
  GradPipeline::Cursor cursor;
  GradTile tile;
  for (int round = 0; (tile = pipeline.mailbox.take(round)).valid(); ++round) {
    const int col = params.token_feature(tile) + chunk * kVectorSize;
    const bool inside = col < params.token_width;
    const char* source = params.by_token + (inside ? col * 2 : 0);
    const auto slot_at = [&](int row) { return row < tile.rows ? params.row_slot[tile.first_row + row] : -1; };
    int slot = slot_at(threadIdx.x);
    for (int done = 0; done < tile.rows; done += kStepDepth, cursor.advance()) {
      const int own_token = slot < 0 ? -1 : int(uint32_t(slot) / params.top_k);
      slot = slot_at(done + kStepDepth + threadIdx.x);
      const uint32_t block = shared_address(pipeline.wait_until_consumed(cursor).b) + chunk / 8 * kBlockBytes;
#pragma unroll
      for (int i = 0; i < kWarpSize; i += 2) {
        const int token = __shfl_sync(kAllLanes, own_token, i + lane / 16);
        copy_async(block + swizzled(first_row + i % 8, chunk % 8) + i / 8 * 8 * kSwizzleBytes,
                   row_address(source, max(token, 0), token_bytes), inside && token >= 0);
      }
      pipeline.loaded[cursor.stage].arrive_after_copies();
    }
  }
  asm volatile("cp.async.wait_all;" ::: "memory");
}

// Stores 64 x 64 sums, those from sums[0] on.
template <class T, bool kTransposed>
__device__ __forceinline__ void store_block(GradRing& ring, const float* sums, const CUtensorMap& map, Corner corner) {
  const int warp = threadIdx.x % kWarpgroupSize / kWarpSize, lane = threadIdx.x % kWarpSize;
  const int lower = lane / 8 % 2, right = lane / 16;
  const auto fill = [&](uint32_t buffer) {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const uint32_t offset = kTransposed ? swizzled(8 * right + lane % 8, 2 * warp + lower) + 16 * i * kSwizzleBytes
                                          : swizzled(16 * warp + 8 * lower + lane % 8, 2 * i + right);
      store_matrices<T, kTransposed>(buffer + offset, sums + 8 * i);
    }
  };
  if (kTransposed) corner = {corner.batch, corner.col, corner.row};
  ring.push(fill, [&](uint32_t buffer) { store_box(map, corner, buffer); });
}

template <class T, bool kTokenSideFirst>
__device__ __forceinline__ void consume_tiles(GradPipeline& pipeline, const GradParams& params, int consumer) {
  GradRing ring(pipeline.staging[consumer], consumer);
  GradPipeline::Cursor cursor;
  GradTile tile;
  for (int round = 0; (tile = pipeline.mailbox.take(round)).valid(); ++round) {
    GradPipeline::Sums sums = {};  // the result for an expert without rows
    pipeline.multiply<T, kTileWidth, Major::kWidth, Major::kWidth>(
        sums, cursor, consumer, params.cluster, tile.rows / kStepDepth, tile.rows % kStepDepth / kSliceDepth);
    const int row = params.row_feature(tile) + consumer * 128, col = params.token_feature(tile);
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const Corner corner{tile.expert, row + i / 2 * 64, col + i % 2 * 64};
      store_block<T, kTokenSideFirst>(ring, sums[i / 2] + i % 2 * 32, params.out, corner);
    }
  }
  ring.drain();
}

template <class T, bool kTokenSideFirst>
__global__ void __launch_bounds__(kThreads, 1) sum_outer_products(const __grid_constant__ GradParams params) {
  extern __shared__ __align__(1024) char shared_memory[];
  auto& pipeline = *reinterpret_cast<GradPipeline*>(shared_memory);
  const int warp = __shfl_sync(kAllLanes, threadIdx.x / kWarpSize, 0);
  pipeline.init(params.cluster, true);
  follow_previous_kernel();

  if (warp < kWarpgroupSize / kWarpSize) {
    give_up_registers<kProducerRegisters>();
    if (warp == kSchedulerWarp) {
      if (cluster_rank() == 0) {
        pipeline.schedule(params.tile_counter, params.cluster, [&](int index, int) { return params.tile(index); });
      }
    } else if (warp == kLoadWarp) {
      if (elect_one()) load_tiles(pipeline, params);
    } else {
      gather_tiles(pipeline, params);
    }
  } else {
    take_registers<kConsumerRegisters>();
    consume_tiles<T, kTokenSideFirst>(pipeline, params, warp / (kWarpgroupSize / kWarpSize) - 1);
  }
  cluster_sync();  // the other block may still signal this one's barriers
}

}  // namespace

void weight_grad(const Launcher& launch, const WeightGrad& operands, const Routing& routing) {
  const int64_t row_width = operands.by_row.cols, token_width = operands.by_token.cols;
  GradParams params{};
  params.by_row = tensor_map(operands.by_row.data, dense_shape(1, operands.by_row.rows, row_width), kStepDepth);
  params.out = tensor_map(operands.out,
                          operands.token_side_first ? dense_shape(routing.experts, token_width, row_width)
                                                    : dense_shape(routing.experts, row_width, token_width),
                          64);
  params.by_token = static_cast<const char*>(operands.by_token.data);
  params.offsets = routing.offsets;
  params.row_slot = routing.row_slot;
  params.tile_counter = launch.zeros<int>(1);
  params.experts = routing.experts;
  params.top_k = routing.top_k;
  params.token_width = token_width;
  params.cluster = knob("K_GCLUSTER", token_width > kTileWidth ? 2 : 1);
  params.row_tiles = ceil_div(row_width, kTileHeight);
  params.token_tiles = ceil_div(token_width, kTileWidth * params.cluster);
  params.band = knob("K_GBAND", 8);

  const Grid grid{launch.multiprocessors / params.cluster * params.cluster, kThreads, sizeof(GradPipeline), params.cluster};
  with_half_type(operands.by_row.dtype, [&](auto type) {
    using T = decltype(type);
    launch(operands.token_side_first ? sum_outer_products<T, true> : sum_outer_products<T, false>, grid, params);
  });
}

}  // namespace hk::moe::sm90
