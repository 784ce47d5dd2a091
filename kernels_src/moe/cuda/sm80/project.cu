// The grouped GEMM behind both projections and their input gradients. `a` is the rows and `b` the weights.
#include <algorithm>

#include "common/cuda/formats.cuh"
#include "common/cuda/sm80/gemm.cuh"
#include "cuda/gate.cuh"
#include "cuda/row_tiles.cuh"

namespace hk::moe::sm80 {
namespace {

using namespace hk::sm80;

constexpr int kMaxGroups = kTileSide / kGroupRows;

// With Gating::kHalves a tile has 64 gate columns and then their up columns.
struct Columns {
  int first, width;  // within a half
  bool halves;

  __device__ __forceinline__ Columns(const Projection& projection, int column)
      : halves(projection.gate.gating == Gating::kHalves) {
    first = column * (halves ? kTileSide / 2 : kTileSide);
    width = halves ? projection.weights.out / 2 : projection.weights.out;
  }

  __device__ __forceinline__ int weight_row(int col) const {
    return first + (halves ? col / 64 * width + col % 64 : col);
  }
  __device__ __forceinline__ bool exists(int col) const { return first + (halves ? col % 64 : col) < width; }
};

template <class T, Gating kGating, class Gemm>
__device__ __forceinline__ void finish_tile(const Gemm& gemm, const Projection& projection, const RowTile& tile,
                                            const Columns& columns) {
  // A thread makes eight values of act in each of several rows, from one or two vectors of the pre-activation.
  constexpr int kVectors = kGating == Gating::kNone ? 1 : 2, kThreadsPerRow = kTileSide / kVectorSize / kVectors;
  constexpr int kDistance = kGating == Gating::kHalves ? 64 : kVectorSize;
  const int col = threadIdx.x % kThreadsPerRow * kVectorSize * (kGating == Gating::kInterleaved ? 2 : 1);
  if (!columns.exists(col)) return;
  const int act_col = columns.weight_row(col) / (kGating == Gating::kInterleaved ? 2 : 1);
  const Weights& weights = projection.weights;

  Floats bias[kVectors] = {};
  if (const T* values = static_cast<const T*>(weights.bias)) {
#pragma unroll
    for (int v = 0; v < kVectors; ++v) {
      bias[v] = widen<T>(load_vector(values + tile.expert * weights.out + columns.weight_row(col + v * kDistance)));
    }
  }
  with_gate_math(projection.gate, [&](auto math) {
#pragma unroll 2
    for (int row = threadIdx.x / kThreadsPerRow; row < tile.groups * kGroupRows; row += kGemmThreads / kThreadsPerRow) {
      const int64_t out_row = tile.first_row + row;
      Floats pre[kVectors];
#pragma unroll
      for (int v = 0; v < kVectors; ++v) {
        pre[v] = gemm.sums_at(row, col + v * kDistance);
#pragma unroll
        for (int i = 0; i < kVectorSize; ++i) pre[v][i] += bias[v][i];
        if (T* kept = static_cast<T*>(projection.pre.data)) {
          store_vector(kept + out_row * weights.out + columns.weight_row(col + v * kDistance), narrow<T>(pre[v]));
        }
      }
      const GateAndUp input = GateAndUp::split<kGating>(pre[0], pre[kVectors - 1]);
      Floats act;
#pragma unroll
      for (int i = 0; i < kVectorSize; ++i) {
        act[i] = math.activate(input.gate[i]).value * (kGating == Gating::kNone ? 1 : math.factor(input.up[i]).value);
      }
      store_vector(static_cast<T*>(projection.act.data) + out_row * projection.act.cols + act_col, narrow<T>(act));
    }
  });
}

// A thread's chunk in each of the two blocks of packed weights. Its codes wait where its first values will lie.
template <class T>
class PackedBlocks {
 public:
  __device__ __forceinline__ explicit PackedBlocks(const PackedWeights& weights) : weights_(weights) {}

  // Outside the matrix the codes and the factors are zero.
  __device__ __forceinline__ void copy(uint32_t b, int block, int expert, int first_row, int first_col) {
    const int row = first_row + own_row(), col = first_col + own_chunk() * kChunk;
    const bool inside = inside_[block] = row < weights_.rows && col < weights_.cols;
    with_format(weights_.format, [&](auto tag) {
      const auto line = PackedRow::at<tag.value>(weights_, expert, inside ? row : 0);
      const uint8_t* codes = line.template codes_at<tag.value>(inside ? col : 0);
      repeat<ChunkCodes<tag.value>::kLoads>(
          [&](int i) { copy_async(vector_address(b, block, i), codes + 16 * i, inside); });
      with_scale_word<tag.value>(weights_.scale_type, [&]<class Word>(Word) {
        scales_[block].template load<decltype(tag)::value>(weights_, line.template scales<Word>(weights_),
                                                           inside ? col : 0);
      });
    });
  }

  __device__ __forceinline__ void decode(uint32_t b) const {
    with_format(weights_.format, [&](auto tag) {
      using Factors = ChunkFactors<T, tag.value>;
      repeat<2>([&](int block) {
        ChunkCodes<tag.value> codes;
        repeat<ChunkCodes<tag.value>::kLoads>(
            [&](int i) { codes.loads[i] = load_shared(vector_address(b, block, i)); });
        const Factors factors = inside_[block] ? Factors::of(weights_, scales_[block]) : Factors{};
        repeat<kChunkVectors>([&](int i) { store_shared(vector_address(b, block, i), codes.decoded(i, factors)); });
      });
    });
  }

