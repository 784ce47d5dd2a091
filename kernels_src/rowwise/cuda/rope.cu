// RoPE, and the norm before it. rope.cuh says how threads share the work.
#include <bit>

#include "rope.cuh"

namespace hk::rowwise {
namespace {

constexpr int kThreads = 128, kHeads = 4;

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
  Turn<Pack> turn;
  if (turned && count > 0) turn.load(rope, sequence, token, unit);
  Pairs<Pack> gains = {};
  if (kNormalize && count > 0) {
    gains = gains.of(gains_at<Pack>(heads.gains, from.first), gains_at<Pack>(heads.gains, from.second), from.split);
  }

  repeat<kHeads>([&](int h) {
    Pairs<Pack> x = Pairs<Pack>::of(held[h][0], held[h][1], from.split);
    if constexpr (kNormalize) {
      const float scale = rsqrtf(mean_product(x, x, lanes, rope.head_dim) + rope.eps);
      repeat<Pack::kSize>([&](int i) { x.a[i] *= scale * gains.a[i], x.b[i] *= scale * gains.b[i]; });
    }
    if (turned) turn.apply(x);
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
      const bool usual = is_usual(rope);
      if (usual) kernel = rope_kernel<Pack, false, true>;
      if (rope.normalize) kernel = usual ? rope_kernel<Pack, true, true> : rope_kernel<Pack, true, false>;
    }
    launch(kernel, {ceil_div(rope.batch * rope.tokens * jobs * lanes, kThreads), kThreads}, rope, int(lanes));
  });
}

}  // namespace hk::rowwise
