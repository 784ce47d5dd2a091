// Checked access to operands of any number of axes.
#pragma once

#include "common/torch/glue.h"
#include "decoder.h"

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
    check_like_first(tensor, name);
    return base.aligned(tensor);
  }

  // The same where they lie, if the rows are evenly spaced there. Null data if there is no tensor.
  Strided strided(const MaybeTensor& tensor, const char* name) { return tensor ? strided(*tensor, name) : Strided{}; }

  Strided strided(const Tensor& tensor, const char* name) {
    check_like_first(tensor, name);
    return where_rows_lie(tensor);
  }

  Strided where_rows_lie(const Tensor& tensor) {
    const auto sizes = tensor.sizes(), strides = tensor.strides();
    const int axes = sizes.size();
    const int64_t width = axes ? sizes[axes - 1] : 1;
    int64_t stride = width, inner_rows = 1;
    bool even = width == 1 || strides[axes - 1] == 1;
    for (int axis = axes - 2; axis >= 0; inner_rows *= sizes[axis--]) {
      if (sizes[axis] > 1 && inner_rows == 1) stride = strides[axis];
      even = even && (sizes[axis] == 1 || strides[axis] == stride * inner_rows);
    }
    return even ? Strided{tensor.data_ptr(), stride} : Strided{base.dense(tensor), width};
  }

  Tensor empty_rows() const { return base.empty_like(first_); }

  Call base;
  Rows rows;

 private:
  void check_like_first(const Tensor& tensor, const char* name) const {
    HK_CHECK(tensor.sizes().equals(first_.sizes()) && tensor.scalar_type() == first_.scalar_type(),  //
             "expected ", name, " as ", describe(first_), ", got ", describe(tensor));
    base.check_device(tensor, name);
  }

  static std::string describe(const Tensor& tensor) {
    return shape_text(tensor.sizes()) + " in " + toString(tensor.scalar_type());
  }

  const Tensor& first_;
};

inline Gains gains_of(Call& call, const MaybeTensor& weight, const char* name, int64_t width, ScalarType dtype,
                      double offset) {
  if (!weight) return {};
  call.check(*weight, name, {width}, float_or(dtype, *weight));
  return {call.aligned(*weight), dtype_of(*weight, name), float(offset)};
}

}  // namespace hk::rowwise::ops
