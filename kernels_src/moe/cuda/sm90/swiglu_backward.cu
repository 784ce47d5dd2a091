// The down-projection's input gradient, carried back through SwiGLU while it is still in registers.
//
// The pre-activation passes through the result stages, two groups of rows at a time, and its gradient replaces it
// there. A row's features are spread over many warps, so each leaves a term of the score's gradient for a last kernel
// to sum.
#include "common/cuda/sm80/mma.cuh"
#include "cuda/gate.cuh"
#include "row_product.cuh"

namespace hk::moe::sm90 {
namespace {

constexpr int kStageGroups = 2, kStageRows = kStageGroups * kGroupRows;
constexpr int kResultStages = ceil_div(kMaxGroups, kStageGroups);
constexpr int kTermsPerTile = kConsumers * kWarpsPerGroup;
constexpr int kThreads = 128;  // of the kernels before and after the product

// Where a group's values for a block of 64 features lie within a consumer's half of a stage.
struct Boxes {
  uint32_t gate, up, act;

  __device__ __forceinline__ Boxes(uint32_t start, int group, int block)
      : gate(start + (2 * group + block) * 3 * kGroupBytes), up(gate + kGroupBytes), act(up + kGroupBytes) {}
};
static_assert(kStageGroups * 2 * 3 * kGroupBytes <= kResultBytesInStage && kStageRows == kWarpSize);

template <class T, Major kWeightMajor>
struct SwigluBackward : RowProduct<T, kWeightMajor> {
  CUtensorMap pre, grad_pre, scaled_act;
  const float* row_scores;
  float* terms;  // [columns * kTermsPerTile, row_count]
  int64_t row_count;

  __device__ __forceinline__ int result_stages() const { return kResultStages; }

  __device__ __forceinline__ void load(Loader<RowRing>& loader, const RowTile& tile, int step) const {
    this->load_operands(loader, tile, step, [&](int block) { return feature(tile, block); });
  }

  __device__ __forceinline__ void gather(Gatherer<RowRing>& gatherer, const RowTile& tile) const {
    this->gather_operands(gatherer, tile, feature(tile, warp_in_group()));
  }

  __device__ __forceinline__ void load_results(Loader<RowRing>& loader, const RowTile& tile, int stage) const {
    loader.fill_results(groups_in(tile, stage) * 4 * kGroupBytes, [&](int consumer, uint32_t start, Barrier& loaded) {
      for_each_box(tile, stage, consumer, start,
                   [&](const Boxes& boxes, Corner corner) { load_box(boxes.gate, pre, corner, loaded); });
    });
  }

  __device__ __forceinline__ void consume(Consumer<RowRing>& consumer, const RowTile& tile) const {
    // In each stage a lane speaks for one row: it holds the score, and later the warp's term of the score's gradient.
    const int lane = own_lane(), own_row = lane / 8 * 8 + lane % 4 * 2 + lane / 4 % 2;
    const auto has_row = [&](int stage) { return stage * kStageRows + own_row < tile.groups * kGroupRows; };
    float held[kResultStages];
    repeat<kResultStages>([&](int stage) {
      held[stage] = has_row(stage) ? row_scores[tile.first_row + own_row + stage * kStageRows] : 0;
    });
    RowSums sums;
    this->multiply(consumer, sums, tile, false);

#pragma unroll
    for (int stage = 0; stage < kResultStages; ++stage) {
      consumer.put_results(false, [&](const Results& results) {
        if (stage * kStageGroups < tile.groups) held[stage] = put_stage(results.in_stage, sums, stage, held[stage]);
      });
    }
    const int term = tile.column * kTermsPerTile + consumer.id * kWarpsPerGroup + warp_in_group();
    float* own_terms = terms + term * row_count + tile.first_row + own_row;
    repeat<kResultStages>([&](int stage) {
      if (has_row(stage)) own_terms[stage * kStageRows] = held[stage];
    });
  }

  __device__ __forceinline__ void store(Storer<RowRing>& storer, const RowTile& tile) const {
#pragma unroll 1
    for (int stage = 0; stage < kResultStages; ++stage) {
      storer.store(false, [&](const Results& results) {
        for_each_box(tile, stage, storer.consumer, results.in_stage, [&](const Boxes& boxes, Corner corner) {
          store_box(grad_pre, corner, boxes.gate);
          store_box(scaled_act, corner, boxes.act);
        });
      });
    }
  }

 private:
  static __device__ __forceinline__ int feature(const RowTile& tile, int block) {
    return tile.column * kTileHeight + block * 64;
  }

  static __device__ __forceinline__ int groups_in(const RowTile& tile, int stage) {
    return min(max(tile.groups - stage * kStageGroups, 0), kStageGroups);
  }

  template <class Function>
  static __device__ __forceinline__ void for_each_box(const RowTile& tile, int stage, int consumer, uint32_t start,
                                                      Function function) {
#pragma unroll 1
    for (int group = 0; group < groups_in(tile, stage); ++group) {
      const int row = tile.first_row + stage * kStageRows + group * kGroupRows;
      const int first = feature(tile, 2 * consumer);
      repeat<2>([&](int block) { function(Boxes(start, group, block), {0, row, first + 64 * block}); });
    }
  }

  // Returns the warp's term for the lane's row. A group past the tile's end works on stale values, and isn't stored.
  static __device__ __forceinline__ float put_stage(uint32_t start, const RowSums& sums, int stage, float own_score) {
    float dots[4 * kStageGroups] = {};  // a thread has four rows of each group
#pragma unroll
    for (int group = 0; group < kStageGroups; ++group) {
      const int first = (stage * kStageGroups + group) * kSumsPerGroup;
      if (first == kMaxGroups * kSumsPerGroup) break;
      float scores[4];
      repeat<4>([&](int i) { scores[i] = __shfl_sync(kAllLanes, own_score, 4 * (4 * group + i) + threadIdx.x % 4); });
      repeat<2>([&](int block) {
        put_boxes(Boxes(start + matrices_offset(), group, block), sums[block] + first, scores, dots + 4 * group);
      });
    }
    return scattered_sum<4>(dots);
  }

