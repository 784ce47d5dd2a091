// A block takes a row, and a thread eight of its values.
#include "common/cuda/memory.cuh"
#include "decoder.h"
#include "team.cuh"

namespace hk::rowwise {
namespace {

template <class T>
__global__ void __launch_bounds__(kMaxThreads) wide_residual_kernel(WideResidual step, Teams teams) {
  Team team(teams);
  const int col = team.lane * kVectorSize;
  const int64_t at = team.row * step.rows.width + col;
  const bool exists = col < step.rows.width;
  const T* weight = static_cast<const T*>(step.weight) + col;
  if (exists && step.weight) prefetch(weight);
  follow_previous_kernel();

  Floats values{}, gains{};
  if (exists) {
    const auto* from = reinterpret_cast<const float4*>(step.residual + at);
    const float4 low = from[0], high = from[1];
    values = {{low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w}};
    if (step.weight) gains = widen<T>(load_vector(weight));
    if (step.branch) {
      add_scaled(values, 1, widen<T>(load_vector(static_cast<const T*>(step.branch) + at)));
      auto* to = reinterpret_cast<float4*>(step.sum + at);
      to[0] = {values[0], values[1], values[2], values[3]}, to[1] = {values[4], values[5], values[6], values[7]};
    }
  }
  if (!step.weight) return;
  const float scale = rsqrtf(team.sum(dot(values, values)) / step.rows.width + step.eps);
  repeat<kVectorSize>([&](int i) { values[i] *= scale * gains[i]; });
  if (exists) store_vector(static_cast<T*>(step.normed) + at, narrow<T>(values));
}

}  // namespace

void wide_residual(Context& context, const WideResidual& step) {
  static_assert(WideResidual::kMostWidth == kMaxThreads * kVectorSize);
  const Launcher launch(context);
  const Teams teams(round_up(step.rows.width / kVectorSize, kWarpSize), 1);
  with_half_type(step.rows.dtype,
                 [&]<class T>(T) { launch(wide_residual_kernel<T>, teams.one_for_each(step.rows), step, teams); });
}

}  // namespace hk::rowwise
