// All gradients of an RMS norm in one read of its operands. The scale is computed again, so the forward pass saves
// none.
//
// A thread keeps the same columns for many rows, and sums their weight gradients in registers. Each block then writes
// one part of that gradient, for sum_parts.
#include "rms_norm.cuh"
#include "sum_parts.cuh"

namespace hk::rowwise {
namespace {

constexpr int kSharingThreads = 512;

// How many packs of each operand a thread holds. With a gate's arithmetic, two would spill.
__host__ __device__ constexpr int packs_for(Form form) { return form == Form::kPlain ? 2 : 1; }

// Adds up the sums of a block's teams, through shared memory.
template <class Pack, int kPacks>
__device__ __forceinline__ void write_part(const Widened<Pack> (&sums)[kPacks], const Team& team, int teams, int width,
                                           float* part) {
  extern __shared__ float shared[];  // [teams, width]
  Walk<Pack, kPacks>(team, width).for_each_pack([&](int k, int column) {
    repeat<Pack::kSize>([&](int i) { shared[team.index * width + column + i] = sums[k][i]; });
  });
  __syncthreads();
  for (int column = threadIdx.x; column < width; column += blockDim.x) {
    float sum = 0;
    for (int other = 0; other < teams; ++other) sum += shared[other * width + column];
    part[column] = sum;
  }
}

// With v the value that is normalised and g the gradient of v * scale, the gradient of v is
// scale * (g - v * scale^2 * mean(g * v)). `other` is the gate, or the gradient of the residual's sum.
template <class Pack, Form kForm, class T = typename Pack::Element>
__global__ void __launch_bounds__(kMaxThreads, 1)
    backward_kernel(RmsNorm norm, Teams teams, int width, Strided grad_out, Strided other, RmsNormGrads grads,
                    float* parts) {
  constexpr int kPacks = packs_for(kForm);
  Team team(teams);
  const unsigned groups = norm.groups, part = blockIdx.x / groups;
  const int first = blockIdx.x % groups * width;
  const bool is_wide = width > team.threads * kPacks * Pack::kSize;  // its sums then gather in the part itself
  Widened<Pack> weight_sums[kPacks] = {};
  if (parts) parts += part * norm.rows.width + first;
  follow_previous_kernel();

  for (int64_t base = int64_t(part) * teams.count; base < norm.rows.count; base += gridDim.x / groups * teams.count) {
    const int64_t row = base + team.index, start = row * norm.rows.width + first;
    Walk<Pack, kPacks> walk(team, row < norm.rows.count ? width : 0);
    const unsigned step = gridDim.x / groups * teams.count;
    if (kPacks == 1 && !is_wide && row + step < norm.rows.count) {  // With few loads under way, L2 works ahead.
      walk.prefetch(row_of<T>(norm.x, row + step) + first);
      walk.prefetch(row_of<T>(grad_out, row + step) + first);
      if (other.data) walk.prefetch(row_of<T>(other, row + step) + first);
    }
    Pack held[kPacks] = {}, given[kPacks] = {}, others[kPacks] = {};
    const auto load = [&] {
      walk.load(held, row_of<T>(norm.x, row) + first);
      walk.load(given, row_of<T>(grad_out, row) + first);
      if (other.data) walk.load(others, row_of<T>(other, row) + first);
    };

    float2 sums = {};
    do {
      load();
      float2 batch = {};
      walk.for_each_pack([&](int k, int column) {
        const Widened<Pack> gains = gains_at<Pack>(norm.gains, first + column);
        repeat<Pack::kSize>([&](int i) {
          const float open = kForm == Form::kPlain ? 1 : opening(norm, others[k][i]).value;
          const float value = kForm == Form::kGatedBefore ? held[k][i] * open : held[k][i];
          batch = {fmaf(value, value, batch.x), fmaf(given[k][i] * gains[i], held[k][i] * open, batch.y)};
        });
      });
      sums = {sums.x + batch.x, sums.y + batch.y};
    } while (walk.forward());
    sums = team.sum(sums);
    repeat<kPacks>([&](int k) { held[k].repack(), given[k].repack(), others[k].repack(); });
    const float scale = rsqrtf(__fdividef(sums.x, width) + norm.eps), slope = __fdividef(sums.y, width) * scale;

    while (true) {
      walk.for_each_pack([&](int k, int column) {
        const Widened<Pack> gains = gains_at<Pack>(norm.gains, first + column);
        Widened<Pack> grad_x, grad_gate;
        repeat<Pack::kSize>([&](int i) {
          const Sloped open = kForm == Form::kPlain ? Sloped{1, 0} : opening(norm, others[k][i]);
          const float before = kForm == Form::kGatedBefore ? open.value : 1;
          const float grad = kForm == Form::kGatedAfter ? given[k][i] * open.value : given[k][i];
          const float normal = held[k][i] * before * scale, grad_value = scale * fmaf(-normal, slope, grad * gains[i]);
          weight_sums[k][i] = fmaf(grad, normal, weight_sums[k][i]);
          grad_x[i] = kForm == Form::kPlain ? grad_value + others[k][i] : grad_value * before;
          grad_gate[i] =
              open.slope * (kForm == Form::kGatedBefore ? grad_value * held[k][i] : given[k][i] * gains[i] * normal);
        });
        Pack::store(static_cast<T*>(grads.x) + start + column, [&](int i) { return grad_x[i]; });
        if (kForm != Form::kPlain) {
          Pack::store(static_cast<T*>(grads.gate) + start + column, [&](int i) { return grad_gate[i]; });
        }
        if (is_wide && parts) {
          repeat<Pack::kSize>([&](int i) { parts[column + i] += weight_sums[k][i], weight_sums[k][i] = 0; });
        }
      });
      if (!walk.back()) break;
      load();
    }
  }
  if (parts && !is_wide) write_part<Pack>(weight_sums, team, teams.count, width, parts);
}

template <class Pack>
void differentiate(const Launcher& launch, const RmsNorm& norm, Strided grad_out, Strided other,
                   const RmsNormGrads& grads) {
  const Form form = form_of(norm);
  const auto kernel = form == Form::kPlain         ? backward_kernel<Pack, Form::kPlain>
                      : form == Form::kGatedBefore ? backward_kernel<Pack, Form::kGatedBefore>
                                                   : backward_kernel<Pack, Form::kGatedAfter>;
  const int width = norm.rows.width / norm.groups, packs = packs_for(form);
  const int threads = team_size(width / Pack::kSize, packs);
  if (!grads.weight) {
    const Teams teams(threads);
    const int64_t blocks = std::min(ceil_div(norm.rows.count, teams.count), kMaxWidth / norm.groups / teams.count + 1);
    return launch(kernel, {blocks * norm.groups, teams.block_threads()}, norm, teams, width, grad_out, other, grads,
                  nullptr);
  }
  const Teams teams(threads, std::max(1, kSharingThreads / threads));
  const int64_t resident = launch.multiprocessors * (kMaxThreads / teams.block_threads());
  const int count = std::clamp<int64_t>(resident / norm.groups, 1, ceil_div(norm.rows.count, teams.count));
  const Parts parts{launch.context.scratch<float>(count * norm.rows.width), count};
  const bool is_wide = width > threads * packs * Pack::kSize;
  if (is_wide) launch.clear(parts.data, count * norm.rows.width);
  const int shared_bytes = is_wide ? 0 : teams.count * width * sizeof(float);
  launch(kernel, {count * norm.groups, teams.block_threads(), shared_bytes}, norm, teams, width, grad_out, other, grads,
         parts.data);
  sum_parts(launch, parts, norm.rows.width, norm.gains.dtype, grads.weight);
}

}  // namespace

void rms_norm_backward(Context& context, const RmsNorm& norm, Strided grad_out, Strided grad_sum,
                       const RmsNormGrads& grads) {
  const Launcher launch(context);
  const Strided other = norm.gating == NormGate::kNone ? grad_sum : norm.gate;
  const bool aligned = are_aligned(norm.rows.dtype, norm.rows.width / norm.groups, {norm.x, grad_out, other});
  with_pack(norm.rows.dtype, aligned,
            [&]<class Pack>(Pack) { differentiate<Pack>(launch, norm, grad_out, other, grads); });
}

}  // namespace hk::rowwise
