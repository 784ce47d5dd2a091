// A task takes whole tokens. Each head goes through rows of floats, in which both halves of its pairs lie apart.
#include "strided.h"

namespace hk::rowwise {
namespace {

// A thread's rows, of head_dim floats each.
struct Workspace {
  static constexpr int kRows = 4;

  float *cos, *sin, *head, *spare;
};

#define HK_SIMD_SOURCE "cpu/rope_simd.h"
#include "common/cpu/for_each_simd.h"

}  // namespace

void rope(Context& context, const Rope& rope) {
  const Rows tokens{rope.dtype, rope.batch * rope.tokens, rope.q.count * rope.head_dim};
  const float* gains[] = {widened(context, rope.q.gains, rope.head_dim), widened(context, rope.k.gains, rope.head_dim)};
  const int threads = threads_for(tokens);
  const int64_t size = padded(rope.head_dim);
  float* memory = context.scratch<float>(threads * Workspace::kRows * size);
  for_each_span(tokens, rope.q.out, threads, threads, [&](Span span, int64_t, int thread) {
    float* own = memory + thread * Workspace::kRows * size;
    HK_SIMD_CALL(turn_tokens(span, rope, gains, {own, own + size, own + 2 * size, own + 3 * size}));
  });
}

void norm_rope_backward(Context& context, const Rope& turn) {
  rope(context, turn);
  for (const Heads& heads : {turn.q, turn.k}) {
    if (heads.count == 0) continue;
    const Rows rows{turn.dtype, turn.batch * turn.tokens * heads.count, turn.head_dim};
    const RmsNorm norm{rows, 1, {heads.norm_input, turn.head_dim}, heads.gains, turn.eps};
    rms_norm_backward(context, norm, {heads.out, turn.head_dim}, {}, {heads.out, nullptr, heads.grad_weight});
  }
}

}  // namespace hk::rowwise
