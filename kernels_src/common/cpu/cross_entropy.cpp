#include "common/cpu/cross_entropy.h"

#include <cfloat>

#include "common/cpu/simd.h"

namespace hk::cpu {
namespace {
#define HK_SIMD_SOURCE "common/cpu/cross_entropy_simd.h"
#include "common/cpu/for_each_simd.h"
}  // namespace

TokenLoss row_loss(const CrossEntropy& loss, const LossRow& row) { return HK_SIMD_CALL(forward(loss, row)); }

void row_gradient(const CrossEntropy& loss, const LossRow& row, Normalizer normalizer, float factor, void* grads) {
  HK_SIMD_CALL(backward(loss, row, normalizer, factor, grads));
}

}  // namespace hk::cpu
