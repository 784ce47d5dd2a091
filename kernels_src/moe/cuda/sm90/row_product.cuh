// The grouped GEMM behind both projections and their input gradients, without an epilogue. `a` is the weights and `b`
// the rows, because wgmma's `b` side has any width while its `a` side is fixed. So the sums are [feature, row].
#pragma once

#include "common/cuda/sm90/gemm.cuh"
#include "cuda/row_tiles.cuh"
#include "gather.cuh"
#include "packed_blocks.cuh"

namespace hk::moe::sm90 {

using namespace hk::sm90;

constexpr int kMaxGroups = 9;  // the most for which the stages and the spare areas fit in shared memory
constexpr int kGroupBytes = kGroupRows * kSwizzleBytes;
constexpr int kSumsPerGroup = kGroupRows / 2;
using RowSums = float[2][kMaxGroups * kSumsPerGroup];
using RowRing = Ring<RowTile, kMaxGroups * kGroupRows>;

// The thread's address for transposed matrices within a group of rows. With kSpread, a warp's two halves of eight
// features lie 32 apart.
template <bool kSpread = false>
__device__ __forceinline__ uint32_t matrices_offset() {
  const int lane = own_lane(), lower = lane / 8 % 2;
  return swizzled(lane / 16 * 8 + lane % 8, kSpread ? warp_in_group() + 4 * lower : 2 * warp_in_group() + lower);
}

// For boxes of a group's rows. Several `halves` are mapped as [halves, rows, width], so that the columns past the end
// of the gate are dropped instead of landing on up's. A box spans `box_halves` of them.
inline CUtensorMap row_map(const Matrix& matrix, int halves = 1, int box_halves = 1) {
  const int64_t width = matrix.cols / halves;
  return tensor_map(matrix.data,
                    {{width, 1, kSwizzleWidth}, {matrix.rows, matrix.cols, kGroupRows}, {halves, width, box_halves}});
}

inline CUtensorMap weight_map(const Weights& w) {
  if (w.packed) return code_map(w.packed, w.experts);
  const TensorShape shape = w.transposed() ? TensorShape{w.experts, w.in, w.out, w.expert_stride, w.in_stride}
                                           : TensorShape{w.experts, w.out, w.in, w.expert_stride, w.out_stride};
  return tensor_map(w.data, shape, 64);
}

template <class T, Major kWeightMajor>
struct RowProduct {
  using Tile = RowTile;
  static constexpr int kMaxWidth = kMaxGroups * kGroupRows;

  CUtensorMap weights, rows;
  CUtensorMap factor, low;  // of the expansion, whose steps come last
  const T* tokens;          // the input if it is gathered, else null
  const int *offsets, *row_slot;
  int* tile_counter;
  Divisor top_k;
  int experts, depth, low_steps, cluster;
  TileOrder order;
  PackedWeights packed;

  RowProduct(const Launcher& launch, const RowOperands& operands, const Routing& routing)
      : weights(weight_map(operands.weights)),
        rows{},
        factor{},
        low{},
        tokens(nullptr),
        offsets(routing.offsets),
        row_slot(routing.row_slot),
        tile_counter(operands.tile_counter),
        top_k(routing.top_k),
        experts(routing.experts),
        depth(operands.weights.in),
        low_steps(ceil_div(operands.expansion.low.cols, kStepDepth)),
        // Sharing the weights between two blocks pays once an expert has more rows than one block takes.
        cluster(!operands.weights.packed && routing.slots() > routing.experts * kMaxWidth ? 2 : 1),
        order{.columns = int(ceil_div(operands.weights.out, kTileHeight)),
              .cluster = cluster,
              .band = 8,
              .by_size = depth >= 8192 && routing.slots() >= 1024 * routing.experts},
        packed(operands.weights.packed) {
    if (low_steps > 0) factor = weight_map(operands.expansion.b), low = row_map(operands.expansion.low);
    if (!operands.gathers) {
      rows = row_map(operands.input);
    } else if (repays_gathering_first(operands.weights.out, routing)) {
      const Matrix gathered = scratch_matrix(launch.context, routing.rows(), depth, operands.input.dtype);
      gather_rows(launch, operands.input, 0, routing, gathered);
      rows = row_map(gathered);
    } else {
      tokens = static_cast<const T*>(operands.input.data);
    }
  }

  __device__ __forceinline__ auto tile_order() const { return RowTileWalk<kMaxGroups>(offsets, experts, order); }
  __device__ __forceinline__ bool gathers() const { return tokens != nullptr; }
  __device__ __forceinline__ bool is_packed() const { return bool(packed); }
  __device__ __forceinline__ int own_steps() const { return ceil_div(unsigned(depth), kStepDepth); }
  __device__ __forceinline__ int steps(const Tile&) const { return own_steps() + low_steps; }

  // weight_row(block) is where one of the tile's four blocks begins in the expert's weights.
  template <class Locate>
  __device__ __forceinline__ void load_operands(Loader<RowRing>& loader, const Tile& tile, int step,
                                                Locate weight_row) const {
    const bool expands = step >= own_steps();
    const int col = (expands ? step - own_steps() : step) * kStepDepth,
              groups = gathers() && !expands ? 0 : tile.groups;
    const int shift = is_packed() && !expands ? 8 / code_bits(packed.format) : 0;  // from values to 16 bits of codes
    const auto locate = [&](int block) {
      const Corner at = corner(tile, weight_row(block), col);
      return Corner{at.batch, at.row, at.col >> shift};
    };
    loader.load_a(expands ? factor : weights, groups * kGroupBytes, locate, kBlockBytes >> shift);
#pragma unroll 1
    for (int group = 0; group < groups; ++group) {
      loader.load_b(group * kGroupBytes, expands ? low : rows, {0, tile.first_row + group * kGroupRows, col});
    }
  }

