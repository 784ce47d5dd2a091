// Part of matmul_simd.h: few rows times packed weights, which are decoded in registers.
//
// A span is the weights in one vector of codes. The codes in a lane share a scale, so a lane's products are summed
// first and scaled once. Each step shifts the next codes to the bottom of the lanes, and the left factor is laid out in
// that order beforehand.

constexpr int kMaxPassDepth = 1 << 14;
static_assert(kFewRows * kMaxPassDepth <= Tile::kMaxRows * kLeftStride);

// The lanes whose bit is set, which are the first ones, and zeros.
HK_INLINE Words load_lanes(const uint8_t* from, [[maybe_unused]] uint16_t lanes) {
#if HK_SIMD_BITS == 512
  return Words(_mm512_maskz_loadu_epi32(lanes, from));
#elif HK_SIMD_BITS == 256
  if (__builtin_expect(lanes == 0xff, true)) return load_bits<Words>(from);
  const Words in_signs = (Words{} + lanes) << (31 - lane_numbers(Lanes{}));
  return Words(_mm256_maskload_epi32(reinterpret_cast<const int*>(from), __m256i(in_signs)));
#else
  return load_bits<Words>(from);  // A chunk is whole vectors.
#endif
}

// The sum of vector i ends in lane i * kLanes / kCount. The array is spoilt.
template <int kCount, int kBlock = kLanes / 2>
HK_INLINE Floats sum_each(Floats* values) {
  if constexpr (kBlock == 0) {
    return values[0];
  } else {
    constexpr int kHalf = ceil_div(kCount, 2);
    HK_UNROLL
    for (int i = 0; i < kHalf; ++i) {
      const Floats a = values[i], b = values[i + kCount / 2];
      values[i] = shuffle<zip_blocks<1, kBlock>>(a, b) + (kCount == 1 ? a : shuffle<zip_blocks<0, kBlock>>(a, b));
    }
    return sum_each<kHalf, kBlock / 2>(values);
  }
}

// Lane i gets from[places[i]], which is among the first kLanes.
HK_INLINE Floats pick(const float* from, Words places) {
#if HK_SIMD_BITS == 512
  return _mm512_maskz_permutexvar_ps(0xffff, __m512i(places), load(from));
#elif HK_SIMD_BITS == 256
  return _mm256_permutevar8x32_ps(load(from), __m256i(places));
#else
  return Floats{from[places[0]], from[places[1]], from[places[2]], from[places[3]]};
#endif
}

// What a span has in common with those of the other lines.
struct Span {
  Words scale_places;  // of each lane, counted from the span's first scale
  int first_scale;
  uint16_t lanes;  // those that lie inside the line
};

[[gnu::noinline]] inline void find_spans(const PackedLines& lines, int depth, int per_lane, Span* span) {
  const Divisor block = lines.weights->block_cols;
  const int start = lines.col, last = start + depth - 1;
  for (int col = start; col <= last; col += per_lane * kLanes, ++span) {
    const int first = col / block;
    for (int lane = 0; lane < kLanes; ++lane) {
      span->scale_places[lane] = std::min(col + lane * per_lane, last) / block - first;
    }
    span->first_scale = first - start / block;
    span->lanes = (1 << std::min(kLanes, (last + 1 - col) >> __builtin_ctz(per_lane))) - 1;
  }
}

// A few adjacent lines, with their scales as floats.
struct LineBatch {
  static constexpr int kMostLines = 16, kUsualScales = 512, kMostScales = kMaxPassDepth / (kChunk / 2) + 1;

  alignas(kCacheLine) float scales[kMostScales + 2 * kLanes];
  alignas(kCacheLine) uint32_t first_code[kMostLines], first_scale[kMostLines];  // of each line
  const uint8_t* codes;

  static int size(const PackedWeights& weights) { return std::clamp(kUsualScales / weights.scale_cols, 1, kMostLines); }

  // Lines past the last stand for it.
  [[gnu::noinline]] void fill(const PackedLines& lines, int first, int last, int count, int depth) {
    const PackedWeights& weights = *lines.weights;
    const Divisor block = weights.block_rows;
    const uint32_t row = lines.row + std::min(first, last), last_row = lines.row + last;
    const uint32_t row_bytes = weights.row_bytes(), scale_cols = weights.scale_cols;
#pragma GCC unroll 1  // so that it is vectorised
    for (uint32_t line = 0; line < kMostLines; ++line) {
      first_code[line] = (std::min(row + line, last_row) - row) * row_bytes;
      first_scale[line] = (std::min(row + line, last_row) / block - row / block) * scale_cols;
    }
    codes = weights.row_codes(lines.matrix, row) + lines.col * code_bits(weights.format) / 8;
    const int start = lines.col / weights.block_cols, end = (lines.col + depth - 1) / weights.block_cols + 1;
    decode_scales(weights, lines.matrix, weights.first_scale(lines.matrix, row) + start,
                  first_scale[count - 1] + end - start, scales);
  }
};

