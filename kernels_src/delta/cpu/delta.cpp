// The CPU runs the recurrence token by token. In fp32 vectors, that takes fewer operations than the chunked form.
#include "delta.h"

#include <cmath>

#include "common/cpu/flush_to_zero.h"
#include "common/cpu/parallel.h"
#include "common/cpu/rows.h"
#include "common/cpu/simd.h"
#include "cpu/memory.h"

namespace hk::delta {
namespace {

#define HK_SIMD_SOURCE "cpu/backward_simd.h"
#include "common/cpu/for_each_simd.h"

// Readies a result that has `width` elements for each token: those in no sequence get zeros.
void prepare(const Rule& rule, void* result, Dtype dtype, int64_t width) {
  const int64_t bytes = width * size_of(dtype);
  cpu::prefer_huge_pages(result, rule.token_index(rule.batch, 0) * bytes);
  if (!rule.cu_seqlens) return;
  const int64_t begin = rule.span(0).begin, end = rule.span(rule.sequences - 1).end;
  std::memset(result, 0, begin * bytes);
  std::memset(cpu::element(result, dtype, end * width), 0, (rule.length - end) * bytes);
}

// Calls body(memory, sequence, head) for `heads` heads of each sequence.
template <class Body>
void for_each_head(Context& context, const Rule& rule, int heads, int64_t windows, const Body& body) {
  const int64_t tasks = int64_t{rule.sequences} * heads, cells = rule.state_index(1, 0);
  const int threads = std::min<int64_t>(tasks, cpu::threads_for(rule.token_index(rule.batch, 0) * cells));
  const int64_t room = Memory(rule, windows, nullptr).size;
  float* data = context.scratch<float>(threads * room);
  cpu::prefer_huge_pages(data, threads * room * sizeof(float));
  cpu::parallel_tasks(tasks, threads, [&](int64_t task, int thread) {
    [[maybe_unused]] const cpu::FlushToZero flush;
    body(Memory(rule, windows, data + thread * room), task / heads, task % heads);
  });
}

}  // namespace

void forward(Context& context, const Rule& rule, const float* first_state, void* y, float* last_state) {
  prepare(rule, y, rule.dtype, int64_t{rule.heads} * rule.value_width);
  for_each_head(context, rule, rule.heads, 0, [&](const Memory& memory, int sequence, int head) {
    HK_SIMD_CALL(forward_head(memory, rule, sequence, head, first_state, y, last_state));
  });
}

void backward(Context& context, const Rule& rule, const float* first_state, const Heads& grad_y,
              const float* grad_last_state, const Gradients& gradients) {
  const int64_t heads = rule.heads, key_width = rule.key_width;
  for (void* grad : {gradients.q, gradients.k}) prepare(rule, grad, rule.dtype, rule.key_heads * key_width);
  prepare(rule, gradients.v, rule.dtype, heads * rule.value_width);
  prepare(rule, gradients.g, Dtype::kFloat32, rule.channel_decay ? heads * key_width : heads);
  prepare(rule, gradients.beta, Dtype::kFloat32, heads);
  int windows = 1;
  for (int sequence = 0; sequence < rule.sequences; ++sequence) {
    windows = std::max(windows, count_windows(rule.span(sequence)));
  }
  for_each_head(context, rule, rule.key_heads, windows, [&](const Memory& memory, int sequence, int key_head) {
    HK_SIMD_CALL(backward_group(memory, rule, sequence, key_head, first_state, grad_y, grad_last_state, gradients));
  });
}

void step(Context& context, const Rule& rule, float* state, void* y) { forward(context, rule, state, y, state); }

}  // namespace hk::delta
