// Attention for one new token in each sequence, over a cache that is a ring: position p lies in slot p % capacity.
//
// Each backend defines the kernel. No operand is empty, and sums are taken in fp32.
#pragma once

#include <cstdint>

#include "sinks.h"

namespace hk::attention {

constexpr int64_t kMostWidth = 256;  // of a head
constexpr int64_t kMostSlots = int64_t(1) << 30;

// [batch, heads, width], or a cache's [batch, heads, capacity, width]. The last axis is dense. On CUDA the address and
// the strides are multiples of 16 bytes.
struct Heads {
  void* data;
  int64_t batch_stride, head_stride, slot_stride;

  HK_HOST_DEVICE char* at(Dtype dtype, int64_t row, int64_t head, int64_t slot = 0) const {
    const int64_t bytes = dtype == Dtype::kFloat32 ? 4 : 2;
    return static_cast<char*>(data) + (row * batch_stride + head * head_stride + slot * slot_stride) * bytes;
  }
};

struct Decoding {
  Dtype dtype;
  int batch, heads, key_heads, width, capacity;
  Heads q, k, v;  // The new token's. The data of k and v is null if the cache has them already.
  Heads keys, values;
  const int64_t* position;  // the new token's, which is the same in all rows
  const bool* mask;         // dense [batch, capacity], or null. A slot that is false is not read.
  Sinks sinks;
  float scale;

  HK_HOST_DEVICE int group() const { return heads / key_heads; }
  HK_HOST_DEVICE int used_slots(int64_t at) const { return at < 0 ? 0 : at < capacity ? int(at) + 1 : capacity; }
  HK_HOST_DEVICE int new_slot(int64_t at) const { return at < 0 || !k.data ? -1 : int(at % capacity); }
};

// Stores k and v, and writes out, a dense [batch, heads, width]. A row that sees no key gets zeros.
void decode(Context& context, const Decoding& decoding, void* out);

}  // namespace hk::attention
