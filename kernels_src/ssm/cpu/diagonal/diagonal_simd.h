// The SIMD source of diagonal.cpp. A complex value takes two adjacent lanes.

constexpr int other_part(int lane) { return lane ^ 1; }
constexpr int real_part(int lane) { return lane & ~1; }
constexpr int imaginary_part(int lane) { return lane | 1; }
constexpr int alternately(int lane) { return lane + lane % 2 * kLanes; }

// Values to multiply by. Both lanes of a complex one hold its real part, and its imaginary part with a sign each.
template <bool kComplex>
struct Multiplier {
  Floats real, imag;

  HK_INLINE static Multiplier of(Floats values, bool conjugate) {
    if constexpr (!kComplex) return {values, Floats{}};
    const Floats imag = shuffle<imaginary_part>(values, values), crossed = shuffle<alternately>(-imag, imag);
    return {shuffle<real_part>(values, values), conjugate ? -crossed : crossed};
  }

  // this * x + y
  HK_INLINE Floats times(Floats x, Floats y) const {
    if constexpr (kComplex) y = fma(imag, shuffle<other_part>(x, x), y);
    return fma(real, x, y);
  }
};

// The strip starts `first` floats into a row.
template <bool kComplex>
void scan_strip(const DiagonalPass& pass, int64_t sequence, int64_t piece, int64_t first) {
  constexpr int kParts = kComplex ? 2 : 1, kMostVectors = kStripFloats / kLanes;
  const int64_t row = pass.width * kParts, count = std::min(row - first, kStripFloats);
  const int64_t column = sequence * row + first;
  const int vectors = ceil_div(count, kLanes);

  float powers[kStripFloats];
  const float* base = pass.a + sequence / pass.a_repeat * row + first;
  for (int64_t i = 0; i < count; i += kParts) {
    const Power power = power_of({base[i], kComplex ? base[i + 1] : 0}, pass.power);
    powers[i] = power.real;
    if constexpr (kComplex) powers[i + 1] = power.imag;
  }
  const float* start = piece == 0 && pass.initial ? pass.initial + column : nullptr;
  if (piece > 0 && pass.out) start = pass.carries + pass.carry_index(sequence, piece - 1) * kParts + first;
  Multiplier<kComplex> a[kMostVectors];
  Floats state[kMostVectors], grad_a[kMostVectors];
  for (int v = 0, i = 0; v < vectors; ++v, i += kLanes) {
    a[v] = Multiplier<kComplex>::of(load(powers + i, count - i), pass.conjugate);
    state[v] = start ? load(start + i, count - i) : Floats{};
    grad_a[v] = Floats{};
  }

  const int64_t end = std::min((piece + 1) * pass.piece_steps, pass.steps);
  const auto dense_index = [&](int64_t step) { return (sequence * pass.steps + pass.time_of(step)) * row + first; };
  for (int64_t step = piece * pass.piece_steps; step < end; ++step) {
    const float* drive = pass.drive + (sequence * pass.batch_stride + pass.time_of(step) * pass.step_stride) * kParts;
    float* out = pass.out ? pass.out + dense_index(step) : nullptr;
    const float* earlier = pass.backward.initial ? pass.backward.initial + column : nullptr;
    if (pass.is_backward() && step + 1 < pass.steps) earlier = pass.backward.states + dense_index(step + 1);
    for (int v = 0, i = 0; v < vectors; ++v, i += kLanes) {
      const Floats next = state[v] = a[v].times(state[v], load(drive + first + i, count - i));
      if (out) store(out + i, next, count - i);
      if (earlier) grad_a[v] = Multiplier<kComplex>::of(load(earlier + i, count - i), true).times(next, grad_a[v]);
    }
  }

  for (int v = 0, i = 0; v < vectors; ++v, i += kLanes) {
    if (!pass.out) store(pass.carries + pass.carry_index(sequence, piece) * kParts + first + i, state[v], count - i);
    if (!pass.is_backward()) continue;
    store(pass.backward.grad_a + piece * pass.batch * row + column + i, grad_a[v], count - i);
    if (end == pass.steps) store(pass.backward.grad_initial + column + i, a[v].times(state[v], Floats{}), count - i);
  }
}
