// A block of packed weights in the GEMM's stages. TMA brings its 64 rows of codes, and the gatherer a table with a
// factor for each row's four runs of 16. Outside the matrix the codes are zero, and the factors those of its edge.
#pragma once

#include "common/cuda/formats.cuh"
#include "common/cuda/sm90/pipeline.cuh"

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

// The warp's fragments of half the depth of a block, or with Major::kWidth of its transpose. The four lanes of a row
// all read its codes.
template <class T, Format kFormat, Major kMajor>
__device__ __forceinline__ void decode_block(uint32_t (&slices)[2][4], const char* block, int half) {
  using Codes = ChunkCodes<kFormat>;
  using Factors = ChunkFactors<T, kFormat>;
  using Run = std::conditional_t<code_bits(kFormat) == 4, uint2, uint4>;
  const int line = own_lane() / 4, warp = warp_in_group();
  if constexpr (kMajor == Major::kDepth) {
    repeat<2>([&](int lower) {
      const int chunk = 2 * (16 * warp + 8 * lower + line) + half;
      const Codes codes = reinterpret_cast<const Codes*>(block)[chunk];
      const uint2 factors = reinterpret_cast<const uint2*>(block + kFactorsOffset)[chunk];
      const uint4 pairs = codes.pairs_of_lane(Factors{factors.x, factors.y});
      repeat<4>([&](int i) { slices[i / 2][i % 2 * 2 + lower] = (&pairs.x)[i]; });
    });
  } else {
    // The warp's runs in two rows make a chunk.
    repeat<2>([&](int slice) {
      Codes codes;
      Factors factors;
      repeat<2>([&](int lower) {
        const int run = 4 * (kChunk * half + kSliceDepth * slice + 8 * lower + line) + warp;
        reinterpret_cast<Run*>(codes.loads)[lower] = reinterpret_cast<const Run*>(block)[run];
        factors.halves[lower] = reinterpret_cast<const uint32_t*>(block + kFactorsOffset)[run];
      });
      const uint4 pairs = codes.pairs_of_lane(factors);
      repeat<4>([&](int i) { slices[slice][i] = transposed((&pairs.x)[i]); });
    });
  }
}

}  // namespace hk::moe::sm90