// Asks at once for all that the streams' own prefetches, which run ahead, will leave out. GCC would drop a call of a
// function that only prefetches.
HK_INLINE void start_streams(const PackedLines& lines, int count, int share) {
  const PackedWeights& weights = *lines.weights;
  const uint8_t* codes[kStreams] = {};
  int streams = 0;
  for (int row = lines.row; row < lines.row + count; row += share) {
    const int64_t first = weights.first_scale(lines.matrix, row) * scale_bytes(weights.scale_type);
    for (int at = 0; at < kScaleBytesAhead; at += kCacheLine) prefetch<kL1>(weights.scales, first + at);
    codes[streams++] = weights.row_codes(lines.matrix, row);
  }
  for (int at = 0; at < kBytesInFlight; at += kCacheLine) {
    for (int i = 0; i < streams; ++i) prefetch<kL1>(codes[i], at);
  }
}

template <class Instruction, int kBits>
struct SpanLayout {
  static constexpr int kPerLane = 32 / kBits, kSpan = kPerLane * kLanes, kSteps = kPerLane / Instruction::kPerWord;

  // Writes one of the rows of [span][step][row][lane].
  template <class T>
  [[gnu::noinline]] static void lay_out(const T* row, int depth, int rows, Floats* to) {
    for (int at = 0; at < depth; at += kSpan) {
      Floats values[kPerLane], unzipped[kPerLane];
      HK_UNROLL
      for (int i = 0; i < kPerLane; ++i) values[i] = at + i * kLanes < depth ? load(row + at + i * kLanes) : Floats{};
      HK_UNROLL
      for (int round = 0; round < __builtin_ctz(kPerLane); ++round) {
        HK_UNROLL
        for (int i = 0; i < kPerLane / 2; ++i) {
          unzipped[i] = shuffle<unzip<0>>(values[2 * i], values[2 * i + 1]);
          unzipped[i + kPerLane / 2] = shuffle<unzip<1>>(values[2 * i], values[2 * i + 1]);
        }
        HK_UNROLL
        for (int i = 0; i < kPerLane; ++i) values[i] = unzipped[i];
      }
      HK_UNROLL
      for (int step = 0; step < kSteps; ++step, to += rows) {
        *to =
            kSteps == kPerLane ? values[step] : Floats(Words(values[step]) >> 16 | Words(values[step + kPerLane / 2]));
      }
    }
  }
};

template <class Instruction, Format kFormat, int kRows>
struct CodeStream {
  static constexpr int kBits = code_bits(kFormat);
  using Layout = SpanLayout<Instruction, kBits>;
  // Enough lines are read side by side to hide the latency of the sums.
  static constexpr int kLines = std::clamp(HK_SIMD_BITS / 128 / kRows, 1, kStreams);

  HK_INLINE static Floats step_values(Words codes) {
#if HK_SIMD_BITS == 512
    if constexpr (Instruction::kPerWord == 2) return code_pairs<kFormat>(codes);
#endif
    return code_values<kFormat>(codes);
  }

  HK_INLINE static void add_span(const Floats* left, const Span& span, const float* const (&scales)[kLines],
                                 Words (&codes)[kLines], Floats (&sums)[kLines * kRows]) {
    Floats unscaled[kLines][kRows] = {};
    HK_UNROLL
    for (int step = 0; step < Layout::kSteps; ++step) {
      HK_UNROLL
      for (int i = 0; i < kLines; ++i) {
        const Floats weights = step_values(codes[i] >> step * kBits);
        HK_UNROLL
        for (int row = 0; row < kRows; ++row) {
          unscaled[i][row] = Instruction::add(unscaled[i][row], weights, left[step * kRows + row]);
        }
      }
    }
    HK_UNROLL
    for (int i = 0; i < kLines; ++i) {
      const Floats scale = pick(scales[i] + span.first_scale, span.scale_places);
      HK_UNROLL
      for (int row = 0; row < kRows; ++row) {
        sums[i * kRows + row] = fma(unscaled[i][row], scale, sums[i * kRows + row]);
      }
    }
  }

