// Attention for decoding, on tensors.
#pragma once

#include "common/torch/glue.h"
#include "decode.h"

namespace hk::attention::ops {

// Whether the kernels can take a tensor's rows where they lie.
inline bool has_aligned_rows(const Tensor& tensor) {
  const int64_t last = tensor.dim() - 1, step = ceil_div(kByteAlign, size_of(dtype_of(tensor, "q")));
  for (int64_t axis = 0; axis < last; ++axis) {
    if (tensor.size(axis) > 1 && tensor.stride(axis) % step != 0) return false;
  }
  return (tensor.size(last) == 1 || tensor.stride(last) == 1) && is_aligned(tensor.data_ptr());
}

inline Tensor decode(const Tensor& q, const MaybeTensor& k, const MaybeTensor& v, const Tensor& keys,
                     const Tensor& values, const Tensor& position, const MaybeTensor& sinks, const MaybeTensor& mask,
                     double scale) {
  Call call(q);
  const auto sizes = sizes_of(q, "q", 3), slots = sizes_of(keys, "keys", 4);
  const int64_t batch = sizes[0], heads = sizes[1], width = sizes[2], key_heads = slots[1], capacity = slots[2];
  const Dtype dtype = dtype_of(q, "q");
  const ScalarType type = q.scalar_type();
  call.check_device(q, "q");
  HK_CHECK(heads % key_heads == 0, "expected key heads that divide the ", heads, " heads, got ", key_heads);
  HK_CHECK(width <= kMostWidth && width * size_of(dtype) % kByteAlign == 0, "expected a head size of at most ",
           kMostWidth, ", on CUDA a multiple of 8, got ", width);
  HK_CHECK(capacity <= kMostSlots && batch * heads <= kMostSlots, "expected at most 2^30 slots and heads, got ",
           shape_text(slots));
  HK_CHECK(k.has_value() == v.has_value(), "expected both of k and v, or neither");
  call.check(position, "position", {}, ScalarType::Long);
  if (mask) call.check(*mask, "key_mask", {batch, capacity}, ScalarType::Bool);
  if (sinks) call.check(*sinks, "sinks", {heads}, sinks->scalar_type());

  const auto token = [&](const MaybeTensor& given, const char* name, int64_t count) -> Heads {
    if (!given) return {};
    call.check(*given, name, {batch, count, width}, type);
    if (has_aligned_rows(*given)) return {given->data_ptr(), given->stride(0), given->stride(1)};
    return {call.keep(call.dense_copy(*given)), count * width, width};
  };
  const auto usable = [&](const Tensor& cache, const char* name) {
    call.check(cache, name, {batch, key_heads, capacity, width}, type);
    return has_aligned_rows(cache) ? cache : call.dense_copy(cache);
  };
  const auto ring = [](const Tensor& cache) {
    return Heads{cache.data_ptr(), cache.stride(0), cache.stride(1), cache.stride(2)};
  };
  const Tensor own_keys = usable(keys, "keys"), own_values = usable(values, "values");
  const Decoding decoding{dtype,
                          int(batch),
                          int(heads),
                          int(key_heads),
                          int(width),
                          int(capacity),
                          token(q, "q", heads),
                          token(k, "k", key_heads),
                          token(v, "v", key_heads),
                          ring(own_keys),
                          ring(own_values),
                          data_of<const int64_t>(position),
                          mask ? static_cast<const bool*>(call.dense(*mask)) : nullptr,
                          sinks ? Sinks{call.dense(*sinks), dtype_of(*sinks, "sinks")} : Sinks{},
                          float(scale)};
  const Tensor out = call.empty_like(q);
  attention::decode(call, decoding, out.data_ptr());
  if (Tensor cache = keys; k && !has_aligned_rows(keys)) torch::stable::copy_(cache, own_keys);
  if (Tensor cache = values; k && !has_aligned_rows(values)) torch::stable::copy_(cache, own_values);
  return out;
}

}  // namespace hk::attention::ops
