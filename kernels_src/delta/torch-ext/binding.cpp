// The ops on tensors: each checks its operands, allocates dense results and calls a kernel of delta.h.
#include <tuple>

#include "common/torch/glue.h"
#include "delta.h"

namespace hk::delta::ops {
namespace {

// Of [batch, length, heads, width], or of a step's [batch, heads, width]. A view that the kernels can't read is copied.
Heads heads_of(Call& call, const Tensor& tensor) {
  const int64_t last = tensor.dim() - 1, step = ceil_div(kByteAlign, size_of(dtype_of(tensor, "q")));
  const auto stride = [&](int64_t axis) { return tensor.size(axis) > 1 ? tensor.stride(axis) : 0; };
  const Heads view{tensor.data_ptr(), stride(0), last == 3 ? stride(1) : 0, stride(last - 1)};
  const bool is_dense = tensor.size(last) == 1 || tensor.stride(last) == 1;
  if (is_dense && is_aligned(view.data) && (view.batch_stride | view.token_stride | view.head_stride) % step == 0) {
    return view;
  }
  const int64_t width = tensor.size(last);
  return {call.keep(call.dense_copy(tensor)), tensor.numel() / tensor.size(0), tensor.size(last - 1) * width, width};
}

const float* floats_of(Call& call, const Tensor& tensor) { return static_cast<const float*>(call.aligned(tensor)); }

// A step's operands lack the axis of the length.
Rule rule_of(Call& call, const Tensor& q, const Tensor& k, const Tensor& v, const Tensor& g, const Tensor& beta,
             const MaybeTensor& cu_seqlens, bool normalize_qk, double scale, size_t axes) {
  const auto keys = sizes_of(q, "q", axes), values = sizes_of(v, "v", axes);
  const int64_t batch = keys[0], length = axes == 4 ? keys[1] : 1, key_heads = keys[axes - 2], heads = values[axes - 2];
  const int64_t key_width = keys[axes - 1], value_width = values[axes - 1];
  const Dtype dtype = dtype_of(q, "q");
  const auto check = [&](const Tensor& tensor, const char* name, ScalarType type, auto... sizes) {
    axes == 4 ? call.check(tensor, name, {batch, length, sizes...}, type)
              : call.check(tensor, name, {batch, sizes...}, type);
  };
  const bool channel_decay = size_t(g.dim()) == axes;
  call.check_device(q, "q");
  check(k, "k", q.scalar_type(), key_heads, key_width);
  check(v, "v", q.scalar_type(), heads, value_width);
  channel_decay ? check(g, "g", ScalarType::Float, heads, key_width) : check(g, "g", ScalarType::Float, heads);
  check(beta, "beta", ScalarType::Float, heads);
  HK_CHECK(heads % key_heads == 0, "expected key heads that divide the ", heads, " value heads, got ", key_heads);
  for (const int64_t width : {key_width, value_width}) {
    HK_CHECK(width <= kMostWidth && (!kOnCuda || width % kCudaWidthStep == 0), "expected head sizes of at most ",
             kMostWidth, ", on CUDA multiples of ", kCudaWidthStep, ", got ", width);
  }
  int64_t sequences = batch;
  if (cu_seqlens) {
    call.check(*cu_seqlens, "cu_seqlens", {kAny}, ScalarType::Int);
    sequences = cu_seqlens->size(0) - 1;
    HK_CHECK(batch == 1 && sequences > 0, "expected a batch of 1 and at least 2 bounds with cu_seqlens, got ", batch,
             " and ", sequences + 1);
  }
  HK_CHECK(batch * length <= kMostCount && sequences <= kMostCount / heads,
           "expected at most 2^30 tokens, and as many heads in all sequences, got ", shape_text(values));
  return {.dtype = dtype,
          .batch = int(batch),
          .length = int(length),
          .key_heads = int(key_heads),
          .heads = int(heads),
          .key_width = int(key_width),
          .value_width = int(value_width),
          .q = heads_of(call, q),
          .k = heads_of(call, k),
          .v = heads_of(call, v),
          .g = floats_of(call, g),
          .beta = floats_of(call, beta),
          .channel_decay = channel_decay,
          .normalize_qk = normalize_qk,
          .scale = float(scale),
          .cu_seqlens = cu_seqlens ? static_cast<const int32_t*>(call.dense(*cu_seqlens)) : nullptr,
          .sequences = int(sequences)};
}

const float* state_of(Call& call, const Rule& rule, const MaybeTensor& state, const char* name) {
  if (!state) return nullptr;
  call.check(*state, name, {rule.sequences, rule.heads, rule.key_width, rule.value_width}, ScalarType::Float);
  return floats_of(call, *state);
}

// One that is not wanted has no sequences.
Tensor new_state(const Call& call, const Rule& rule, bool wanted) {
  return call.empty({wanted ? rule.sequences : 0, rule.heads, rule.key_width, rule.value_width}, ScalarType::Float);
}

std::tuple<Tensor, Tensor> forward(const Tensor& q, const Tensor& k, const Tensor& v, const Tensor& g,
                                   const Tensor& beta, const MaybeTensor& state, const MaybeTensor& cu_seqlens,
                                   bool normalize_qk, double scale, bool return_state) {
  Call call(q);
  const Rule rule = rule_of(call, q, k, v, g, beta, cu_seqlens, normalize_qk, scale, 4);
  const float* first = state_of(call, rule, state, "state");
  const Tensor y = call.empty_like(v), last = new_state(call, rule, return_state);
  delta::forward(call, rule, first, y.data_ptr(), return_state ? data_of<float>(last) : nullptr);
  return {y, last};
}

std::tuple<Tensor, Tensor, Tensor, Tensor, Tensor, Tensor> backward(const Tensor& q, const Tensor& k, const Tensor& v,
                                                                    const Tensor& g, const Tensor& beta,
                                                                    const MaybeTensor& state,
                                                                    const MaybeTensor& cu_seqlens, bool normalize_qk,
                                                                    double scale, const Tensor& grad_y,
                                                                    const MaybeTensor& grad_last) {
  Call call(q);
  const Rule rule = rule_of(call, q, k, v, g, beta, cu_seqlens, normalize_qk, scale, 4);
  const float *first = state_of(call, rule, state, "state"), *last = state_of(call, rule, grad_last, "grad_last");
  call.check(grad_y, "grad_y", {rule.batch, rule.length, rule.heads, rule.value_width}, v.scalar_type());
  const Tensor grad_q = call.empty_like(q), grad_k = call.empty_like(k), grad_v = call.empty_like(v);
  const Tensor grad_g = call.empty_like(g), grad_beta = call.empty_like(beta);
  const Tensor grad_state = new_state(call, rule, state.has_value());
  delta::backward(call, rule, first, heads_of(call, grad_y), last,
                  {grad_q.data_ptr(), grad_k.data_ptr(), grad_v.data_ptr(), data_of<float>(grad_g),
                   data_of<float>(grad_beta), state ? data_of<float>(grad_state) : nullptr});
  return {grad_q, grad_k, grad_v, grad_g, grad_beta, grad_state};
}

Tensor step(const Tensor& q, const Tensor& k, const Tensor& v, const Tensor& g, const Tensor& beta, Tensor state,
            bool normalize_qk, double scale) {
  Call call(q);
  const Rule rule = rule_of(call, q, k, v, g, beta, std::nullopt, normalize_qk, scale, 3);
  call.check(state, "state", {rule.batch, rule.heads, rule.key_width, rule.value_width}, ScalarType::Float);
  const bool is_usable = state.is_contiguous() && is_aligned(state.data_ptr());
  const Tensor own = is_usable ? state : call.dense_copy(state), y = call.empty_like(v);
  delta::step(call, rule, data_of<float>(own), y.data_ptr());
  if (!is_usable) torch::stable::copy_(state, own);
  return y;
}

}  // namespace
}  // namespace hk::delta::ops

