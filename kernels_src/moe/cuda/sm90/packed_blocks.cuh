// A block of packed weights in the GEMM's stages. TMA brings its 64 rows of codes, and the gatherer a table with a
// factor for each row's four runs of 16. Outside the matrix the codes are zero, and the factors those of its edge.
#pragma once

#include "common/cuda/sm90/pipeline.cuh"
#include "cuda/packed_fragments.cuh"

namespace hk::moe::sm90 {

using namespace hk::sm90;

constexpr int kFactorsOffset = kBlockBytes / 2;

// It counts the codes in 16 bits.
inline CUtensorMap code_map(const PackedWeights& weights, int64_t matrices) {
  const int64_t width = weights.row_bytes() / 2;
  return tensor_map(weights.codes, {{width, 1, kStepDepth / 16 * code_bits(weights.format)},
                                    {weights.rows, width, 64},
                                    {matrices, weights.rows * width}});
}

// A warp's scales for the steps of one block of a tile. Lane l has rows l and l + 32. The gatherer gets few of the
// scheduler's turns while the consumers decode, so all that doesn't change with the step is found once.
template <class T, Format kFormat, class Word, Major kMajor>
class BlockScales {
 public:
  __device__ __forceinline__ BlockScales(const PackedWeights& weights, const Corner& first)
      : weights_(weights),
        matrix_(first.batch),
        row_(opaque(first.row + own_lane())),
        col_(first.col),
        offset_(opaque(kFactorsOffset + 16 * own_lane())) {
    find_rows();
    load();
  }

  __device__ __forceinline__ void write(uint32_t block) const {
    using Factors = ChunkFactors<T, kFormat>;
    repeat<2>([&](int i) {
      const Factors first = Factors::of(weights_, own_[i][0]), second = Factors::of(weights_, own_[i][1]);
      store_shared(block + offset_ + i * 16 * kWarpSize,
                   {first.halves[0], first.halves[1], second.halves[0], second.halves[1]});
    });
  }

  // Takes up the scales that were loading, and starts on those of the step after.
  __device__ __forceinline__ void begin_step() {
    repeat<4>([&](int n) { own_[n / 2][n % 2] = next_[n / 2][n % 2]; });
    (kMajor == Major::kDepth ? col_ : row_) += kStepDepth;
    if constexpr (kMajor == Major::kWidth) find_rows();
    load();
  }

 private:
  __device__ __forceinline__ void find_rows() {
    repeat<2>([&](int i) {
      rows_[i] = PackedRow::at<kFormat>(weights_, matrix_, min(row_ + i * kWarpSize, weights_.rows - 1))
                     .template scales<Word>(weights_);
      if constexpr (kMajor == Major::kDepth) asm("" : "+l"(rows_[i].scales));
    });
  }

  __device__ __forceinline__ void load() {
    repeat<4>([&](int n) {
      next_[n % 2][n / 2].template load<kFormat>(weights_, rows_[n % 2],
                                                 min(col_ + n / 2 * kChunk, weights_.cols - kChunk));
    });
  }

  const PackedWeights& weights_;
  int matrix_, row_, col_;
  uint32_t offset_;
  ScaleRow<Word> rows_[2];
  ChunkScales own_[2][2], next_[2][2];
};

// The warp's fragments of half the depth of a block, or with Major::kWidth of its transpose.
template <class T, Format kFormat, Major kMajor>
__device__ __forceinline__ void decode_block(uint32_t (&slices)[2][4], const char* block, int half) {
  StagedCodes<4>{block, block + kFactorsOffset}.decode<T, kFormat, kMajor>(slices, warp_in_group(), half);
}

}  // namespace hk::moe::sm90
