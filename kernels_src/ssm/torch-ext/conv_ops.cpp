#include "conv_ops.h"

#include "conv/conv.h"
#include "sum_parts.h"

namespace hk::ssm::conv_ops {
namespace {

using conv::Conv;

// Never a copy, whatever the strides. An axis of size 1 gets a stride that spoils no alignment.
View view(const Call& call, const Tensor& tensor, const char* name, Shape shape) {
  call.check(tensor, name, shape, tensor.scalar_type());
  View result{tensor.data_ptr(), dtype_of(tensor, name), {}};
  const auto sizes = tensor.sizes(), strides = tensor.strides();
  for (size_t axis = 0; axis < shape.size(); ++axis) result.strides[axis] = sizes[axis] > 1 ? strides[axis] : 0;
  return result;
}

// Copies the tensor only if its channels are not adjacent.
View tokens(Call& call, const Tensor& tensor, const char* name, const Conv& conv) {
  View result = view(call, tensor, name, {conv.batch, conv.length, conv.channels});
  if (conv.channels > 1 && result.strides[2] != 1) {
    result = {call.dense(tensor), result.dtype, {conv.dense_index(1, 0), conv.channels, 1}};
  }
  return result;
}

Conv operands(Call& call, HK_CONV_INPUTS) {
  const auto sizes = sizes_of(x, "x", 3);
  const int64_t width = sizes_of(weight, "weight", 2)[1];
  HK_CHECK(width <= conv::kMostTaps, "expected a width of at most ", conv::kMostTaps, ", got ", width);
  HK_CHECK(std::max({sizes[0], sizes[1], sizes[2]}) <= conv::kMaxSize,  //
           "expected at most 2^30 rows, tokens and channels, got ", shape_text(sizes), "; split the input");
  Conv conv{int(sizes[0]), int(sizes[1]), int(sizes[2]), int(width), silu};
  conv.weight = view(call, weight, "weight", {conv.channels, width});
  if (bias) conv.bias = view(call, *bias, "bias", {conv.channels});
  conv.x = tokens(call, x, "x", conv);
  if (boundaries) {
    const int64_t count = sizes_of(*boundaries, "boundaries", 2)[1];
    const bool wide = boundaries->scalar_type() == ScalarType::Long;
    call.check(*boundaries, "boundaries", {conv.batch, count}, wide ? ScalarType::Long : ScalarType::Int);
    conv.boundaries = {call.dense(*boundaries), count, wide};
  }
  return conv;
}

}  // namespace

Tensor forward(HK_CONV_INPUTS) {
  Call call(x);
  const Conv conv = operands(call, x, weight, bias, boundaries, silu);
  Tensor y = call.empty_like(x);
  conv::forward(call, conv, y.data_ptr());
  return y;
}

Tensor update(HK_CONV_INPUTS, const Tensor& state) {
  Call call(x);
  const Conv conv = operands(call, x, weight, bias, boundaries, silu);
  const View past = view(call, state, "state", {conv.batch, conv.channels, kAny});
  const int64_t slots = state.size(2);
  HK_CHECK(slots >= conv.width - 1 && slots <= conv::kMaxSize,  //
           "expected a state of ", conv.width - 1, " to 2^30 tokens, got ", slots);
  Tensor y = call.empty_like(x);
  if (boundaries || conv.length > conv.taps()) conv::forward(call, conv, y.data_ptr());
  conv::resume(call, conv, {past, int(slots)}, y.data_ptr());
  return y;
}

std::tuple<Tensor, Tensor, Tensor> backward(HK_CONV_INPUTS, const Tensor& grad_y) {
  Call call(x);
  const Conv conv = operands(call, x, weight, bias, boundaries, silu);
  const int64_t channels = conv.channels, weights = channels * conv.width;
  call.check(grad_y, "grad_y", {conv.batch, conv.length, channels}, x.scalar_type());
  Tensor grad_x = call.empty_like(x), grad_weight = call.empty({channels, conv.width}, weight.scalar_type());
  Tensor grad_bias = call.empty({bias ? channels : 0}, (bias ? *bias : weight).scalar_type());
  const auto [parts, count] = conv::backward(call, conv, tokens(call, grad_y, "grad_y", conv), grad_x.data_ptr());
  sum_parts(call, {parts, count, 1, weights + channels, weights}, grad_weight.data_ptr(), conv.weight.dtype);
  if (bias) {
    sum_parts(call, {parts + weights, count, 1, weights + channels, channels}, grad_bias.data_ptr(), conv.bias.dtype);
  }
  return {grad_x, grad_weight, grad_bias};
}

}  // namespace hk::ssm::conv_ops
