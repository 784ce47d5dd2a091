#include "team.cuh"

namespace hk::rowwise {
namespace {

// Deviations are taken from the first batch's mean, and their own mean corrects it. So a large offset cancels before
// anything is squared, and a constant row comes out as exactly zero.
template <class Pack, class T = typename Pack::Element>
__global__ void __launch_bounds__(kMaxThreads, 1)
    layer_norm_kernel(LayerNorm norm, Teams teams, const T* bias, float eps, T* out) {
  Team team(teams);
  const int64_t row = team.row;
  const unsigned width = norm.rows.width;
  const T *x = static_cast<const T*>(norm.x) + row * width, *weight = static_cast<const T*>(norm.weight);
  Walk<Pack, kHeldPacks> walk(team, row < norm.rows.count ? width : 0);
  Pack held[kHeldPacks];
  out += row * width;
  follow_previous_kernel();

  walk.warm_up(weight);
  walk.warm_up(bias);
  walk.load(held, x);
  float first_sum = 0;
  walk.for_each_element([&](int k, int i) { first_sum += held[k][i]; });
  const float center = __fdividef(team.sum(first_sum), fminf(width, walk.batch_width()));

  float2 sums = {};
  while (true) {
    float2 batch = {};
    walk.for_each_element([&](int k, int i) {
      const float deviation = held[k][i] - center;
      batch = {batch.x + deviation, fmaf(deviation, deviation, batch.y)};
    });
    sums = {sums.x + batch.x, sums.y + batch.y};
    if (!walk.forward()) break;
    walk.load(held, x);
  }
  sums = team.sum(sums);
  const float shift = __fdividef(sums.x, width), variance = at_least(__fdividef(sums.y, width) - shift * shift, 0);
  const Moments moments{center + shift, rsqrtf(variance + eps)};
  if (norm.moments && team.lane == 0 && row < norm.rows.count) norm.moments[row] = moments;

  while (true) {
    walk.for_each_pack([&](int k, int column) {
      const Pack gain = weight ? Pack::reused(at(weight, column)) : Pack::ones();
      const Pack offset = bias ? Pack::reused(at(bias, column)) : Pack{};
      Pack::store(at(out, column),
                  [&](int i) { return fmaf((held[k][i] - moments.mean) * moments.scale, gain[i], offset[i]); });
    });
    if (!walk.back()) break;
    walk.load(held, x);
  }
}

}  // namespace

void layer_norm(Context& context, const LayerNorm& norm, const void* bias, float eps, void* out) {
  const Launcher launch(context);
  with_type(norm.rows.dtype, [&]<class T>(T) {
    const bool aligned = norm.rows.width % Vector<T>::kSize == 0;
    const Teams teams(team_size(norm.rows.width / (aligned ? Vector<T>::kSize : 1), kHeldPacks));
    launch(aligned ? layer_norm_kernel<Vector<T>> : layer_norm_kernel<Scalar<T>>, teams.one_for_each(norm.rows), norm,
           teams, static_cast<const T*>(bias), eps, static_cast<T*>(out));
  });
}

}  // namespace hk::rowwise
