// A thread takes two packs, which hold as many pairs as a pack has elements, at the same place in several heads of one
// token. So it reads that token's angles once for all of them.
#include <bit>

#include "strided.cuh"

namespace hk::rowwise {
namespace {

constexpr int kThreads = 128, kHeads = 4;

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

// `lanes` threads share a head. For a norm that is a power of two within a warp, and the spare ones only help to sum.
template <class Pack, bool kNormalize, bool kBothSplit, class T = typename Pack::Element>
__global__ void __launch_bounds__(kThreads) rope_kernel(const __grid_constant__ Rope rope, int lanes) {
  const int q_jobs = ceil_div(int(rope.q.count), kHeads), jobs = q_jobs + ceil_div(int(rope.k.count), kHeads);
  const int64_t thread = int64_t(blockIdx.x) * kThreads + threadIdx.x, row = thread / (lanes * jobs);
  const int64_t sequence = row / rope.tokens, token = row - sequence * rope.tokens;
  const int in_row = thread - row * (lanes * jobs), job = in_row / lanes, unit = in_row % lanes;
  const Heads& heads = job < q_jobs ? rope.q : rope.k;
  const int first_head = (job < q_jobs ? job : job - q_jobs) * kHeads, pairs = rope.rotary_dim / 2;
  const int count = sequence < rope.batch && 2 * unit * Pack::kSize < rope.head_dim ? heads.count - first_head : 0;

  const bool turned = kBothSplit || unit * Pack::kSize < pairs;
  const Place<Pack> from(unit, pairs,
                         kBothSplit || (turned && (rope.transposed ? rope.split_output : rope.split_input)));
  const Place<Pack> to(unit, pairs, kBothSplit || (turned && (rope.transposed ? rope.split_input : rope.split_output)));
  const T* source = static_cast<const T*>(heads.data) + sequence * heads.batch_stride + token * heads.token_stride;
  T* target = static_cast<T*>(heads.out) + (row * heads.count + first_head) * rope.head_dim;
  follow_previous_kernel();

  Pack held[kHeads][2] = {};
  repeat<kHeads>([&](int h) {
    const T* head = source + (first_head + h) * heads.head_stride;
    if (h < count) held[h][0] = Pack::once(head + from.first), held[h][1] = Pack::once(head + from.second);
  });
  // The pair becomes (a * cos.a - b * sin.a, b * cos.b + a * sin.b).
  Pairs<Pack> cos = {}, sin = {}, gains = {};
  if (turned && count > 0) {
    const int64_t start = sequence * rope.table_batch_stride + token * rope.table_width;
    cos = table_at<Pack>(rope, rope.cos, start, unit), sin = table_at<Pack>(rope, rope.sin, start, unit);
    repeat<Pack::kSize>([&](int i) {
      const float a = sin.a[i], b = sin.b[i];
      sin.a[i] = rope.transposed ? -b : a, sin.b[i] = rope.transposed ? -a : b;
    });
  }
  if (kNormalize && count > 0) {
    gains = gains.of(gains_at<Pack>(heads.gains, from.first), gains_at<Pack>(heads.gains, from.second), from.split);
  }

  repeat<kHeads>([&](int h) {
    Pairs<Pack> x = Pairs<Pack>::of(held[h][0], held[h][1], from.split);
    if constexpr (kNormalize) {
      float squares = 0;
      repeat<Pack::kSize>([&](int i) { squares = fmaf(x.a[i], x.a[i], fmaf(x.b[i], x.b[i], squares)); });
      for (int distance = lanes / 2; distance > 0; distance /= 2)
        squares += __shfl_xor_sync(kAllLanes, squares, distance);
      const float scale = rsqrtf(__fdividef(squares, int(rope.head_dim)) + rope.eps);
      repeat<Pack::kSize>([&](int i) { x.a[i] *= scale * gains.a[i], x.b[i] *= scale * gains.b[i]; });
    }
    if (turned) {
      repeat<Pack::kSize>([&](int i) {
        const float a = x.a[i], b = x.b[i];
        x.a[i] = fmaf(a, cos.a[i], -b * sin.a[i]), x.b[i] = fmaf(b, cos.b[i], a * sin.b[i]);
      });
    }
    if (h < count) x.store(target + h * rope.head_dim, to);
  });
}

}  // namespace

void rope(Context& context, const Rope& rope) {
  const Launcher launch(context);
  const int64_t jobs = ceil_div(rope.q.count, kHeads) + ceil_div(rope.k.count, kHeads);
  with_pack(rope.dtype, rope.is_aligned(), [&]<class Pack>(Pack) {
    const unsigned units = rope.head_dim / (2 * Pack::kSize), lanes = rope.normalize ? std::bit_ceil(units) : units;
    auto* kernel = rope_kernel<Pack, false, false>;
    if constexpr (Pack::kSize > 1) {
      // The usual form needs no choice of layouts, which would take most of its instructions.
      const bool usual = rope.split_input && rope.split_output && rope.rotary_dim == rope.head_dim;
      if (usual) kernel = rope_kernel<Pack, false, true>;
      if (rope.normalize) kernel = usual ? rope_kernel<Pack, true, true> : rope_kernel<Pack, true, false>;
    }
    launch(kernel, {ceil_div(rope.batch * rope.tokens * jobs * lanes, kThreads), kThreads}, rope, int(lanes));
  });
}

}  // namespace hk::rowwise
