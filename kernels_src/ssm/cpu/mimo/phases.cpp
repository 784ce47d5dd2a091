#include "memory.h"

namespace hk::ssm {
namespace {
using namespace mimo_cpu;
#define HK_SIMD_SOURCE "cpu/mimo/phases_simd.h"
#include "common/cpu/for_each_simd.h"

int threads_for(const Sizes& s) { return ::hk::cpu::threads_for(s.batch * s.length * s.heads * s.angles); }

}  // namespace

void phases(Context&, const Sizes& s, const View& omega, const float* dt, const float* start, const uint8_t* restarts,
            float* phases) {
  ::hk::cpu::parallel_tasks(s.batch * s.heads, threads_for(s), [&](int64_t task, int) {
    HK_SIMD_CALL(head_phases(s, omega, dt, start, restarts, phases, task / s.heads, task % s.heads));
  });
}

void phases_backward(Context&, const Sizes& s, const View& omega, const float* dt, const float* grad_turns,
                     void* grad_omega, float* grad_dt) {
  constexpr int64_t kTokens = 64;
  const int64_t tokens = s.batch * s.length;
  ::hk::cpu::parallel_tasks(ceil_div(tokens, kTokens), threads_for(s), [&](int64_t task, int) {
    for (int64_t i = task * kTokens; i < std::min(tokens, (task + 1) * kTokens); ++i) {
      HK_SIMD_CALL(token_backward(s, omega, dt, grad_turns, grad_omega, grad_dt, i / s.length, i % s.length));
    }
  });
}

}  // namespace hk::ssm