 private:
  static __device__ __forceinline__ int own_row() { return threadIdx.x / 2; }
  static __device__ __forceinline__ int own_chunk() { return threadIdx.x % 2; }
  static __device__ __forceinline__ uint32_t vector_address(uint32_t b, int block, int i) {
    return b + block * kBlockBytes + swizzled(own_row(), kChunkVectors * own_chunk() + i);
  }

  const PackedWeights& weights_;
  ChunkScales scales_[2] = {};
  bool inside_[2] = {};
};

// The grid is sized for the worst routing, and surplus blocks leave at once.
template <class T, Major kWeightMajor>
__global__ void __launch_bounds__(kGemmThreads, 2)
    project_tile(const __grid_constant__ Projection projection, const Routing routing, const TileOrder order) {
  extern __shared__ __align__(128) char shared_memory[];
  follow_previous_kernel();
  const RowTile tile = RowTileWalk<kMaxGroups>(routing.offsets, routing.experts, order)(blockIdx.x, 0);
  if (!tile.valid()) return;
  const Columns columns(projection, tile.column);
  const Matrix& low = projection.expansion.low;
  const int depth = projection.weights.in, own_steps = ceil_div(depth, kStepDepth);

  // Padding rows repeat token 0; nothing reads their results.
  uint32_t input_row[kMaxGroups];
#pragma unroll
  for (int i = 0; i < kMaxGroups; ++i) {
    const int row = tile.first_row + copy_row(min(i, tile.groups - 1));
    input_row[i] = projection.gathers ? unsigned(max(routing.row_slot[row], 0)) / unsigned(routing.top_k) : row;
  }

  PackedBlocks<T> packed(projection.weights.packed);
  const auto copy_codes = [&](uint32_t b, int first) {
    repeat<2>([&](int block) {
      const int row = columns.weight_row(64 * block);
      kWeightMajor == Major::kDepth ? packed.copy(b, block, tile.expert, row, first)
                                    : packed.copy(b, block, tile.expert, first, row);
    });
  };
  const auto copy_weights = [&](uint32_t b, const Weights& w, int first) {
    const T* weights = static_cast<const T*>(w.data) + tile.expert * w.expert_stride;
#pragma unroll
    for (int block = 0; block < 2; ++block) {
      const int row = columns.weight_row(64 * block);
      if constexpr (kWeightMajor == Major::kDepth) {
        copy_block(b + block * kBlockBytes, weights, w.out, w.in, w.out_stride, row, first);
      } else {
        copy_block(b + block * kBlockBytes, weights, w.in, w.out, w.in_stride, first, row);
      }
    }
  };
  const auto copy_expansion = [&](uint32_t a, uint32_t b, int first) {
#pragma unroll 1
    for (int block = 0; block < 2; ++block) {
      copy_block(a + block * kBlockBytes, static_cast<const T*>(low.data), tile.first_row + tile.groups * kGroupRows,
                 low.cols, low.cols, tile.first_row + 64 * block, first);
    }
    copy_weights(b, projection.expansion.b, first);
  };

  const auto copy_step = [&](uint32_t a, uint32_t b, int step) {
    if (step >= own_steps) return copy_expansion(a, b, (step - own_steps) * kStepDepth);
    const int first = step * kStepDepth;
    const bool inside = first + copy_col() < depth;
    const char* input = static_cast<const char*>(projection.input.data) + (inside ? first + copy_col() : 0) * sizeof(T);
#pragma unroll
    for (int i = 0; i < kMaxGroups; ++i) {
      const char* source = row_address(input, input_row[i], depth * sizeof(T));
      if (i < tile.groups) copy_chunk(a, i, source, inside);
    }
    projection.weights.packed ? copy_codes(b, first) : copy_weights(b, projection.weights, first);
  };

  GemmTile<T, Major::kDepth, kWeightMajor> gemm(shared_memory);
  gemm.multiply(own_steps + ceil_div(int(low.cols), kStepDepth), tile.groups, copy_step, [&](uint32_t b, int step) {
    if (projection.weights.packed && step < own_steps) packed.decode(b);
  });

  switch (projection.gate.gating) {
    case Gating::kNone: return finish_tile<T, Gating::kNone>(gemm, projection, tile, columns);
    case Gating::kHalves: return finish_tile<T, Gating::kHalves>(gemm, projection, tile, columns);
    case Gating::kInterleaved: return finish_tile<T, Gating::kInterleaved>(gemm, projection, tile, columns);
  }
}

}  // namespace

void project(const Launcher& launch, const Projection& projection, const Routing& routing) {
  const int64_t out = projection.weights.out;
  const int columns =
      projection.gate.gating == Gating::kHalves ? ceil_div(out / 2, kTileSide / 2) : ceil_div(out, kTileSide);
  const int64_t most_row_tiles = routing.slots() / kTileSide + std::min(routing.experts, routing.slots());
  const TileOrder order{.columns = columns, .cluster = 1, .band = 16, .by_size = false};
  with_half_type(projection.input.dtype, [&](auto type) {
    using T = decltype(type);
    launch(projection.weights.transposed() ? project_tile<T, Major::kWidth> : project_tile<T, Major::kDepth>,
           {most_row_tiles * columns, kGemmThreads, kGemmSharedBytes}, projection, routing, order);
  });
}

}  // namespace hk::moe::sm80
