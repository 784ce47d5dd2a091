// The time-invariant scan's passes. A task takes a group of one head's rows through their steps, a row to a lane.
#include "common/cpu/flush_to_zero.h"
#include "common/cpu/memory.h"
#include "common/cpu/parallel.h"
#include "common/cpu/simd.h"
#include "lti/passes.h"

namespace hk::ssm {
namespace {

constexpr int64_t kGroupRows = 16;  // the widest vector; narrower ones take a group in turns
constexpr int64_t kTasksWanted = 32;

#define HK_SIMD_SOURCE "cpu/lti/lti_simd.h"
#include "common/cpu/for_each_simd.h"

// Calls body(task, memory), where the memory is the thread's own, and holds so many of the widest vectors.
template <class Body>
void run_tasks(Context& context, const LtiSweep& sweep, int64_t tasks, int64_t vectors, const Body& body) {
  const int64_t work = sweep.steps * sweep.heads * sweep.batch * sweep.used_states;
  const int threads = std::min<int64_t>(hk::cpu::threads_for(work), tasks);
  float* memory = context.scratch<float>(threads * vectors * kGroupRows);
  hk::cpu::parallel_tasks(tasks, threads, [&](int64_t task, int thread) {
    [[maybe_unused]] const cpu::FlushToZero flush;
    body(task, memory + thread * vectors * kGroupRows);
  });
}

}  // namespace

int64_t lti_rows_wanted(Context&) { return kTasksWanted * kGroupRows; }

void lti_extend(Context&, const LtiInputs& inputs, const LtiLayout& layout, const LtiSystem& system) {
  const int64_t values = layout.heads * layout.padded_states * layout.padded_channels;
  hk::cpu::parallel_tasks(layout.heads, hk::cpu::threads_for(values),
                          [&](int64_t head, int) { HK_SIMD_CALL(extend_head(inputs, layout, system, head)); });
}

void lti_sweep(Context& context, const LtiSweep& sweep, void* out, float* ends) {
  const int64_t groups = ceil_div(sweep.rows(), kGroupRows);
  if (out) hk::cpu::prefer_huge_pages(out, sweep.steps * sweep.dense(out).step_stride * size_of(sweep.dtype));
  run_tasks(context, sweep, sweep.heads * groups, sweep.used_states, [&](int64_t task, float* memory) {
    HK_SIMD_CALL(sweep_group(sweep, task / groups, task % groups, out, ends, memory));
  });
}

LtiSums lti_outer_sums(Context& context, const LtiSweep& sweep, const LtiSweep& other) {
  const int64_t parts = std::min(ceil_div(sweep.rows(), kGroupRows), ceil_div(kTasksWanted, sweep.heads));
  const LtiSums sums = LtiSums::allocate(context, sweep, parts);
  const int64_t vectors = sweep.used_states * (sweep.channels + 3);
  run_tasks(context, sweep, parts * sweep.heads, vectors, [&](int64_t task, float* memory) {
    HK_SIMD_CALL(sum_part(sweep, other, sums, task / sweep.heads, task % sweep.heads, memory));
  });
  return sums;
}

}  // namespace hk::ssm
