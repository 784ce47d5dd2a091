// A thread takes two packs, which hold as many pairs as a pack has elements, at the same place in several heads of one
// token. So it reads that token's angles once for all of them.
#pragma once

#include "strided.cuh"

namespace hk::rowwise {

// Where a thread's two packs lie in a head. The features that are not turned count as adjacent pairs.
template <class Pack>
struct Place {
  bool split;
  int first, second;

  __device__ __forceinline__ Place(int unit, int pairs, bool split)
      : split(split), first(unit * Pack::kSize * (split ? 1 : 2)), second(first + (split ? pairs : Pack::kSize)) {}
};

template <class Pack>
struct Pairs {
  static constexpr int kSize = Pack::kSize;

  Widened<Pack> a, b;

  template <class Values>
  static __device__ __forceinline__ Pairs of(const Values& first, const Values& second, bool split) {
    const auto adjacent = [&](int i) { return i < kSize ? first[i % kSize] : second[i % kSize]; };
    Pairs pairs;
    repeat<kSize>([&](int i) {
      pairs.a[i] = split ? first[i] : adjacent(2 * i), pairs.b[i] = split ? second[i] : adjacent(2 * i + 1);
    });
    return pairs;
  }

  __device__ __forceinline__ void store(typename Pack::Element* head, const Place<Pack>& place) const {
    const auto adjacent = [&](int i) { return i % 2 ? b[i / 2] : a[i / 2]; };
    Pack::store(head + place.first, [&](int i) { return place.split ? a[i] : adjacent(i); });
    Pack::store(head + place.second, [&](int i) { return place.split ? b[i] : adjacent(kSize + i); });
  }
};

template <class Pack>
__device__ __forceinline__ Pairs<Pack> table_at(const Rope& rope, const void* table, int64_t start, int unit) {
  const auto load = [&](int column) { return load_widened<Pack>(table, rope.table_dtype, start + column); };
  if (rope.table_width < rope.rotary_dim) {
    const Widened<Pack> both = load(unit * Pack::kSize);
    return {both, both};
  }
  const Place<Pack> place(unit, rope.rotary_dim / 2, rope.split_output);
  return Pairs<Pack>::of(load(place.first), load(place.second), place.split);
}

// A pair becomes (a * cos.a - b * sin.a, b * cos.b + a * sin.b).
template <class Pack>
struct Turn {
  Pairs<Pack> cos = {}, sin = {};

  __device__ __forceinline__ void load(const Rope& rope, int64_t sequence, int64_t token, int unit) {
    const int64_t start = sequence * rope.table_batch_stride + token * rope.table_width;
    cos = table_at<Pack>(rope, rope.cos, start, unit), sin = table_at<Pack>(rope, rope.sin, start, unit);
    repeat<Pack::kSize>([&](int i) {
      const float a = sin.a[i], b = sin.b[i];
      sin.a[i] = rope.transposed ? -b : a, sin.b[i] = rope.transposed ? -a : b;
    });
  }

  __device__ __forceinline__ void apply(Pairs<Pack>& x) const {
    repeat<Pack::kSize>([&](int i) {
      const float a = x.a[i], b = x.b[i];
      x.a[i] = fmaf(a, cos.a[i], -b * sin.a[i]), x.b[i] = fmaf(b, cos.b[i], a * sin.b[i]);
    });
  }
};

// The mean over a head of x * y. Its `lanes` threads are a power of two within a warp.
template <class Pack>
__device__ __forceinline__ float mean_product(const Pairs<Pack>& x, const Pairs<Pack>& y, int lanes, int head_dim) {
  float sum = 0;
  repeat<Pack::kSize>([&](int i) { sum = fmaf(x.a[i], y.a[i], fmaf(x.b[i], y.b[i], sum)); });
  for (int distance = lanes / 2; distance > 0; distance /= 2) sum += __shfl_xor_sync(kAllLanes, sum, distance);
  return __fdividef(sum, head_dim);
}

// The usual form needs no choice of layouts, which would take most of its instructions.
inline bool is_usual(const Rope& rope) {
  return rope.split_input && rope.split_output && rope.rotary_dim == rope.head_dim;
}

}  // namespace hk::rowwise
