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

  // Aims the copies at a tile's first step. Past the last tile they read the first expert again.
  __device__ __forceinline__ void begin(const RowTile& tile) {
    copies_codes_ = true, expert_ = max(tile.expert, 0), depth_ = 0;
    const Columns<kCols> columns(projection_, tile.column);
    repeat<2>([&](int strip) { outputs_[strip] = columns.weight_row(warp_index() * kCols + strip * kStripCols); });
  }

  // Aims them at the same tile's low-rank term.
  __device__ __forceinline__ void turn() { copies_codes_ = false, depth_ = 0; }

  // The three parts of a step each take a FormatTag if the step copies codes and reads codes, and else an AnyStep.
  struct AnyStep {
    bool reads_codes;
  };

  template <class Function>
  __device__ __forceinline__ void with_step(bool reads_codes, Function function) const {
    copies_codes_&& reads_codes ? with_format(weights().format, function) : function(AnyStep{reads_codes});
  }

  // Outside the matrix its edge is read again. That meets zeros, or makes sums that are dropped.
  template <Format kFormat>
  __device__ __forceinline__ void copy(char* lines, FormatTag<kFormat>) {
    PackedRow rows[2];
    int cols[2];
    repeat<2>([&](int i) {
      const int row = kMajor == Major::kDepth ? output(i, own_lane() / 2) : depth_ + own_chunk(i);
      const int col = kMajor == Major::kDepth ? depth_ + own_lane() % 2 * kChunk : output(0, 0);
      rows[i] = PackedRow::at<kFormat>(weights(), expert_, min(row, weights().rows - 1));
      cols[i] = min(col, weights().cols - kChunk);
      const uint32_t target = shared_address(lines) + own_chunk(i) * chunk_bytes(kFormat);
      repeat<ChunkCodes<kFormat>::kLoads>([&](int n) {
        copy_async(target + n * sizeof(uint4), rows[i].codes_at<kFormat>(cols[i]) + n * sizeof(uint4), true);
      });
    });
    with_scale_word<kFormat>(weights().scale_type, [&]<class Word>(Word) {
      repeat<2>([&](int i) { scales_[i].template load<kFormat>(weights(), rows[i].scales<Word>(weights()), cols[i]); });
    });
    depth_ += kStepDepth;
  }

  __device__ __forceinline__ void copy(char* lines, AnyStep) {
    if (copies_codes_) return with_format(weights().format, [&](auto tag) { copy(lines, tag); });
    copy_values(shared_address(lines));
    depth_ += kStepDepth;
  }

  // Scales lie at any address, so they pass through registers.
  template <Format kFormat>
  __device__ __forceinline__ void end_copy(char* lines, FormatTag<kFormat>) const {
    repeat<2>([&](int i) {
      const auto [halves] = ChunkFactors<T, kFormat>::of(weights(), scales_[i]);
      reinterpret_cast<uint2*>(lines + kFactorsOffset)[own_chunk(i)] = {halves[0], halves[1]};
    });
  }

  __device__ __forceinline__ void end_copy(char* lines, AnyStep) const {
    if (copies_codes_) with_format(weights().format, [&](auto tag) { end_copy(lines, tag); });
  }

  template <Format kFormat>
  __device__ __forceinline__ void read(Fragments& b, const char* lines, FormatTag<kFormat>) const {
    const StagedCodes<kMajor == Major::kDepth ? 4 : 2> staged{lines, lines + kFactorsOffset};
    repeat<4>([&](int n) {
      const int half = n / 2, strip = n % 2;
      if (n > 0 && !ChunkFactors<T, kFormat>::kArePairs) __syncwarp();  // all four at once would spill
      uint32_t slices[2][4];
      staged.template decode<T, kFormat, kMajor>(slices, strip, half);
      repeat<8>([&](int i) { b[2 * half + i / 4][2 * strip + i % 2][i / 2 % 2] = slices[i / 4][i % 4]; });
    });
  }

  __device__ __forceinline__ void read(Fragments& b, const char* lines, AnyStep step) const {
    if (!step.reads_codes) return read_values(b, shared_address(lines));
    with_codes(weights().format, [&](auto tag) { read(b, lines, tag); });
  }

 private:
  static constexpr int kStripCols = kCols / 2, kFactorsOffset = kWarpBytesOfB / 2;

  __device__ __forceinline__ const PackedWeights& weights() const { return projection_.weights.packed; }

  // The 64 chunks of a step lie in the checkpoint's order.
  static __device__ __forceinline__ int own_chunk(int i) { return own_lane() + i * kWarpSize; }

  // A transposed weight has no gate, so the warp's columns are adjacent in it.
  __device__ __forceinline__ int output(int strip, int col) const {
    return (kMajor == Major::kWidth ? outputs_[0] + strip * kStripCols : strip ? outputs_[1] : outputs_[0]) + col;
  }

  // With Major::kWidth, a line has the warp's columns at two depths that are half a step apart.
  static __device__ __forceinline__ uint32_t place_of_values(int col, int depth) {
    return kMajor == Major::kDepth ? swizzled(col, depth / kVectorSize)
                                   : swizzled(depth % kLinesOfB, (depth / kLinesOfB * kCols + col) / kVectorSize);
  }

  __device__ __forceinline__ void copy_values(uint32_t lines) const {
    constexpr int kRowLength = kMajor == Major::kDepth ? kStepDepth : kCols;
    const Weights& factor = projection_.expansion.b;
    const T* matrix = static_cast<const T*>(factor.data) + expert_ * factor.expert_stride;
#pragma unroll 1
    for (unsigned at = lane_index() * kVectorSize; at < kCols * kStepDepth; at += kWarpSize * kVectorSize) {
      const int col = kMajor == Major::kDepth ? at / kRowLength : at % kRowLength;
      const int depth = kMajor == Major::kDepth ? at % kRowLength : at / kRowLength;
      const int out = output(col / kStripCols, col % kStripCols), in = depth_ + depth;
      const bool inside = out < factor.out && in < factor.in;
      copy_async(lines + place_of_values(col, depth),
                 matrix + (inside ? out * factor.out_stride + in * factor.in_stride : 0), inside);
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
  bool copies_codes_;
  int expert_, depth_;
  int outputs_[2];  // where each strip of 16 columns begins
  ChunkScales scales_[2] = {};
};

}  // namespace hk::moe::sm80
