// RoPE on tensors. Heads are [batch, heads, tokens, head_dim] if `head_axis` is 1, and [batch, tokens, heads, head_dim]
// if it is 2. In memory, results always have the second order.
#pragma once

#include <tuple>

#include "row_call.h"

namespace hk::rowwise::ops {

// As in the Python package's rotary.py.
enum class Pairing { kSplit, kAdjacent, kAdjacentToSplit };

class RopeCall {
 public:
  RopeCall(const Tensor& q, const Tensor& cos, const Tensor& sin, int64_t pairing, int64_t rotary_dim,
           int64_t head_axis)
      : base(q), dtype_(q.scalar_type()), head_axis_(head_axis) {
    HK_CHECK(head_axis == 1 || head_axis == 2, "expected a head axis of 1 or 2, got ", head_axis);
    HK_CHECK(pairing >= 0 && pairing <= int(Pairing::kAdjacentToSplit), "expected a pairing of rotary.py, got ",
             pairing);
    const auto sizes = sizes_of(q, "q", 4), table = sizes_of(cos, "cos", 3);
    rope.dtype = dtype_of(q, "q");
    rope.batch = sizes[0], rope.tokens = sizes[3 - head_axis], rope.head_dim = sizes[3], rope.rotary_dim = rotary_dim;
    HK_CHECK(rotary_dim > 0 && rotary_dim <= rope.head_dim && (rotary_dim | rope.head_dim) % 2 == 0,
             "expected even sizes of a head and its turned part, got ", rope.head_dim, " and ", rotary_dim);
    rope.split_input = Pairing(pairing) == Pairing::kSplit, rope.split_output = Pairing(pairing) != Pairing::kAdjacent;
    rope.table_width = table[2] == rotary_dim ? rotary_dim : rotary_dim / 2;
    const Shape shape{table[0] == 1 ? 1 : rope.batch, rope.tokens, rope.table_width};
    base.check(cos, "cos", shape, float_or(dtype_, cos));
    base.check(sin, "sin", shape, cos.scalar_type());
    rope.cos = base.aligned(cos), rope.sin = base.aligned(sin), rope.table_dtype = dtype_of(cos, "cos");
    rope.table_batch_stride = table[0] == 1 ? 0 : rope.tokens * rope.table_width;
  }

  // Describes the tensor, and returns its result.
  Tensor take(Heads& heads, const Tensor& tensor, const char* name, const MaybeTensor& weight = {}, double offset = 0) {
    heads = heads_of(tensor, name, false);
    heads.gains = gains_of(base, weight, "the norm's weight", rope.head_dim, dtype_, offset);
    const Tensor out = empty(heads.count);
    heads.out = out.data_ptr();
    return out;
  }

  // Describes a norm's input, and returns its weight's gradient if that is wanted.
  MaybeTensor take_norm(Heads& heads, const Tensor& x, const MaybeTensor& weight, bool want_weight) {
    const Heads input = heads_of(x, "the norm's input", true);
    HK_CHECK(input.count == heads.count, "expected ", heads.count, " heads in the norm's input, got ", input.count);
    const MaybeTensor grad_weight = weight && want_weight ? base.empty_like(*weight) : MaybeTensor{};
    heads.norm_input = input.data, heads.grad_weight = data_of(grad_weight);
    return grad_weight;
  }

  void check_fits_norm() const {
    HK_CHECK(rope.is_aligned() && rope.head_dim <= kMostNormedFeatures,
             "expected multiples of 16 up to 256 as the sizes of a head with a norm, got ", rope.head_dim, " and ",
             rope.rotary_dim);
  }

  Call base;
  Rope rope{};

 private:
  Tensor empty(int64_t heads) const {
    const int64_t width = rope.head_dim, token = heads * width;
    if (head_axis_ == 2) return base.empty({rope.batch, rope.tokens, heads, width}, dtype_);
    return base.empty_strided({rope.batch, heads, rope.tokens, width}, {rope.tokens * token, width, token, 1}, dtype_);
  }