  static __device__ __forceinline__ void put_boxes(const Boxes& boxes, const float* sums, const float* scores,
                                                   float* dots) {
    uint32_t gates[4], ups[4];
    hk::sm80::load_matrices<true>(gates, boxes.gate);
    hk::sm80::load_matrices<true>(ups, boxes.up);
    float grad_gate[kSumsPerGroup], grad_up[kSumsPerGroup], act[kSumsPerGroup];
#pragma unroll
    for (int i = 0; i < kSumsPerGroup; ++i) {
      const int row = i / 4 * 2 + i % 2;
      const float2 gate_pair = unpack<T>(gates[i / 2]), up_pair = unpack<T>(ups[i / 2]);
      const float gate = i % 2 ? gate_pair.y : gate_pair.x, up = i % 2 ? up_pair.y : up_pair.x;
      const Sloped silu = swish(gate, {gate, 1});
      const float grad = scores[row] * sums[i];
      dots[row] = fmaf(sums[i], silu.value * up, dots[row]);
      act[i] = scores[row] * (silu.value * up);
      grad_gate[i] = grad * silu.slope * up;
      grad_up[i] = grad * silu.value;
    }
    store_matrices<T, true>(boxes.gate, grad_gate);
    store_matrices<T, true>(boxes.up, grad_up);
    store_matrices<T, true>(boxes.act, act);
  }
};

// One thread a row. There are at least as many rows as slots, so the thread of a skipped slot's number writes its zero.
template <class T>
__global__ void __launch_bounds__(kThreads)
    spread_scores(const Routing routing, const GateBackward operands, float* row_scores, int* tile_counter) {
  follow_previous_kernel();
  const int64_t row = int64_t(blockIdx.x) * kThreads + threadIdx.x;
  if (row == 0) *tile_counter = 0;
  if (row < routing.tokens * routing.top_k && routing.slot_row[row] < 0) operands.grad_scores[row] = 0;
  if (row >= operands.pre.rows) return;
  const int slot = routing.row_slot[row];
  row_scores[row] = slot < 0 ? 0 : score_of<T>(operands.scores, slot);
}

__device__ __forceinline__ void clear_rows(const Matrix& matrix, int64_t first, int64_t last) {
  const int64_t width = matrix.cols / kVectorSize;
  for (int64_t i = first * width + threadIdx.x; i < last * width; i += kThreads)
    static_cast<uint4*>(matrix.data)[i] = {};
}

// One block a group of rows. It sums their terms, and clears those that are padding, which come last and may hold NaN.
__global__ void __launch_bounds__(kThreads)
    finish_rows(const Routing routing, const GateBackward operands, const float* terms, int term_count) {
  constexpr int kShares = kThreads / kGroupRows;  // so many adjacent threads share a row
  follow_previous_kernel();
  const int64_t first = int64_t(blockIdx.x) * kGroupRows, row = first + threadIdx.x / kShares;
  if (first >= routing.offsets[routing.experts]) return;
  const int slot = routing.row_slot[row];
  float sum = 0;
#pragma unroll 4
  for (int term = threadIdx.x % kShares; term < term_count; term += kShares)
    sum += terms[term * operands.pre.rows + row];
  sum = warp_sum<kShares>(sum);
  if (threadIdx.x % kShares == 0 && slot >= 0) operands.grad_scores[slot] = sum;

  const int64_t first_padding = first + __syncthreads_count(slot >= 0) / kShares;
  clear_rows(operands.grad_pre, first_padding, first + kGroupRows);
  clear_rows(operands.scaled_act, first_padding, first + kGroupRows);
}

template <class T, Major kWeightMajor>
void swiglu_backward_as(const Launcher& launch, const Matrix& grad_out, const Weights& weights,
                        const GateBackward& operands, const Routing& routing) {
  const int64_t rows = routing.rows(), term_count = ceil_div(weights.out, kTileHeight) * kTermsPerTile;
  float* row_scores = launch.context.scratch<float>((1 + term_count) * rows + 1);
  float* terms = row_scores + rows;
  int* tile_counter = reinterpret_cast<int*>(terms + term_count * rows);

  const RowOperands product = row_operands(launch, grad_out, true, weights, routing, tile_counter);
  launch(spread_scores<T>, {ceil_div(rows, kThreads), kThreads}, routing, operands, row_scores, tile_counter);
  launch_gemm(launch, SwigluBackward<T, kWeightMajor>{{launch, product, routing},
                                                      row_map(operands.pre, 2, 2),
                                                      row_map(operands.grad_pre, 2, 2),
                                                      row_map(operands.scaled_act),
                                                      row_scores,
                                                      terms,
                                                      rows});
  launch(finish_rows, {rows / kGroupRows, kThreads}, routing, operands, terms, int(term_count));
}

}  // namespace

void swiglu_backward(const Launcher& launch, const Matrix& grad_out, const Weights& weights,
                     const GateBackward& operands, const Routing& routing) {
  with_half_type(grad_out.dtype, [&]<class T>(T) {
    weights.transposed() ? swiglu_backward_as<T, Major::kWidth>(launch, grad_out, weights, operands, routing)
                         : swiglu_backward_as<T, Major::kDepth>(launch, grad_out, weights, operands, routing);
  });
}

}  // namespace hk::moe::sm90
