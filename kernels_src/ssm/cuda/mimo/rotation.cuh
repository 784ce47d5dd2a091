// From b and c to k and q: the bias and the rotation.
#pragma once

#include "rows.cuh"

namespace hk::ssm::mimo {

// Eight angles' columns of one row.
struct Pairs {
  Floats first, second;

  // From the order in memory to the order in tiles, for adjacent pairing.
  __device__ __forceinline__ Pairs separated() const {
    const auto column = [&](int n) { return n < kVectorSize ? first[n] : second[n - kVectorSize]; };
    return {each([&](int j) { return column(2 * j); }), each([&](int j) { return column(2 * j + 1); })};
  }

  __device__ __forceinline__ Pairs interleaved() const {
    const auto column = [&](int n) { return n % 2 ? second[n / 2] : first[n / 2]; };
    return {each(column), each([&](int j) { return column(j + kVectorSize); })};
  }
};

template <class T>
__device__ __forceinline__ Pairs read_pairs(Tile<kStates>& tile, int i) {
  return {widen<T>(tile.vector(own_row(i), own_col())), widen<T>(tile.vector(own_row(i), own_col() + 64))};
}

// The thread's angles. Loads start at construction.
class Rotation {
 public:
  __device__ __forceinline__ explicit Rotation(const Chunk& chunk) : chunk_(chunk) {
    for_own_rows([&](int i) { angles_[i] = wanted(chunk, i) ? load_floats(source(chunk, i)) : Floats{}; });
  }

  static __device__ __forceinline__ void announce(const Chunk& chunk) {
    for_own_rows([&](int i) {
      if (wanted(chunk, i)) prefetch(source(chunk, i));
    });
  }

  // Rows are visited in order.
  __device__ __forceinline__ void move_to(int i) {
    if (!chunk_.begins_token(i) || chunk_.problem.angles == 0) return;
#pragma unroll
    for (int j = 0; j < kVectorSize; ++j) __sincosf(angles_[i][j], &sin_[j], &cos_[j]);
  }

  template <int kDirection = 1>
  __device__ __forceinline__ void turn(Pairs& pairs) const {
    if (!chunk_.has_angles()) return;
    const auto& [e, f] = pairs;
    pairs = {each([&](int j) { return e[j] * cos_[j] - kDirection * f[j] * sin_[j]; }),
             each([&](int j) { return f[j] * cos_[j] + kDirection * e[j] * sin_[j]; })};
  }

 private:
  static __device__ __forceinline__ bool wanted(const Chunk& chunk, int i) {
    return chunk.begins_token(i) && chunk.has_angles() && chunk.has_token(i);
  }

  static __device__ __forceinline__ const float* source(const Chunk& chunk, int i) {
    return chunk.problem.phases + chunk.dense(chunk.token(i)) * chunk.problem.angles + own_col();
  }

  const Chunk& chunk_;
  Floats angles_[kOwnRows], cos_ = {}, sin_ = {};
};

// Makes one row of q or k from a copy of c or b, which may be the same tile.
template <class T>
__device__ __forceinline__ void prepare_row(Tile<kStates>& tile, Tile<kStates>& copy, const float* bias,
                                            const Rotation& rotation, const Chunk& chunk, int i) {
  const Problem& problem = chunk.problem;
  Pairs pairs = read_pairs<T>(copy, i);
  if (bias && chunk.has_states()) {
    const float* row =
        bias + int64_t(chunk.head * problem.rank + min(chunk.rank(i), problem.rank - 1)) * problem.states;
    add_scaled(pairs.first, 1, load_floats(row + chunk.state_col(0)));
    add_scaled(pairs.second, 1, load_floats(row + chunk.state_col(1)));
  }
  const auto put = [&](Pairs ordered) {
    rotation.turn(ordered);
    tile.vector(own_row(i), own_col()) = narrow<T>(ordered.first);
    tile.vector(own_row(i), own_col() + 64) = narrow<T>(ordered.second);
  };
  chunk.adjacent ? put(pairs.separated()) : put(pairs);
}

}  // namespace hk::ssm::mimo
