// Loops over a row, for SIMD sources, which include this.

#include "common/cpu/float16.h"
#include "common/cpu/vector_math.h"

// A vector that lies within its row.
struct Whole {
  int64_t column;

  template <class T>
  HK_INLINE Floats read(const T* row) const {
    return load(row + column);
  }
  template <class T>
  HK_INLINE void write(T* row, Floats value) const {
    store(row + column, value);
  }
  HK_INLINE Floats within(Floats value, float) const { return value; }
};

// A row's last, partial vector. It runs on into the span's next rows, which are written later; only at the end of the
// span does it need a slow partial access.
struct Rest {
  int64_t column, in_row, in_span;  // how many elements are left in each

  template <class T>
  HK_INLINE Floats read(const T* row) const {
    return load(row + column, in_span);
  }
  template <class T>
  HK_INLINE void write(T* row, Floats value) const {
    store(row + column, value, in_span);
  }

  // The lanes beyond the row are replaced.
  HK_INLINE Floats within(Floats value, float otherwise) const {
    constexpr float kIndices[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
    return load(kIndices) < float(in_row) ? value : splat(otherwise);
  }
};

constexpr int kChains = 4;  // independent sums, which hide the latency of each

class Row {
 public:
  const int64_t start;  // the offset of its first element

  HK_INLINE Row(const Span& span, int64_t index)
      : start(index * span.width), width_(span.width), to_end_((span.last - index) * span.width) {}

  // Its first `count` elements, as a row.
  HK_INLINE Row head(int64_t count) const {
    Row row = *this;
    row.width_ = count;
    return row;
  }

  // Calls body(place) for each vector, where place is a Whole or the Rest.
  template <class Body>
  HK_INLINE void for_each(Body body) const {
    walk(0, width_, [&](auto place, int) HK_LAMBDA { body(place); });
  }

  // While a pass computes on cached data, memory can bring the next row. Within a very wide row, it looks less far.
  template <class T>
  HK_INLINE void prefetch_next(const T* row, int64_t column) const {
    __builtin_prefetch(row + std::min(width_, kFarthest) + column);
  }

  // The largest of value(place), and of the lowest float. NaN is passed over.
  template <class Value>
  HK_INLINE float max(Value value) const {
    const auto larger = [](Floats a, Floats b) HK_LAMBDA { return a > b ? a : b; };
    const Floats lowest = splat(-FLT_MAX);
    Floats peaks[kChains] = {lowest, lowest, lowest, lowest};
    walk(0, width_, [&](auto place, int chain) HK_LAMBDA {
      peaks[chain] = larger(place.within(value(place), -FLT_MAX), peaks[chain]);
    });
    Floats peak = larger(larger(peaks[0], peaks[1]), larger(peaks[2], peaks[3]));
    if constexpr (kLanes > 8) peak = larger(peak, shuffle<zip_blocks<1, 8>>(peak, peak));
    if constexpr (kLanes > 4) peak = larger(peak, shuffle<zip_blocks<1, 4>>(peak, peak));
    peak = larger(peak, shuffle<zip_blocks<1, 2>>(peak, peak));
    return std::max(peak[0], peak[1]);
  }

  // The sums of the kCount values that add(place, sums) adds to its array. Long rows are summed block by block.
  template <int kCount, class Add>
  HK_INLINE std::array<float, kCount> sums(Add add) const {
    constexpr int64_t kBlock = 1 << 13;
    double totals[kCount] = {};
    for (int64_t from = 0; from < width_; from += kBlock) {
      Floats chains[kChains][kCount] = {};
      walk(from, std::min(from + kBlock, width_), [&](auto place, int chain) HK_LAMBDA { add(place, chains[chain]); });
      for (int i = 0; i < kCount; ++i) totals[i] += sum((chains[0][i] + chains[1][i]) + (chains[2][i] + chains[3][i]));
    }
    std::array<float, kCount> result;
    for (int i = 0; i < kCount; ++i) result[i] = totals[i];
    return result;
  }

 private:
  template <class Body>
  HK_INLINE void walk(int64_t column, int64_t end, Body body) const {
    for (; column + kChains * kLanes <= end; column += kChains * kLanes) {
      HK_UNROLL
      for (int chain = 0; chain < kChains; ++chain) body(Whole{column + chain * kLanes}, chain);
    }
#pragma GCC unroll 1
    for (; column + kLanes <= end; column += kLanes) body(Whole{column}, 0);
    if (column < end) body(Rest{column, end - column, to_end_ - column}, 1);
  }

  static constexpr int64_t kFarthest = 1 << 15;

  int64_t width_, to_end_;
};
