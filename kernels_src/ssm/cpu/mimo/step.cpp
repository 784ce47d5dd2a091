#include "memory.h"

namespace hk::ssm {
namespace {
using namespace mimo_cpu;

struct StepBlock : Block {
  RankRows writes, keys;  // the weighted v and the k of this token, and then of the one before

  StepBlock(const Sizes& s, Arena& arena)
      : Block(s, arena), writes(2, s.rank, s.width, arena), keys(2, s.rank, s.states, arena) {}
};

#define HK_SIMD_SOURCE "cpu/mimo/step_simd.h"
#include "common/cpu/for_each_simd.h"
}  // namespace

void step(Context& context, const Step& step, const StepState& state, void* y) {
  const Sizes& s = step.sizes;
  const int threads = ::hk::cpu::threads_for(s.batch * s.heads * s.width * s.states);
  const Pool<StepBlock> blocks(context, s, threads);
  ::hk::cpu::parallel_tasks(s.batch * s.heads, threads, [&](int64_t task, int thread) {
    [[maybe_unused]] const cpu::FlushToZero flush;
    HK_SIMD_CALL(step_head(step, state, blocks[thread], y, task / s.heads, task % s.heads));
  });
}

}  // namespace hk::ssm
