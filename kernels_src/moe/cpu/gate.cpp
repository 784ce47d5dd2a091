#include "gate.h"

#include "common/cpu/simd.h"

namespace hk::moe {
namespace {
#define HK_SIMD_SOURCE "cpu/gate_simd.h"
#include "common/cpu/for_each_simd.h"
}  // namespace

void apply_gate(const Gate& gate, const PreRow& pre, int64_t cols, float* act) {
  HK_SIMD_CALL(forward(gate, pre, cols, act));
}

void gate_backward(const Gate& gate, const PreRow& pre, int64_t cols, float score, float* grad, float* dots) {
  HK_SIMD_CALL(backward(gate, pre, cols, score, grad, dots));
}

}  // namespace hk::moe