  // Adds the products with the first `depth` weights of `count` lines to the tile's columns.
  [[gnu::noinline]] static void add_lines(const Floats* left, const Span* spans, const PackedLines& lines, int count,
                                          int depth, Tile& tile) {
    const int share = ceil_div(count, kLines), batch_size = LineBatch::size(*lines.weights);
    const int64_t span_count = ceil_div(depth, Layout::kSpan);
    start_streams(lines, count, share);
    LineBatch batches[kLines];
    for (int line = 0, place = 0; line < share; ++line, place = place + 1 < batch_size ? place + 1 : 0) {
      for (int i = 0; place == 0 && i < kLines; ++i)
        batches[i].fill(lines, i * share + line, count - 1, batch_size, depth);
      const uint8_t* from[kLines];
      const float* scales[kLines];
      HK_UNROLL
      for (int i = 0; i < kLines; ++i) {
        from[i] = batches[i].codes + batches[i].first_code[place];
        scales[i] = batches[i].scales + batches[i].first_scale[place];
      }
      Floats sums[kLines * kRows] = {};
      for (int64_t span = 0; span < span_count; ++span) {
        Words codes[kLines];
        HK_UNROLL
        for (int i = 0; i < kLines; ++i) {
          prefetch<kL1>(from[i] + span * sizeof(Words), kBytesInFlight);
          codes[i] = load_lanes(from[i] + span * sizeof(Words), spans[span].lanes);
        }
        add_span(left + span * Layout::kSteps * kRows, spans[span], scales, codes, sums);
      }
      const Floats totals = sum_each<kLines * kRows>(sums);
      HK_UNROLL
      for (int i = 0; i < kLines * kRows; ++i) {
        tile.rows[i % kRows][i / kRows * share + line] += totals[i * kLanes / (kLines * kRows)];
      }
    }
  }
};

template <class Instruction, Format kFormat>
void stream_codes(const Product& product, Tile& tile) {
  using Layout = SpanLayout<Instruction, code_bits(kFormat)>;
  Workspace& space = workspace();
  Floats* const left = reinterpret_cast<Floats*>(space.left);
  Span* const spans = reinterpret_cast<Span*>(space.right);
  static_assert(kMaxPassDepth / Layout::kSpan * sizeof(Span) <= sizeof space.right);
  const int rows = product.rows <= 2 ? product.rows : kFewRows;  // A third row is repeated, which saves code.
  const auto add_lines = rows == 1   ? CodeStream<Instruction, kFormat, 1>::add_lines
                         : rows == 2 ? CodeStream<Instruction, kFormat, 2>::add_lines
                                     : CodeStream<Instruction, kFormat, kFewRows>::add_lines;
  for (int row = 0; row < rows; ++row) std::fill_n(tile.rows[row], product.cols + kStreams, 0.f);
  for (int at = 0; at < product.depth; at += kMaxPassDepth) {
    const int depth = std::min<int64_t>(kMaxPassDepth, product.depth - at);
    for (int row = 0; row < rows; ++row) {
      const int64_t given = std::min<int64_t>(row, product.rows - 1);
      product.dtype == Dtype::kFloat32
          ? Layout::lay_out(line_of<float>(product.left, given) + at, depth, rows, left + row)
          : Layout::lay_out(line_of<BFloat16>(product.left, given) + at, depth, rows, left + row);
    }
    const PackedLines lines = product.right.packed.from(0, at);
    find_spans(lines, depth, Layout::kPerLane, spans);
    add_lines(left, spans, lines, product.cols, depth, tile);
  }
}

inline void multiply_codes(const Product& product, Tile& tile) {
  const PackedLines& lines = product.right.packed;
  with_format(lines.weights->format, [&]<Format kGiven>(FormatTag<kGiven>) {
    constexpr Format kFormat = kGiven == Format::kNvfp4 ? Format::kMxfp4 : kGiven;  // Only their scales differ.
#if HK_SIMD_BITS == 512
    if (product.dtype == Dtype::kBFloat16 && bf16_unit() == Bf16Unit::kDotProduct) {
      return stream_codes<DotProduct, kFormat>(product, tile);
    }
#endif
    stream_codes<Fma, kFormat>(product, tile);
  });
  for (int row = 0; lines.weights->global_scale && row < product.rows; ++row) {
    for (int col = 0; col < product.cols; ++col) {
      tile.rows[row][col] = with_global_scale(tile.rows[row][col], *lines.weights, lines.matrix, lines.row + col);
    }
  }
}
