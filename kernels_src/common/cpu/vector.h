// Vectors of HK_SIMD_BITS, on the compiler's vector extension: operators and ?: work lane by lane, and a cast between
// vector types keeps the bits. for_each_simd.h includes this once for each instruction set.

using ::hk::cpu::BFloat16;

constexpr int kLanes = HK_SIMD_BITS / 32;
using Floats = float __attribute__((vector_size(HK_SIMD_BITS / 8)));
using Words = uint32_t __attribute__((vector_size(HK_SIMD_BITS / 8)));
using Halves = uint16_t __attribute__((vector_size(HK_SIMD_BITS / 16)));
using Lanes = std::make_integer_sequence<int, kLanes>;

// Memory is accessed at any alignment.
template <class Value>
HK_INLINE Value load_bits(const void* from) {
  Value value;
  std::memcpy(&value, from, sizeof value);
  return value;
}

template <class Value>
HK_INLINE void store_bits(void* to, Value value) {
  std::memcpy(to, &value, sizeof value);
}

HK_INLINE Floats splat(float value) { return value - Floats{}; }

#if HK_SIMD_BITS == 512
HK_INLINE Floats fma(Floats a, Floats b, Floats c) { return _mm512_fmadd_ps(a, b, c); }
HK_INLINE Words extend(Halves halves) { return Words(_mm512_maskz_cvtepu16_epi32(0xffff, __m256i(halves))); }
HK_INLINE Halves truncate(Words words) { return __builtin_convertvector(words, Halves); }
#elif HK_SIMD_BITS == 256
HK_INLINE Floats fma(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }
HK_INLINE Words extend(Halves halves) { return Words(_mm256_cvtepu16_epi32(__m128i(halves))); }
HK_INLINE Halves truncate(Words words) { return __builtin_convertvector(words, Halves); }
#else
HK_INLINE Floats fma(Floats a, Floats b, Floats c) { return a * b + c; }
#ifdef __x86_64__
HK_INLINE Words extend(Halves halves) { return Words(_mm_unpacklo_epi16(__m128i{int64_t(halves), 0}, __m128i{})); }
#else
HK_INLINE Words extend(Halves halves) { return __builtin_convertvector(halves, Words); }
#endif
HK_INLINE Halves truncate(Words words) { return __builtin_convertvector(words, Halves); }
#endif

HK_INLINE Floats load(const float* from) { return load_bits<Floats>(from); }
HK_INLINE Floats load(const BFloat16* from) { return Floats(extend(load_bits<Halves>(from)) << 16); }
HK_INLINE float load_one(const float* from) { return load_bits<float>(from); }

HK_INLINE float load_one(const BFloat16* from) {
  const uint32_t bits = uint32_t{load_bits<uint16_t>(from)} << 16;
  return load_bits<float>(&bits);
}

HK_INLINE void store(float* to, Floats value) { store_bits(to, value); }

// Rounds to nearest, ties to even.
HK_INLINE void store(BFloat16* to, Floats value) {
  constexpr uint32_t kQuietNan = 0x7fc0;
  const Words bits = Words(value), rounded = (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
  store_bits(to, truncate(value == value ? rounded : Words{} + kQuietNan));
}

// These two touch only the first `count` elements, if that is less than a vector. The other lanes read as zero.
template <class T>
HK_INLINE Floats load(const T* from, int64_t count) {
  if (__builtin_expect(count >= kLanes, true)) return load(from);
  T part[kLanes] = {};
  if (count > 0) std::memcpy(part, from, count * sizeof(T));
  return load(part);
}

template <class T>
HK_INLINE void store(T* to, Floats value, int64_t count) {
  if (__builtin_expect(count >= kLanes, true)) return store(to, value);
  T part[kLanes];
  store(part, value);
  if (count > 0) std::memcpy(to, part, count * sizeof(T));
}

// A run of any length, from one type of element to another.
template <class To, class From>
void convert(To* to, const From* from, int64_t count) {
  for (int64_t i = 0; i < count; i += kLanes) store(to + i, load(from + i, count - i), count - i);
}

// Lane i of the result is lane kSource(i) of a followed by b.
template <int (*kSource)(int), int... kLane>
HK_INLINE Floats shuffle(Floats a, Floats b, std::integer_sequence<int, kLane...>) {
  return HK_SHUFFLE(Words, a, b, kSource(kLane)...);
}

template <int (*kSource)(int)>
HK_INLINE Floats shuffle(Floats a, Floats b) {
  return shuffle<kSource>(a, b, Lanes{});
}

// Sources for shuffle. kHalf picks the first or the second of two results.
template <int kHalf>
constexpr int unzip(int lane) {
  return 2 * lane + kHalf;
}

template <int kHalf, int kGroup = kLanes>
constexpr int zip(int lane) {
  return lane / kGroup * kGroup + kHalf * kGroup / 2 + lane % kGroup / 2 + lane % 2 * kLanes;
}

template <int kHalf, int kBlock>
constexpr int zip_blocks(int lane) {
  return (lane & kBlock ? kLanes + lane - kBlock : lane) + kHalf * kBlock;
}

template <int kBlock = kLanes / 2>
HK_INLINE float sum(Floats value) {
  if constexpr (kBlock == 0) {
    return value[0];
  } else {
    return sum<kBlock / 2>(value + shuffle<zip_blocks<1, kBlock>>(value, value));
  }
}

template <int kBlock>
HK_INLINE void transpose_blocks(Floats (&rows)[kLanes]) {
  if constexpr (kBlock < kLanes) {
    HK_UNROLL
    for (int i = 0; i < kLanes; ++i) {
      if (i & kBlock) continue;
      const Floats a = rows[i], b = rows[i + kBlock];
      rows[i] = shuffle<zip_blocks<0, kBlock>>(a, b);
      rows[i + kBlock] = shuffle<zip_blocks<1, kBlock>>(a, b);
    }
    transpose_blocks<2 * kBlock>(rows);
  }
}

// First within each 4 x 4 block, where shuffles are cheapest, and then the blocks themselves.
HK_INLINE void transpose(Floats (&rows)[kLanes]) {
  HK_UNROLL
  for (int round = 0; round < 2; ++round) {
    HK_UNROLL
    for (int i = 0; i < kLanes; i += 4) {
      const Floats a = rows[i], b = rows[i + 1], c = rows[i + 2], d = rows[i + 3];
      rows[i] = shuffle<zip<0, 4>>(a, c);
      rows[i + 1] = shuffle<zip<1, 4>>(a, c);
      rows[i + 2] = shuffle<zip<0, 4>>(b, d);
      rows[i + 3] = shuffle<zip<1, 4>>(b, d);
    }
  }
  transpose_blocks<4>(rows);
}

// The lanes from `count` on become zero.
HK_INLINE Floats first_lanes(Floats value, int64_t count) {
  if (__builtin_expect(count >= kLanes, true)) return value;
  float lanes[kLanes];
  store(lanes, value);
  return load(lanes, count);
}
