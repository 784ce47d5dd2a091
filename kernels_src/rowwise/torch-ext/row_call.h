// Checked access to operands of any number of axes.
#pragma once

#include "common/torch/glue.h"
#include "rowwise.h"

namespace hk::rowwise::ops {

// One op call. Its first tensor fixes the device, the dtype and the shape of the rows.
class RowCall {
 public:
  explicit RowCall(const Tensor& first) : base(first), first_(first) {
    check_not_empty(first, "the rows");
    base.check_device(first, "all operands");
    const int64_t width = first.dim() ? first.size(first.dim() - 1) : 1;
    rows = {dtype_of(first, "the rows"), first.numel() / width, width};
  }

  void check_width() const {
    HK_CHECK(rows.width <= kMaxWidth, "expected rows of at most 2^30 elements, got ", rows.width);
  }

  // The elements of a tensor that must be like the first.
  const void* rows_of(const Tensor& tensor, const char* name) {
    HK_CHECK(tensor.sizes().equals(first_.sizes()) && tensor.scalar_type() == first_.scalar_type(),  //
             "expected ", name, " as ", describe(first_), ", got ", describe(tensor));
    base.check_device(tensor, name);
    return base.aligned(tensor);
  }

  Tensor empty_rows() const { return base.empty_like(first_); }

  Call base;
  Rows rows;

 private:
  static std::string describe(const Tensor& tensor) {
    return shape_text(tensor.sizes()) + " in " + toString(tensor.scalar_type());
  }

  const Tensor& first_;
};

}  // namespace hk::rowwise::ops