HK_LIBRARY(TORCH_EXTENSION_NAME, library) {
  library.def(
      "delta_rule(Tensor q, Tensor k, Tensor v, Tensor g, Tensor beta, Tensor? state, Tensor? cu_seqlens,"
      " bool normalize_qk, float scale, bool return_state) -> (Tensor, Tensor)");
  library.def(
      "delta_rule_backward(Tensor q, Tensor k, Tensor v, Tensor g, Tensor beta, Tensor? state, Tensor? cu_seqlens,"
      " bool normalize_qk, float scale, Tensor grad_y, Tensor? grad_last)"
      " -> (Tensor, Tensor, Tensor, Tensor, Tensor, Tensor)");
  library.def(
      "delta_step(Tensor q, Tensor k, Tensor v, Tensor g, Tensor beta, Tensor(a!) state, bool normalize_qk,"
      " float scale) -> Tensor");
}

HK_LIBRARY_IMPL(TORCH_EXTENSION_NAME, HK_DISPATCH_KEY, library) {
  library.impl("delta_rule", TORCH_BOX(&hk::delta::ops::forward));
  library.impl("delta_rule_backward", TORCH_BOX(&hk::delta::ops::backward));
  library.impl("delta_step", TORCH_BOX(&hk::delta::ops::step));
}
