#include "relu.h"

#include "tasks.h"

namespace hk::rowwise {
namespace {

// Each writes the values, but zero where the gate is at most zero. The gate is the values themselves in the first two.
enum class Pass { kRelu, kReluWithMask, kByGate, kByMask };

struct Operands {
  const void *gate, *values;
  void *mask, *result;
};

#define HK_SIMD_SOURCE "cpu/relu_simd.h"
#include "common/cpu/for_each_simd.h"

template <Pass kPass>
void select(const Rows& rows, const Operands& operands) {
  const int64_t count = rows.count * rows.width, blocks = mask_blocks(rows), bytes = count * size_of(rows.dtype);
  // The advice takes 7 us on an EPYC, which fp32 can't spare at the sizes whose pages malloc mostly recycles.
  if (rows.dtype != Dtype::kFloat32 || bytes >= 16 << 20) cpu::prefer_huge_pages(operands.result, bytes);
  const int threads = cpu::threads_for(count);
  cpu::parallel_tasks(threads, threads, [&](int64_t task, int) {
    const int64_t first = blocks * task / threads * kMaskBlock;
    const int64_t last = std::min(blocks * (task + 1) / threads * kMaskBlock, count);
    const auto run = [&](auto minus_infinity) { HK_SIMD_CALL(select<kPass>(operands, minus_infinity, first, last)); };
    rows.dtype == Dtype::kFloat32 ? run(int32_t(0xff800000))
                                  : run(int16_t(rows.dtype == Dtype::kBFloat16 ? 0xff80 : 0xfc00));
  });
}

}  // namespace

void keep_positive(Context&, const Rows& rows, const void* gate, const void* values, void* result) {
  (gate == values ? select<Pass::kRelu> : select<Pass::kByGate>)(rows, {gate, values, nullptr, result});
}

void relu_with_mask(const Rows& rows, const void* x, void* out, void* mask) {
  select<Pass::kReluWithMask>(rows, {x, x, mask, out});
}

void relu_backward_by_mask(const Rows& rows, const void* grad_out, const void* mask, void* grad_x) {
  select<Pass::kByMask>(rows, {grad_out, grad_out, const_cast<void*>(mask), grad_x});
}

}  // namespace hk::rowwise
