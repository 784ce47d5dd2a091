// The backward pass of the norms of q and k.
#include "vectors.cuh"

namespace hk::delta {
namespace {

__global__ void __launch_bounds__(kVectorThreads)
    norms_backward(const __grid_constant__ Rule rule, const KeyVectors sums, const Gradients results) {
  follow_previous_kernel();
  const GivenVectors given(rule);
  if (!given.exists) return;
  const int64_t first = given.index * rule.key_width;
  float grads[2][GivenVectors::kCount] = {};
  given.for_each_channel(
      rule, [&](int i, int channel) { grads[0][i] = sums.q[first + channel], grads[1][i] = sums.k[first + channel]; });
  repeat<2>([&](int which) {
    const float norm = given.norms[which], factor = which == 0 ? rule.scale * norm : norm;
    float along = 0;
    repeat<GivenVectors::kCount>([&](int i) { along += grads[which][i] * given.values[which][i]; });
    along = rule.normalize_qk ? warp_sum(along) * norm * norm : 0;
    given.for_each_channel(rule, [&](int i, int channel) {
      store_value(which == 0 ? results.q : results.k, rule.dtype, first + channel,
                  factor * (grads[which][i] - along * given.values[which][i]));
    });
  });
}

}  // namespace

void through_norms(const Launcher& launch, const Rule& rule, const KeyVectors& grads, const Gradients& results) {
  launch(norms_backward, grid_of_vectors(rule), rule, grads, results);
}

}  // namespace hk::delta