  // Eight threads copy the 128 bytes of a row, so the warpgroup copies a group at once. Padding rows repeat token 0;
  // nothing reads their results. weight_row is where the warp's block begins in the expert's weights.
  __device__ __forceinline__ void gather_operands(Gatherer<RowRing>& gatherer, const Tile& tile, int weight_row) const {
    const int row = threadIdx.x / 8, chunk = threadIdx.x % 8, groups = gathers() ? tile.groups : 0;
    uint32_t token[kMaxGroups];
#pragma unroll
    for (int i = 0; i < kMaxGroups; ++i) {
      token[i] = i < groups ? max(row_slot[tile.first_row + i * kGroupRows + row], 0) : 0;
    }
#pragma unroll
    for (int i = 0; i < kMaxGroups; ++i) token[i] = token[i] / top_k;

    const uint32_t offset = opaque(swizzled(row, chunk));
    int col = opaque(chunk * kVectorSize);
    const auto copy_rows = [&](uint32_t b) {
      if (groups == 0) return;
      const bool inside = col < depth;
      const char* source = reinterpret_cast<const char*>(tokens + (inside ? col : 0));
      col += kStepDepth;
#pragma unroll
      for (int i = 0; i < kMaxGroups; ++i) {
        if (i % 2 == 1 && i >= groups) break;
        const char* address = row_address(source, token[i], depth * sizeof(T));
        if (i < groups) copy_async(b + i * kGroupBytes + offset, address, inside);
      }
    };
    if (is_packed()) {
      with_format(packed.format, [&]<Format kFormat>(FormatTag<kFormat>) HK_INLINE {
        with_scale_word<kFormat>(packed.scale_type, [&]<class Word>(Word) HK_INLINE {
          gather_packed<kFormat, Word>(gatherer, tile, weight_row, copy_rows);
        });
      });
    } else {
#pragma unroll 1
      for (int step = 0; step < own_steps(); ++step) gatherer.step(copy_rows);
    }
#pragma unroll 1
    for (int step = 0; step < low_steps; ++step) gatherer.step([](uint32_t) {});
  }

  // The scales come straight from global memory, a step ahead.
  template <Format kFormat, class Word, class CopyRows>
  __device__ __forceinline__ void gather_packed(Gatherer<RowRing>& gatherer, const Tile& tile, int weight_row,
                                                CopyRows copy_rows) const {
    BlockScales<T, kFormat, Word, kWeightMajor> scales(packed, corner(tile, weight_row, 0));
#pragma unroll 1
    for (int step = 0; step < own_steps(); ++step) {
      scales.begin_step();
      gatherer.step(copy_rows, [&](uint32_t block) { scales.write(block); });
    }
  }

  static __device__ __forceinline__ Corner corner(const Tile& tile, int weight_row, int col) {
    return kWeightMajor == Major::kDepth ? Corner{tile.expert, weight_row, col} : Corner{tile.expert, col, weight_row};
  }

  __device__ __forceinline__ void multiply(Consumer<RowRing>& consumer, RowSums& sums, const Tile& tile,
                                           bool keep) const {
    pin(sums[0]);
    pin(sums[1]);
    if (is_packed()) {
      multiply_packed<3, 6, 8, kMaxGroups>(consumer, sums, tile, keep);
      if (low_steps == 0) return;
    }
    multiply_plain(consumer, sums, tile, is_packed() ? low_steps : steps(tile), keep || is_packed());
  }

 private:
  // The width of a product is part of the instruction, so each width has its own loop.
  template <int kGroups = kMaxGroups>
  __device__ __forceinline__ void multiply_plain(Consumer<RowRing>& consumer, RowSums& sums, const Tile& tile,
                                                 int steps, bool keep) const {
    if constexpr (kGroups > 1) {
      if (tile.groups < kGroups) return multiply_plain<kGroups - 1>(consumer, sums, tile, steps, keep);
    }
    consumer.multiply<T, kGroups * kGroupRows, kWeightMajor, Major::kDepth>(sums, steps, keep);
  }

  // Decoding hides a narrow product, so a few widths are enough. Nothing reads the sums of the rows that are too many.
  template <int kGroups, int... kWider>
  __device__ __forceinline__ void multiply_packed(Consumer<RowRing>& consumer, RowSums& sums, const Tile& tile,
                                                  bool keep) const {
    if constexpr (sizeof...(kWider) > 0) {
      if (tile.groups > kGroups) return multiply_packed<kWider...>(consumer, sums, tile, keep);
    }
    const auto run = [&]<Format kFormat>(FormatTag<kFormat>) HK_INLINE {
      consumer.multiply_packed<T, kGroups * kGroupRows>(sums, own_steps(), keep,
                                                        [](auto& slices, const char* block, int half) HK_INLINE {
                                                          decode_block<T, kFormat, kWeightMajor>(slices, block, half);
                                                        });
    };
    with_codes(packed.format, run);
  }
};

}  // namespace hk::moe::sm90
