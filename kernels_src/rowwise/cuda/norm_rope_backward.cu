// The gradients of RoPE and of the norm before it, in one pass. A thread keeps its place in the head for many tokens,
// and sums that place's weight gradients in registers. Each block then writes one part of them, for sum_parts.
#include <bit>

#include "rope.cuh"
#include "sum_parts.cuh"

namespace hk::rowwise {
namespace {

constexpr int kThreads = 128, kHeads = 2, kBlocksPerMultiprocessor = 4;

template <class Pack>
__device__ __forceinline__ void write_part(const Pairs<Pack>& sums, const Place<Pack>& place, bool has_place, int lanes,
                                           int head_dim, float* part) {
  constexpr int kSize = Pack::kSize;
  __shared__ float shared[kThreads * 2 * kSize];
  float* own = shared + threadIdx.x / lanes * head_dim;
  if (has_place) {
    repeat<kSize>([&](int i) {
      own[place.first + (place.split ? i : 2 * i)] = sums.a[i];
      own[place.split ? place.second + i : place.first + 2 * i + 1] = sums.b[i];
    });
  }
  __syncthreads();
  for (int column = threadIdx.x; column < head_dim; column += kThreads) {
    float sum = 0;
    for (int team = 0; team < kThreads / lanes; ++team) sum += shared[team * head_dim + column];
    part[column] = sum;
  }
}

template <class Pack, bool kBothSplit, class T = typename Pack::Element>
__global__ void __launch_bounds__(kThreads, kBlocksPerMultiprocessor)
    backward_kernel(const __grid_constant__ Rope rope, const __grid_constant__ Heads heads, int lanes, float* parts) {
  const int unit = threadIdx.x % lanes, teams = kThreads / lanes, pairs = rope.rotary_dim / 2, head_dim = rope.head_dim;
  const int jobs = ceil_div(int(heads.count), kHeads);
  const bool has_place = 2 * unit * Pack::kSize < head_dim, turned = kBothSplit || unit * Pack::kSize < pairs;
  const Place<Pack> from(unit, pairs, kBothSplit || (turned && rope.split_output));
  const Place<Pack> to(unit, pairs, kBothSplit || (turned && rope.split_input));
  follow_previous_kernel();

  Pairs<Pack> weight_sums = {};
  // The row and the job advance by steps that were divided once.
  const int stride = gridDim.x * teams, first = blockIdx.x * teams + threadIdx.x / lanes;
  const int row_step = stride / jobs, job_step = stride % jobs;
  int64_t row = first / jobs;
  int job = first % jobs;
  for (int64_t base = blockIdx.x * teams; base < rope.batch * rope.tokens * jobs; base += stride) {
    const int64_t sequence = row < rope.tokens ? 0 : row / rope.tokens, token = row - sequence * rope.tokens;
    const int count = sequence < rope.batch && has_place ? heads.count - job * kHeads : 0;
    const int64_t start = (row * heads.count + job * kHeads) * head_dim;
    const T* source = static_cast<const T*>(heads.data) + sequence * heads.batch_stride + token * heads.token_stride;

    Pack given[kHeads][2] = {}, held[kHeads][2] = {};
    repeat<kHeads>([&](int h) {
      if (h >= count) return;
      const T* grad = source + (job * kHeads + h) * heads.head_stride;
      const T* x = static_cast<const T*>(heads.norm_input) + start + h * head_dim;
      given[h][0] = Pack::once(grad + from.first), given[h][1] = Pack::once(grad + from.second);
      held[h][0] = Pack::once(x + to.first), held[h][1] = Pack::once(x + to.second);
    });
    Turn<Pack> turn;
    if (turned && count > 0) turn.load(rope, sequence, token, unit);
    Pairs<Pack> grads[kHeads], gains = {};
    repeat<kHeads>([&](int h) {
      grads[h] = Pairs<Pack>::of(given[h][0], given[h][1], from.split);
      if (turned) turn.apply(grads[h]);
    });
    if (count > 0)
      gains = gains.of(gains_at<Pack>(heads.gains, to.first), gains_at<Pack>(heads.gains, to.second), to.split);

    repeat<kHeads>([&](int h) {
      Pairs<Pack> x = Pairs<Pack>::of(held[h][0], held[h][1], to.split), &grad = grads[h];
      const float squares = mean_product(x, x, lanes, head_dim), scale = h < count ? rsqrtf(squares + rope.eps) : 0;
      repeat<Pack::kSize>([&](int i) {
        x.a[i] *= scale, x.b[i] *= scale;
        if (h < count) weight_sums.a[i] += grad.a[i] * x.a[i], weight_sums.b[i] += grad.b[i] * x.b[i];
        grad.a[i] *= gains.a[i], grad.b[i] *= gains.b[i];
      });
      const float slope = mean_product(grad, x, lanes, head_dim);
      repeat<Pack::kSize>([&](int i) {
        grad.a[i] = scale * fmaf(-x.a[i], slope, grad.a[i]), grad.b[i] = scale * fmaf(-x.b[i], slope, grad.b[i]);
      });
      if (h < count) grad.store(static_cast<T*>(heads.out) + start + h * head_dim, to);
    });
    row += row_step, job += job_step;
    if (job >= jobs) ++row, job -= jobs;
  }
  if (parts) write_part(weight_sums, to, has_place, lanes, head_dim, parts + blockIdx.x * head_dim);
}

}  // namespace

void norm_rope_backward(Context& context, const Rope& rope) {
  const Launcher launch(context);
  with_type(rope.dtype, [&]<class T>(T) {
    using Pack = Vector<T>;
    const int lanes = std::bit_ceil(unsigned(rope.head_dim / (2 * Pack::kSize)));
    for (const Heads& heads : {rope.q, rope.k}) {
      if (heads.count == 0) continue;
      const int64_t threads = rope.batch * rope.tokens * ceil_div(heads.count, kHeads) * lanes;
      const int blocks =
          std::min<int64_t>(ceil_div(threads, kThreads), kBlocksPerMultiprocessor * launch.multiprocessors);
      float* parts = heads.grad_weight ? context.scratch<float>(blocks * rope.head_dim) : nullptr;
      launch(is_usual(rope) ? backward_kernel<Pack, true> : backward_kernel<Pack, false>, {blocks, kThreads}, rope,
             heads, lanes, parts);
      if (parts) sum_parts(launch, {parts, blocks}, rope.head_dim, heads.gains.dtype, heads.grad_weight);
    }
  });
}

}  // namespace hk::rowwise
