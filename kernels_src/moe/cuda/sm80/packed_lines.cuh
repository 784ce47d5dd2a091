// A warp's lines of a stage, where the weights are packed.
//
// They hold the codes and factors of the warp's own 32 columns, which it decodes on the way to its registers. In the
// steps of a low-rank term they hold 16-bit values.
#pragma once

#include "columns.cuh"
#include "common/cuda/sm80/mma.cuh"
#include "cuda/packed_fragments.cuh"
#include "cuda/row_tiles.cuh"

namespace hk::moe::sm80 {

template <class T, Major kMajor>
class PackedLines {
 public:
  static constexpr int kCols = kChunk;
  using Fragments = uint32_t[kSlices][kCols / 8][2];

  __device__ __forceinline__ explicit PackedLines(const Projection& projection) : projection_(projection) {}

  // Aims the copies at a tile's first step.
  __device__ __forceinline__ void begin(const RowTile& tile) {
    source_ = tile.valid() ? Source::kCodes : Source::kNone;
    expert_ = tile.expert, depth_ = 0;
    const Columns<kCols> columns(projection_, tile.column);
    repeat<2>([&](int strip) { outputs_[strip] = columns.weight_row(warp_index() * kCols + strip * kStripCols); });
  }

  // Aims them at the same tile's low-rank term.
  __device__ __forceinline__ void turn() { source_ = Source::kLowRank, depth_ = 0; }

  // Starts on the next step.
  __device__ __forceinline__ void copy(char* lines) {
    if (source_ == Source::kCodes) copy_codes(shared_address(lines));
    if (source_ == Source::kLowRank) copy_values(shared_address(lines));
    depth_ += kStepDepth;
  }

  // Scales lie at any address, so they pass through registers.
  __device__ __forceinline__ void end_copy(char* lines) const {
    if (source_ != Source::kCodes) return;
    const PackedWeights& weights = projection_.weights.packed;
    with_format(weights.format, [&](auto tag) {
      repeat<2>([&](int i) {
        const auto [halves] = ChunkFactors<T, tag.value>::of(weights, scales_[i]);
        reinterpret_cast<uint2*>(lines + kFactorsOffset)[own_chunk(i)] = {halves[0], halves[1]};
      });
    });
  }

  __device__ __forceinline__ void read(Fragments& b, const char* lines, bool has_codes) const {
    if (!has_codes) return read_values(b, shared_address(lines));
    const StagedCodes<kMajor == Major::kDepth ? 4 : 2> staged{lines, lines + kFactorsOffset};
    with_codes(projection_.weights.packed.format, [&](auto tag) {
      repeat<4>([&](int n) {
        const int half = n / 2, strip = n % 2;
        if (n > 0 && !ChunkFactors<T, tag.value>::kArePairs) __syncwarp();  // all four at once would spill
        uint32_t slices[2][4];
        staged.template decode<T, tag.value, kMajor>(slices, strip, half);
        repeat<8>([&](int i) { b[2 * half + i / 4][2 * strip + i % 2][i / 2 % 2] = slices[i / 4][i % 4]; });
      });
    });
  }

 private:
  enum class Source { kNone, kCodes, kLowRank };
  static constexpr int kStripCols = kCols / 2, kFactorsOffset = kWarpBytesOfB / 2;

  // The 64 chunks of a step lie in the checkpoint's order.
  static __device__ __forceinline__ int own_chunk(int i) { return lane_index() + i * kWarpSize; }

  // A transposed weight has no gate, so the warp's columns are adjacent in it.
  __device__ __forceinline__ int output(int strip, int col) const {
    return (kMajor == Major::kWidth ? outputs_[0] + strip * kStripCols : strip ? outputs_[1] : outputs_[0]) + col;
  }

  // Outside the matrix its edge is read again. That meets zeros, or makes sums that are dropped.
  __device__ __forceinline__ void copy_codes(uint32_t lines) {
    const PackedWeights& weights = projection_.weights.packed;
    const unsigned lane = lane_index();
    int rows[2], cols[2];
    repeat<2>([&](int i) {
      rows[i] = min(kMajor == Major::kDepth ? output(i, lane / 2) : depth_ + own_chunk(i), weights.rows - 1);
      cols[i] = min(kMajor == Major::kDepth ? depth_ + int(lane % 2 * kChunk) : output(0, 0), weights.cols - kChunk);
    });
    with_format(weights.format, [&](auto tag) {
      constexpr Format kFormat = tag.value;
      const PackedRow own[2] = {PackedRow::at<kFormat>(weights, expert_, rows[0]),
                                PackedRow::at<kFormat>(weights, expert_, rows[1])};
      repeat<2 * ChunkCodes<kFormat>::kLoads>([&](int n) {
        const int i = n % 2, byte = n / 2 * sizeof(uint4);
        copy_async(lines + own_chunk(i) * chunk_bytes(kFormat) + byte, own[i].codes_at<kFormat>(cols[i]) + byte, true);
      });
      with_scale_word<kFormat>(weights.scale_type, [&]<class Word>(Word) {
        repeat<2>([&](int i) { scales_[i].template load<kFormat>(weights, own[i].scales<Word>(weights), cols[i]); });
      });
    });
  }

  // With Major::kWidth, a line has the warp's columns at two depths that are half a step apart.
  static __device__ __forceinline__ uint32_t place_of_values(int col, int depth) {
    return kMajor == Major::kDepth ? swizzled(col, depth / kVectorSize)
                                   : swizzled(depth % kLinesOfB, (depth / kLinesOfB * kCols + col) / kVectorSize);
  }

  __device__ __forceinline__ void copy_values(uint32_t lines) const {
    constexpr int kRowLength = kMajor == Major::kDepth ? kStepDepth : kCols;
    const Weights& weights = projection_.expansion.b;
    const T* matrix = static_cast<const T*>(weights.data) + expert_ * weights.expert_stride;
#pragma unroll 1
    for (unsigned at = lane_index() * kVectorSize; at < kCols * kStepDepth; at += kWarpSize * kVectorSize) {
      const int col = kMajor == Major::kDepth ? at / kRowLength : at % kRowLength;
      const int depth = kMajor == Major::kDepth ? at % kRowLength : at / kRowLength;
      const int out = output(col / kStripCols, col % kStripCols), in = depth_ + depth;
      const bool inside = out < weights.out && in < weights.in;
      copy_async(lines + place_of_values(col, depth),
                 matrix + (inside ? out * weights.out_stride + in * weights.in_stride : 0), inside);
    }
  }

  static __device__ __forceinline__ void read_values(Fragments& b, uint32_t lines) {
    const int lane = lane_index(), row = lane % 8;
    const int col = lane / 16 * 8 + (kMajor == Major::kDepth ? row : 0);
    const int depth = lane / 8 % 2 * 8 + (kMajor == Major::kDepth ? 0 : row);
    repeat<2 * kSlices>([&](int n) {
      const int slice = n / 2, strip = n % 2;
      hk::sm80::load_matrices<kMajor == Major::kWidth>(
          reinterpret_cast<uint32_t (&)[4]>(b[slice][2 * strip]),
          lines + place_of_values(kStripCols * strip + col, kSliceDepth * slice + depth));
    });
  }

  const Projection& projection_;
  Source source_;
  int expert_, depth_;
  int outputs_[2];  // where each strip of 16 columns begins
  ChunkScales scales_[2] = {};
};

}  // namespace hk::moe::sm80
