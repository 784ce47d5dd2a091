// Rows of any dtype, their pairs of columns, and angles.
#include "common/cpu/float16.h"
#include "common/cpu/padded_rows.h"
#include "common/cpu/vector_math.h"

// A view's row: `count` elements from `offset` on, `step` apart.
struct Source {
  const void* data;
  Dtype dtype;
  int64_t offset, step = 1;
};

inline Source row_of(const View& view, int axes, int64_t i, int64_t j = 0, int64_t k = 0) {
  const int64_t indices[3] = {i, j, k};
  int64_t offset = 0;
  for (int axis = 0; axis < axes; ++axis) offset += indices[axis] * view.strides[axis];
  return {view.data, view.dtype, offset, view.strides[axes]};
}

template <class T>
void read_elements(float* to, const T* from, int64_t step, int64_t count) {
  int64_t i = 0;
  if (step == 1) {
    for (; i + kLanes <= count; i += kLanes) store(to + i, load(from + i));
  }
  for (; i < count; i += kLanes) {
    T part[kLanes] = {};
    for (int64_t lane = 0; lane < kLanes && i + lane < count; ++lane) part[lane] = from[(i + lane) * step];
    store(to + i, load(part));
  }
  std::fill(to + i, to + padded(count), 0.f);
}

// Fills a padded row. An absent source reads as `absent`.
[[gnu::noinline]] inline void read_row(float* to, const Source& from, int64_t count, float absent = 0) {
  if (!from.data) {
    std::fill(std::fill_n(to, count, absent), to + padded(count), 0.f);
  } else {
    with_type(from.dtype,
              [&]<class T>(T) { read_elements(to, static_cast<const T*>(from.data) + from.offset, from.step, count); });
  }
}

inline float read_one(const Source& from) {
  float row[2 * kLine];
  read_row(row, from, 1);
  return row[0];
}

[[gnu::noinline]] inline void write_row(void* to, Dtype dtype, int64_t offset, const float* from, int64_t count) {
  with_type(dtype, [&]<class T>(T) { convert(static_cast<T*>(to) + offset, from, count); });
}

// From here on, lengths are whole vectors.
HK_INLINE void add_to(float* to, Floats value) { store(to, load(to) + value); }

HK_INLINE void add_row(float* to, const float* from, int64_t length, float scale = 1) {
  for (int64_t i = 0; i < length; i += kLanes) store(to + i, fma(splat(scale), load(from + i), load(to + i)));
}

inline bool all_finite(const float* row, int64_t length) {
  Words zeros = {};
  for (int64_t i = 0; i < length; i += kLanes) zeros |= Words(load(row + i) * 0);
  return sum(Floats(zeros)) == 0;
}

struct Pair {
  Floats e, f;
};

// The columns that the angles turn, a vector of angles at a time.
struct Pairs {
  int64_t angles, half;
  bool split;

  Pairs(const Sizes& sizes, Pairing pairing)
      : angles(sizes.angles), half(sizes.states / 2), split(pairing == Pairing::kSplit) {}

  Pair read(const float* row, int64_t j) const {
    const int64_t count = angles - j;
    if (split) return {load(row + j, count), load(row + half + j, count)};
    const Floats low = load(row + 2 * j, 2 * count), high = load(row + 2 * j + kLanes, 2 * count - kLanes);
    return {shuffle<unzip<0>>(low, high), shuffle<unzip<1>>(low, high)};
  }

  void write(float* row, int64_t j, Floats e, Floats f) const {
    const int64_t count = angles - j;
    if (split) {
      store(row + j, e, count);
      store(row + half + j, f, count);
    } else {
      store(row + 2 * j, shuffle<zip<0>>(e, f), 2 * count);
      store(row + 2 * j + kLanes, shuffle<zip<1>>(e, f), 2 * count - kLanes);
    }
  }

  // A direction of -1 turns back.
  [[gnu::noinline]] void turn(float* row, const float* cos, const float* sin, float direction = 1) const {
    for (int64_t j = 0; j < angles; j += kLanes) {
      const Pair pair = read(row, j);
      const Floats c = load(cos + j), s = direction * load(sin + j);
      write(row, j, pair.e * c - pair.f * s, pair.e * s + pair.f * c);
    }
  }

  // sums += scale * (g[e] * u[f] - g[f] * u[e])
  [[gnu::noinline]] void add_cross(float* sums, const float* g, const float* u, float scale) const {
    for (int64_t j = 0; j < angles; j += kLanes) {
      const Pair left = read(g, j), right = read(u, j);
      add_to(sums + j, scale * (left.e * right.f - left.f * right.e));
    }
  }
};

// Adding and subtracting it rounds a float to a whole number, whose low bits the sum also holds.
constexpr float kRounder = 0x1.8p23f;

// Of phases within a few turns of zero.
inline void cos_and_sin(float* cos, float* sin, const float* phases, int64_t angles) {
  constexpr float kQuarterHigh = 1.5703125f, kQuarterLow = 4.83826794897e-4f;  // their sum is pi / 2
  for (int64_t j = 0; j < angles; j += kLanes) {
    const Floats phase = load(phases + j, angles - j);
    const Floats shifted = fma(phase, splat(0.636619772f), splat(kRounder)), quarters = shifted - kRounder;
    const Floats x = phase - quarters * kQuarterHigh - quarters * kQuarterLow, square = x * x;
    const Floats s = x * polynomial(square, 1.f, -1.f / 6, 1.f / 120, -1.f / 5040, 1.f / 362880);
    const Floats c = polynomial(square, 1.f, -1.f / 2, 1.f / 24, -1.f / 720, 1.f / 40320);
    const Words quadrant = Words(shifted);
    store(cos + j, Floats(Words((quadrant & 1) != 0 ? s : c) ^ ((quadrant + 1) & 2) << 30));
    store(sin + j, Floats(Words((quadrant & 1) != 0 ? c : s) ^ (quadrant & 2) << 30));
  }
}

// Near zero a series, since 1 - exp(-2x) cancels there.
HK_INLINE Floats tanh(Floats x) {
  const Floats small = exp_of_negative(-2 * abs(x)), size = (1 - small) / (1 + small);
  const Floats series = x * polynomial(x * x, 1.f, -1.f / 3, 2.f / 15, -17.f / 315, 62.f / 2835);
  return abs(x) < 0.25f ? series : x < 0 ? -size : size;
}

constexpr double kPi = 3.14159265358979323846;

// The sum of a vector of phases, which must not drift over a long sequence.
class RunningPhase {
 public:
  explicit RunningPhase(Floats start) { total_ = __builtin_convertvector(start, Doubles); }

  // Adds a token's turn, and returns the phases in [0, 2 pi).
  Floats advance(Floats omega, float dt) {
    constexpr double kTurn = 2 * kPi, kWhole = 0x1.8p52;
    total_ += __builtin_convertvector(tanh(omega), Doubles) * (kPi * dt);
    total_ -= (total_ * (1 / kTurn) - 0.5 + kWhole - kWhole) * kTurn;
    const Floats phase = __builtin_convertvector(total_, Floats);
    return phase >= float(kTurn) ? Floats{} : at_least(phase, 0);
  }

 private:
  using Doubles = double __attribute__((vector_size(HK_SIMD_BITS / 4)));
  Doubles total_;
};
