#include "team.cuh"

namespace hk::rowwise {
namespace {

// A weight or a bias, which may be absent. A thread reads its packs one by one, and each read waits behind the rows
// that are on their way. So with kStaged, a block first copies the whole of it to shared memory, together with its
// rows.
template <class Pack, bool kStaged>
class Parameter {
 public:
  using T = typename Pack::Element;

  __device__ __forceinline__ Parameter(const T* values, T* stage, unsigned width) : values_(values), stage_(stage) {
    if constexpr (kStaged) {
#pragma unroll 1
      for (unsigned column = threadIdx.x * Pack::kSize; values && column < width; column += blockDim.x * Pack::kSize) {
        copy_cached_async(shared_address(stage + column), values + column);
      }
    }
  }

  __device__ __forceinline__ Pack at_or(int column, Pack absent) const {
    if (!values_) return absent;
    return kStaged ? *reinterpret_cast<const Pack*>(stage_ + column) : Pack::reused(at(values_, column));
  }

 private:
  const T *values_, *stage_;
};

// Deviations are taken from the first batch's mean, and their own mean corrects it. So a large offset cancels before
// anything is squared, and a constant row comes out as exactly zero.
template <class Pack, bool kStaged, class T = typename Pack::Element>
__global__ void __launch_bounds__(kMaxThreads, 1)
    layer_norm_kernel(LayerNorm norm, Teams teams, const T* bias, float eps, T* out) {
  extern __shared__ uint4 stages[];
  Team team(teams);
  const int64_t row = team.row;
  const unsigned width = norm.rows.width;
  const T* x = static_cast<const T*>(norm.x) + row * width;
  Walk<Pack, kHeldPacks> walk(team, row < norm.rows.count ? width : 0);
  Pack held[kHeldPacks];
  out += row * width;
  follow_previous_kernel();

  walk.load(held, x);
  const Parameter<Pack, kStaged> gains(static_cast<const T*>(norm.weight), reinterpret_cast<T*>(stages), width);
  const Parameter<Pack, kStaged> offsets(bias, reinterpret_cast<T*>(stages) + width, width);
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
  if (kStaged) wait_for_copies(), __syncthreads();

  while (true) {
    walk.for_each_pack([&](int k, int column) {
      const Pack gain = gains.at_or(column, Pack::ones()), offset = offsets.at_or(column, {});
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
    Grid grid = teams.one_for_each(norm.rows);
    auto* kernel = aligned ? layer_norm_kernel<Vector<T>, false> : layer_norm_kernel<Scalar<T>, false>;
    if (aligned && teams.count > 1) {  // the rows then share the copies
      kernel = layer_norm_kernel<Vector<T>, true>;
      grid.shared_bytes = 2 * norm.rows.width * sizeof(T);
    }
    launch(kernel, grid, norm, teams, static_cast<const T*>(bias), eps, static_cast<T*>(out));
  });
}

}  // namespace hk::rowwise
