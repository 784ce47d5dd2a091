// A thread takes one pack of each operand.
#include "common/cuda/gate.cuh"
#include "strided.cuh"

namespace hk::rowwise {
namespace {

constexpr int kThreads = 256;

// The forward pass has no `grad_out`, and its result is `first`.
template <class Pack, bool kBackward, class T = typename Pack::Element>
__global__ void __launch_bounds__(kThreads)
    gate_kernel(const __grid_constant__ GatedActivation gated, Strided grad_out, T* first, T* second, int64_t stride) {
  const int64_t index = int64_t(blockIdx.x) * kThreads + threadIdx.x, packs = gated.rows.width / Pack::kSize;
  const int64_t row = index / packs, column = (index - row * packs) * Pack::kSize;
  follow_previous_kernel();
  if (row >= gated.rows.count) return;

  const Pack gate = Pack::once(row_of<T>(gated.gate, row) + column), up = Pack::once(row_of<T>(gated.up, row) + column);
  const Pack given = kBackward ? Pack::once(row_of<T>(grad_out, row) + column) : Pack{};
  Widened<Pack> firsts, seconds;
  with_gate_math<true>(gated.formula, [&](auto math) {
    repeat<Pack::kSize>([&](int i) {
      const Sloped left = math.activate(gate[i]), right = math.factor(up[i]);
      firsts[i] = kBackward ? given[i] * right.value * left.slope : left.value * right.value;
      seconds[i] = given[i] * left.value * right.slope;
    });
  });
  Pack::store(first + row * stride + column, [&](int i) { return firsts[i]; });
  if (kBackward) Pack::store(second + row * stride + column, [&](int i) { return seconds[i]; });
}

template <bool kBackward>
void run(Context& context, const GatedActivation& gated, Strided grad_out, void* first, void* second, int64_t stride) {
  const Launcher launch(context);
  const Rows& rows = gated.rows;
  with_pack(rows.dtype, are_aligned(rows.dtype, rows.width, {gated.gate, gated.up, grad_out}), [&]<class Pack>(Pack) {
    using T = typename Pack::Element;
    launch(gate_kernel<Pack, kBackward>, {ceil_div(rows.count * rows.width / Pack::kSize, kThreads), kThreads}, gated,
           grad_out, static_cast<T*>(first), static_cast<T*>(second), stride);
  });
}

}  // namespace

void gated_activation(Context& context, const GatedActivation& gated, void* out) {
  run<false>(context, gated, {}, out, nullptr, gated.rows.width);
}

void gated_activation_backward(Context& context, const GatedActivation& gated, Strided grad_out, void* grad_gate,
                               void* grad_up, int64_t stride) {
  run<true>(context, gated, grad_out, grad_gate, grad_up, stride);
}

}  // namespace hk::rowwise
