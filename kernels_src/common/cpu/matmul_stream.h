// Part of matmul_simd.h: products with so few rows that packing would cost more than it saves.

// How far ahead each stream prefetches. Gaps between the lines are left out.
template <class T>
int64_t bytes_ahead(const Factor& factor, int64_t line_length) {
  if (factor.stride == line_length) return kBytesInFlight;
  return ceil_div(kBytesInFlight, line_length * sizeof(T)) * factor.stride * sizeof(T);
}

template <class T, int kRows>
HK_INLINE void add_dots(const T* const* left, const T* const* right, int64_t at, int64_t count,
                        Floats (&sums)[kRows][kStreams]) {
  Floats values[kRows];
  HK_UNROLL
  for (int row = 0; row < kRows; ++row) values[row] = load(left[row] + at, count);
  HK_UNROLL
  for (int i = 0; i < kStreams; ++i) {
    const Floats weights = load(right[i] + at, count);
    HK_UNROLL
    for (int row = 0; row < kRows; ++row) sums[row][i] = fma(values[row], weights, sums[row][i]);
  }
}

// A line of the right factor is a column of the product: one dot product for each row.
template <class T, int kRows>
void stream_columns(const Product& product, const T* const* left, Tile& tile) {
  constexpr int kPerCacheLine = kCacheLine / sizeof(T);
  const int64_t depth = product.depth, ahead = bytes_ahead<T>(product.right, depth);
  const int64_t share = ceil_div(product.cols, kStreams);
  for (int64_t col = 0; col < share; ++col) {
    const T* right[kStreams];
    HK_UNROLL
    for (int i = 0; i < kStreams; ++i)
      right[i] = line_of<T>(product.right, std::min(i * share + col, product.cols - 1));
    Floats sums[kRows][kStreams] = {};
    int64_t at = 0;
    for (; at + kLanes <= depth; at += kLanes) {
      if (at % kPerCacheLine == 0) {
        HK_UNROLL
        for (int i = 0; i < kStreams; ++i) prefetch<kL1>(right[i] + at, ahead);
      }
      add_dots(left, right, at, kLanes, sums);
    }
    if (at < depth) add_dots(left, right, at, depth - at, sums);
    HK_UNROLL
    for (int i = 0; i < kRows * kStreams; ++i) {
      tile.rows[i / kStreams][i % kStreams * share + col] = sum(sums[i / kStreams][i % kStreams]);
    }
  }
}

template <class T, int kRows>
HK_INLINE void add_lines(const Floats (&scales)[kRows][kStreams], const T* const* right, int64_t col, int64_t count,
                         Tile& tile) {
  Floats weights[kStreams];
  HK_UNROLL
  for (int i = 0; i < kStreams; ++i) weights[i] = load(right[i] + col, count);
  HK_UNROLL
  for (int row = 0; row < kRows; ++row) {
    Floats sums = load(tile.rows[row] + col);
    HK_UNROLL
    for (int i = 0; i < kStreams; ++i) sums = fma(scales[row][i], weights[i], sums);
    store(tile.rows[row] + col, sums);
  }
}

// A line of the right factor is one step in depth: a multiple of it is added to each row.
template <class T, int kRows>
void stream_depth(const Product& product, const T* const* left, Tile& tile) {
  constexpr int kPerCacheLine = kCacheLine / sizeof(T);
  const int64_t cols = product.cols, ahead = bytes_ahead<T>(product.right, cols);
  for (int row = 0; row < kRows; ++row) std::fill_n(tile.rows[row], round_up(cols, kLanes), 0.f);
  const int64_t share = ceil_div(product.depth, kStreams);
  for (int64_t step = 0; step < share; ++step) {
    const T* right[kStreams];
    Floats scales[kRows][kStreams];
    HK_UNROLL
    for (int i = 0; i < kStreams; ++i) {
      const int64_t at = i * share + step;
      const bool inside = at < product.depth;
      right[i] = inside ? line_of<T>(product.right, at) : reinterpret_cast<const T*>(kZeroLine);
      HK_UNROLL
      for (int row = 0; row < kRows; ++row) scales[row][i] = splat(inside ? load_one(left[row] + at) : 0);
    }
    int64_t col = 0;
    for (; col + kLanes <= cols; col += kLanes) {
      if (col % kPerCacheLine == 0) {
        HK_UNROLL
        for (int i = 0; i < kStreams; ++i) prefetch<kL1>(right[i] + col, ahead);
      }
      add_lines(scales, right, col, kLanes, tile);
    }
    if (col < cols) add_lines(scales, right, col, cols - col, tile);
  }
}

template <class T, int kRows = kFewRows>
void multiply_streamed(const Product& product, Tile& tile) {
  if constexpr (kRows > 1) {
    if (product.rows < kRows) return multiply_streamed<T, kRows - 1>(product, tile);
  }
  const T* left[kRows];
  for (int row = 0; row < kRows; ++row) left[row] = line_of<T>(product.left, row);
  if (product.right.depth_major) {
    stream_depth<T, kRows>(product, left, tile);
  } else {
    stream_columns<T, kRows>(product, left, tile);
  }
}