  // A tensor is copied if the kernel can't read it where it lies or, with `dense`, if it lies otherwise than a result.
  Heads heads_of(const Tensor& tensor, const char* name, bool dense) {
    const int64_t count = sizes_of(tensor, name, 4)[head_axis_], width = rope.head_dim;
    const bool by_head = head_axis_ == 1;
    base.check(tensor, name, {rope.batch, by_head ? count : rope.tokens, by_head ? rope.tokens : count, width}, dtype_);
    HK_CHECK(count * width <= kMaxWidth, "expected at most 2^30 features a token in ", name, ", got ", count * width);
    const Heads like_result{nullptr, count, rope.tokens * count * width, count * width, width, {}, nullptr};
    const auto sizes = tensor.sizes(), strides = tensor.strides();
    const int64_t align = rope.is_aligned() ? kByteAlign : 1;
    Heads heads = like_result;
    bool usable = strides[3] == 1 && is_aligned(tensor.data_ptr(), align);
    for (auto [axis, stride] : {std::pair{int64_t{0}, &heads.batch_stride},
                                {3 - head_axis_, &heads.token_stride},
                                {head_axis_, &heads.head_stride}}) {
      if (sizes[axis] == 1) continue;
      usable = usable && (dense ? strides[axis] == *stride : strides[axis] * size_of(rope.dtype) % align == 0);
      *stride = strides[axis];
    }
    if (usable) return heads.data = tensor.data_ptr(), heads;
    Tensor copy = empty(count);
    torch::stable::copy_(copy, tensor);
    heads = like_result, heads.data = base.keep(copy);
    return heads;
  }

  ScalarType dtype_;
  int64_t head_axis_;
};

using Turned = std::tuple<Tensor, MaybeTensor>;

inline Turned rope(const Tensor& q, const MaybeTensor& k, const Tensor& cos, const Tensor& sin, int64_t pairing,
                   int64_t rotary_dim, int64_t head_axis, bool transposed) {
  RopeCall call(q, cos, sin, pairing, rotary_dim, head_axis);
  call.rope.transposed = transposed;
  const Turned results{call.take(call.rope.q, q, "q"), k ? call.take(call.rope.k, *k, "k") : MaybeTensor{}};
  rowwise::rope(call.base, call.rope);
  return results;
}

inline Turned norm_rope(const Tensor& q, const MaybeTensor& k, const Tensor& cos, const Tensor& sin,
                        const MaybeTensor& q_weight, const MaybeTensor& k_weight, int64_t pairing, int64_t rotary_dim,
                        int64_t head_axis, double eps, double offset) {
  RopeCall call(q, cos, sin, pairing, rotary_dim, head_axis);
  call.check_fits_norm();
  call.rope.normalize = true, call.rope.eps = eps;
  const Turned results{call.take(call.rope.q, q, "q", q_weight, offset),
                       k ? call.take(call.rope.k, *k, "k", k_weight, offset) : MaybeTensor{}};
  rowwise::rope(call.base, call.rope);
  return results;
}

// The gradients of q, k and the two weights.
inline std::tuple<Tensor, MaybeTensor, MaybeTensor, MaybeTensor> norm_rope_backward(
    const Tensor& grad_q, const MaybeTensor& grad_k, const Tensor& q, const MaybeTensor& k, const Tensor& cos,
    const Tensor& sin, const MaybeTensor& q_weight, const MaybeTensor& k_weight, int64_t pairing, int64_t rotary_dim,
    int64_t head_axis, double eps, double offset, bool want_weights) {
  RopeCall call(grad_q, cos, sin, pairing, rotary_dim, head_axis);
  HK_CHECK(grad_k.has_value() == k.has_value(), "expected k and its gradient, or neither, got one");
  call.check_fits_norm();
  call.rope.transposed = true, call.rope.eps = eps;
  const Tensor for_q = call.take(call.rope.q, grad_q, "grad_q", q_weight, offset);
  const MaybeTensor for_k = k ? call.take(call.rope.k, *grad_k, "grad_k", k_weight, offset) : MaybeTensor{};
  const MaybeTensor for_q_weight = call.take_norm(call.rope.q, q, q_weight, want_weights);
  const MaybeTensor for_k_weight = k ? call.take_norm(call.rope.k, *k, k_weight, want_weights) : MaybeTensor{};
  rowwise::norm_rope_backward(call.base, call.rope);
  return {for_q, for_k, for_q_weight, for_k_weight};
}

#define HEADS "Tensor q, Tensor? k, Tensor cos, Tensor sin"
#define LAYOUT "int pairing, int rotary_dim, int head_axis"
#define NORM_ROPE HEADS ", Tensor? q_weight, Tensor? k_weight, " LAYOUT ", float eps, float offset"

inline void define_rope(Library& library) {
  library.def("rope(" HEADS ", " LAYOUT ", bool transposed) -> (Tensor, Tensor?)");
  library.def("norm_rope(" NORM_ROPE ") -> (Tensor, Tensor?)");
  library.def("norm_rope_backward(Tensor grad_q, Tensor? grad_k, " NORM_ROPE
              ", bool want_weights) -> (Tensor, Tensor?, Tensor?, Tensor?)");
}

inline void bind_rope(Library& library) {
  library.impl("rope", TORCH_BOX(&ops::rope));
  library.impl("norm_rope", TORCH_BOX(&ops::norm_rope));
  library.impl("norm_rope_backward", TORCH_BOX(&ops::norm_rope_backward));
}

}  // namespace hk::rowwise::ops
