// Checked access to operands of any number of axes.
#pragma once

#include "common/torch/glue.h"
#include "rowwise.h"

namespace hk::rowwise::ops {

#ifdef CUDA_KERNEL
constexpr bool kOnCuda = true;
#else
constexpr bool kOnCuda = false;
#endif

// One op call. Its first tensor fixes the device, the dtype and the shape of the rows.
class RowCall {
 public:
  explicit RowCall(const Tensor& first) : base(first), first_(first) {
    HK_CHECK(first.numel() > 0, "expected at least one element, got ", shape_text(first.sizes()));
    HK_CHECK(kOnCuda ? first.is_cuda() : first.is_cpu(), "expected all operands on one device");
    const int64_t width = first.dim() ? first.size(first.dim() - 1) : 1;
    rows = {dtype_of(first, "the rows"), first.numel() / width, width};
  }

  void check_width() const {
    HK_CHECK(rows.width <= kMaxWidth, "expected rows of at most 2^30 elements, got ", rows.width);
  }

  // The elements in row-major order, and on CUDA at a multiple of 16 bytes. They are copied only if they aren't.
  const void* aligned(const Tensor& tensor) {
    const void* data = base.dense(tensor);
    return kOnCuda && reinterpret_cast<uintptr_t>(data) % 16 ? base.keep(torch::stable::clone(tensor)) : data;
  }

  // The same for a tensor that must be like the first.
  const void* rows_of(const Tensor& tensor, const char* name) {
    HK_CHECK(tensor.sizes().equals(first_.sizes()) && tensor.scalar_type() == first_.scalar_type(),  //
             "expected ", name, " as ", describe(first_), ", got ", describe(tensor));
    HK_CHECK(kOnCuda ? tensor.is_cuda() && tensor.get_device_index() == base.device : tensor.is_cpu(),  //
             "expected ", name, " on the device of the other operands");
    return aligned(tensor);
  }

  Tensor empty_rows() const {
    try {
      return torch::stable::new_empty(first_, first_.sizes());
    } catch (const std::runtime_error&) {
      base.empty({rows.count, rows.width}, first_.scalar_type());  // fails likewise, and says why
      throw;
    }
  }

  Call base;
  Rows rows;

 private:
  static std::string describe(const Tensor& tensor) {
    return shape_text(tensor.sizes()) + " in " + toString(tensor.scalar_type());
  }

  const Tensor& first_;
};

}  // namespace hk::rowwise::ops
