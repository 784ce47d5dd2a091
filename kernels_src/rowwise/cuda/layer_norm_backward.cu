// The gradients of the weight and the bias are summed in two stages, without atomics: over some rows each into
// parts[count, 2, width], and then over the parts. Rows that the fused kernel can't take are read a second time for it.
#include "layer_norm_fused.cuh"
#include "sum_parts.cuh"

namespace hk::rowwise {
namespace {

constexpr int kWarps = 8;

template <class Pack, class T = typename Pack::Element>
__global__ void __launch_bounds__(kMaxThreads, 1)
    input_grad_kernel(LayerNorm norm, Teams teams, const T* grad_out, T* grad_x) {
  Team team(teams);
  const int64_t row = team.row;
  const unsigned width = norm.rows.width;
  const T *x = static_cast<const T*>(norm.x) + row * width, *weight = static_cast<const T*>(norm.weight);
  Walk<Pack, kHeldPacks / 2> walk(team, row < norm.rows.count ? width : 0);
  Pack held[kHeldPacks / 2], given[kHeldPacks / 2];
  grad_out += row * width, grad_x += row * width;
  follow_previous_kernel();

  const Moments moments = row < norm.rows.count ? norm.moments[row] : Moments{};
  const auto normal = [&](int k, int i) { return (held[k][i] - moments.mean) * moments.scale; };
  const auto gain_at = [&](int column) { return weight ? Pack::reused(at(weight, column)) : Pack::ones(); };
  float2 sums = {};
  do {
    walk.load(held, x);
    walk.load(given, grad_out);
    walk.for_each_pack([&](int k, int column) {
      const Pack gain = gain_at(column);
      repeat<Pack::kSize>([&](int i) {
        const float grad = given[k][i] * gain[i];
        sums = {sums.x + grad, fmaf(grad, normal(k, i), sums.y)};
      });
    });
  } while (walk.forward());

  const InputGrad input_grad(moments, team.sum(sums), __fdividef(1, width));
  while (true) {
    walk.for_each_pack([&](int k, int column) {
      const Pack gain = gain_at(column);
      Pack::store(at(grad_x, column), [&](int i) { return input_grad(given[k][i] * gain[i], normal(k, i)); });
    });
    if (!walk.back()) break;
    walk.load(held, x);
    walk.load(given, grad_out);
  }
}

// A thread sums one pack of columns over the rows of one part.
template <class Pack, class T = typename Pack::Element>
__global__ void __launch_bounds__(kWarps* kWarpSize, 4)
    column_sums_kernel(LayerNorm norm, const T* grad_out, int part_count, float* parts) {
  const int64_t width = norm.rows.width, first = (int64_t(blockIdx.x) * blockDim.x + threadIdx.x) * Pack::kSize;
  const int64_t part = first / width, column = first - part * width;
  follow_previous_kernel();
  if (part >= part_count) return;

  float weight_sums[Pack::kSize] = {}, bias_sums[Pack::kSize] = {};
#pragma unroll 4
  for (int64_t row = part; row < norm.rows.count; row += part_count) {
    const Pack x = Pack::once(static_cast<const T*>(norm.x) + row * width + column);
    const Pack given = Pack::once(grad_out + row * width + column);
    const Moments moments = norm.moments[row];
    repeat<Pack::kSize>([&](int i) {
      weight_sums[i] = fmaf(given[i], (x[i] - moments.mean) * moments.scale, weight_sums[i]);
      bias_sums[i] += given[i];
    });
  }
  repeat<Pack::kSize>([&](int i) {
    parts[part * 2 * width + column + i] = weight_sums[i];
    parts[(part * 2 + 1) * width + column + i] = bias_sums[i];
  });
}

template <class Pack, class T>
Parts in_two_passes(const Launcher& launch, const LayerNorm& norm, const T* grad_out, const LayerNormGrads& grads) {
  constexpr int64_t kLeastRows = 16, kMostParts = 1024;
  const int64_t packs = norm.rows.width / Pack::kSize;
  const Teams teams(team_size(packs, kHeldPacks / 2));
  launch(input_grad_kernel<Pack>, teams.one_for_each(norm.rows), norm, teams, grad_out, static_cast<T*>(grads.x));
  if (!grads.weight) return {};
  const int64_t to_fill_the_gpu = ceil_div(int64_t{2 * kMaxThreads} * launch.multiprocessors, packs);
  const int count = std::min({to_fill_the_gpu, ceil_div(norm.rows.count, kLeastRows), kMostParts});
  float* parts = launch.context.scratch<float>(count * 2 * norm.rows.width);
  launch(column_sums_kernel<Pack>, {ceil_div(count * packs, kWarps * kWarpSize), kWarps * kWarpSize}, norm, grad_out,
         count, parts);
  return {parts, count};
}

template <class T>
Parts first_stage(const Launcher& launch, const LayerNorm& norm, const T* grad_out, const LayerNormGrads& grads) {
  const auto plan = grads.weight ? fused::plan_for<T>(launch, norm.rows) : std::nullopt;
  if (!plan) {
    const bool aligned = norm.rows.width % Vector<T>::kSize == 0;
    return (aligned ? in_two_passes<Vector<T>, T> : in_two_passes<Scalar<T>, T>)(launch, norm, grad_out, grads);
  }
  float* parts = launch.context.scratch<float>(plan->parts * 2 * norm.rows.width);
  launch(fused::kernel<T>, fused::grid_of<T>(*plan), norm, *plan, grad_out, static_cast<T*>(grads.x), parts);
  return {parts, plan->parts};
}

}  // namespace

void layer_norm_backward(Context& context, const LayerNorm& norm, const void* grad_out, const LayerNormGrads& grads) {
  const Launcher launch(context);
  with_type(norm.rows.dtype, [&]<class T>(T) {
    const Parts parts = first_stage(launch, norm, static_cast<const T*>(grad_out), grads);
    if (grads.weight) sum_parts(launch, parts, norm.rows.width, norm.rows.dtype, grads.weight, grads.bias);
  });
}

}  // namespace hk::rowwise
