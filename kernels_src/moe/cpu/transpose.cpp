// Swaps the last two axes, tile by tile. Memory is the limit, so 16-byte vectors do, and every CPU has those.
#include "common/cpu/simd.h"
#include "tiles.h"

namespace hk::moe {
namespace {

template <class T>
struct Transposer {
  typedef T Vector __attribute__((vector_size(16)));
  static constexpr int kLanes = sizeof(Vector) / sizeof(T);
  static constexpr int kSide = 256 / sizeof(T) < 128 ? 256 / sizeof(T) : 128;  // of a tile

  template <int kHalf, int... kLane>
  HK_INLINE static Vector zip(Vector a, Vector b, std::integer_sequence<int, kLane...>) {
    return HK_SHUFFLE(Vector, a, b, (kHalf * kLanes / 2 + kLane / 2 + kLane % 2 * kLanes)...);
  }

  // Zipping the first half of the rows with the second, once for each bit of an index, transposes them.
  HK_INLINE static void move_block(const T* in, int64_t in_stride, T* out) {
    constexpr auto lanes = std::make_integer_sequence<int, kLanes>{};
    Vector rows[kLanes], zipped[kLanes];
    HK_UNROLL
    for (int i = 0; i < kLanes; ++i) std::memcpy(&rows[i], in + i * in_stride, sizeof(Vector));
    HK_UNROLL
    for (int bit = 0; bit < __builtin_ctz(kLanes); ++bit) {
      HK_UNROLL
      for (int i = 0; i < kLanes / 2; ++i) {
        zipped[2 * i] = zip<0>(rows[i], rows[i + kLanes / 2], lanes);
        zipped[2 * i + 1] = zip<1>(rows[i], rows[i + kLanes / 2], lanes);
      }
      HK_UNROLL
      for (int i = 0; i < kLanes; ++i) rows[i] = zipped[i];
    }
    HK_UNROLL
    for (int i = 0; i < kLanes; ++i) std::memcpy(out + i * kSide, &rows[i], sizeof(Vector));
  }

  // Through a buffer, so that both matrices are accessed in runs of whole cache lines.
  static void move_tile(const T* in, int64_t in_stride, T* out, int64_t out_stride, int64_t rows, int64_t cols) {
    T buffer[kSide][kSide];
    const int64_t block_rows = rows - rows % kLanes, block_cols = cols - cols % kLanes;
    for (int64_t i = 0; i < block_rows; i += kLanes) {
      for (int64_t j = 0; j < block_cols; j += kLanes) move_block(in + i * in_stride + j, in_stride, &buffer[j][i]);
    }
    for (int64_t i = 0; i < rows; ++i) {
      for (int64_t j = i < block_rows ? block_cols : 0; j < cols; ++j) {
        std::memcpy(&buffer[j][i], in + i * in_stride + j, sizeof(T));
      }
    }
    for (int64_t j = 0; j < cols; ++j) std::memcpy(out + j * out_stride, buffer[j], rows * sizeof(T));
  }

  // A task writes whole rows of the result, unless there are too few of those to go round.
  static void run(const void* in, void* out, int64_t experts, int64_t rows, int64_t cols) {
    constexpr int64_t kTaskRows = 32 * kSide;
    const int64_t row_parts = ceil_div(rows, kTaskRows), parts = ceil_div(cols, kSide) * row_parts;
    cpu::parallel_tasks(experts * parts, cpu::threads_for(experts * rows * cols), [&](int64_t task, int) {
      const int64_t start = task / parts * rows * cols;
      const Span down = part_of(rows, kTaskRows, task % row_parts);
      const Span across = part_of(cols, kSide, task % parts / row_parts);
      for (int64_t row = down.first; row < down.end(); row += kSide) {
        move_tile(static_cast<const T*>(in) + start + row * cols + across.first, cols,
                  static_cast<T*>(out) + start + across.first * rows + row, rows,
                  std::min<int64_t>(kSide, down.end() - row), across.count);
      }
    });
  }
};

}  // namespace

void transpose(Context&, const void* in, void* out, int64_t experts, int64_t rows, int64_t cols, int64_t element_size) {
  cpu::prefer_huge_pages(out, experts * rows * cols * element_size);
  switch (element_size) {
    case 1: return Transposer<uint8_t>::run(in, out, experts, rows, cols);
    case 2: return Transposer<uint16_t>::run(in, out, experts, rows, cols);
    case 4: return Transposer<uint32_t>::run(in, out, experts, rows, cols);
    default: return Transposer<uint64_t>::run(in, out, experts, rows, cols);
  }
}

}  // namespace hk::moe
