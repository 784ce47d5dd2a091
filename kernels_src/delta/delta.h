// The gated delta rule, over pointers and sizes. cpu/ and cuda/ each implement it.
//
// Each value head of each sequence has a state S [key_width, value_width], and for each token:
//
//   S = exp(g) * S                  g is one number, or with `channel_decay` one for each row of S
//   S = S + beta * k (v - S^T k)^T
//   y = scale * S^T q
//
// With `normalize_qk`, q and k are first multiplied by rsqrt(their sum of squares + kNormEpsilon).
// g is at most 0. It may be -inf, which clears the state, and whose gradient is 0.
//
// Every size is at least 1. Results are dense, arrive uninitialised, and have the same bits on every run.
#pragma once

#include <cstdint>

#include "common/arithmetic.h"
#include "common/context.h"

namespace hk::delta {

constexpr int64_t kMostWidth = 256;               // of a head
constexpr int64_t kMostCount = int64_t(1) << 30;  // of batch * length, and of sequences * heads
constexpr int64_t kCudaWidthStep = 8;             // On CUDA both widths are multiples of this.
constexpr float kNormEpsilon = 1e-6f;

// A view [batch, length, heads, width] whose last axis is dense. Strides count elements, and may be 0.
// On CUDA the address and the strides are multiples of 16 bytes, and so is the address of every dense operand.
struct Heads {
  const void* data;
  int64_t batch_stride, token_stride, head_stride;

  HK_HOST_DEVICE int64_t index(int64_t row, int64_t token, int64_t head) const {
    return row * batch_stride + token * token_stride + head * head_stride;
  }
};

// The tokens [begin, end) of a row of the batch.
struct Span {
  int row, begin, end;
};

struct Rule {
  Dtype dtype;  // of q, k, v and y, and of their gradients
  int batch, length, key_heads, heads, key_width, value_width;
  Heads q, k;         // [batch, length, key_heads, key_width]. Value head h uses key head h / group().
  Heads v;            // [batch, length, heads, value_width]
  const float* g;     // dense [batch, length, heads], or with `channel_decay` [batch, length, heads, key_width]
  const float* beta;  // dense [batch, length, heads]
  bool channel_decay, normalize_qk;
  float scale;
  // Null if each row is one sequence. Otherwise the batch is 1, and these [sequences + 1] bounds are on the device.
  // A token that is in no sequence gets zeros in y and in every gradient. Bounds that don't rise may give any result,
  // but no access outside the operands.
  const int32_t* cu_seqlens;
  int sequences;

  HK_HOST_DEVICE int group() const { return heads / key_heads; }
  HK_HOST_DEVICE int64_t token_index(int64_t row, int64_t token) const { return row * length + token; }

  // Where a head starts in a state, which is dense fp32 [sequences, heads, key_width, value_width].
  HK_HOST_DEVICE int64_t state_index(int64_t sequence, int64_t head) const {
    return (sequence * heads + head) * key_width * value_width;
  }

  // It may be empty, and lies within the row whatever the bounds are.
  HK_HOST_DEVICE Span span(int sequence) const {
    if (!cu_seqlens) return {sequence, 0, length};
    const int first = cu_seqlens[sequence], last = cu_seqlens[sequence + 1];
    const int begin = first < 0 ? 0 : first < length ? first : length;
    return {0, begin, last < begin ? begin : last < length ? last : length};
  }
};

// y is [batch, length, heads, value_width]. A null `first_state` means zeros, and a null `last_state` is not wanted.
// An empty sequence's last state is its first.
void forward(Context& context, const Rule& rule, const float* first_state, void* y, float* last_state);

// Each has the shape and the dtype of its operand. Those of q and k are summed over a group's heads.
struct Gradients {
  void *q, *k, *v;
  float *g, *beta;
  float* first_state;  // null if that is
};

// Computes again what it needs of the forward pass. A null `grad_last_state` means zeros.
void backward(Context& context, const Rule& rule, const float* first_state, const Heads& grad_y,
              const float* grad_last_state, const Gradients& gradients);

// `forward` for a length of 1 and no bounds, with the state updated in place.
void step(Context& context, const Rule& rule, float* state, void* y);

}  // namespace hk::delta
