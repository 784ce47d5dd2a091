// How sequences are cut into chunks, each of which has a slot in the scratch memory.
#pragma once

#include "common/cuda/launch.cuh"
#include "common/cuda/numeric.cuh"
#include "delta.h"

namespace hk::delta {

constexpr int kChunkLength = 64;

// A packed sequence may waste one slot, and so its first follows from its bound alone. The bounds must rise.
inline int64_t slot_count(const Rule& rule) {
  return rule.cu_seqlens ? rule.length / kChunkLength + rule.sequences
                         : int64_t(rule.batch) * ceil_div(rule.length, kChunkLength);
}

struct Sequence {
  Span tokens;
  int first_slot;

  __device__ __forceinline__ Sequence(const Rule& rule, int index) : tokens(rule.span(index)) {
    first_slot = rule.cu_seqlens ? tokens.begin / kChunkLength + index : index * ceil_div(rule.length, kChunkLength);
  }

  __device__ __forceinline__ int chunks() const { return ceil_div(tokens.end - tokens.begin, kChunkLength); }

  __device__ __forceinline__ Span chunk(int index) const {
    const int begin = tokens.begin + index * kChunkLength;
    return {tokens.row, begin, min(begin + kChunkLength, tokens.end)};
  }
};

// The chunk in a slot. If the slot is wasted, it has no tokens.
__device__ __forceinline__ Span chunk_in(const Rule& rule, int slot) {
  int index = rule.cu_seqlens ? 0 : slot / ceil_div(rule.length, kChunkLength);
  for (int past = rule.cu_seqlens ? rule.sequences : 0; past - index > 1;) {
    const int middle = index + (past - index) / 2;
    (Sequence(rule, middle).first_slot <= slot ? index : past) = middle;
  }
  const Sequence sequence(rule, index);
  return slot < sequence.first_slot ? Span{} : sequence.chunk(slot - sequence.first_slot);
}

__device__ __forceinline__ int count_of(const Span& span) { return span.end - span.begin; }

// What q or k is multiplied by.
__device__ __forceinline__ float norm_factor(const Rule& rule, float sum_of_squares) {
  return rule.normalize_qk ? rsqrtf(sum_of_squares + kNormEpsilon) : 1;
}

// The states at the two ends of a pass over each sequence. Either may be null.
struct Ends {
  const float* start;
  float* finish;
};

// The operands of delta.h's backward, but for the rule.
struct Backward {
  const float* first_state;
  Heads grad_y;
  const float* grad_last_state;
  Gradients gradients;
};

// The two ways to run the rule, whose bounds must rise. What is in no sequence is left unwritten, or gets junk.
namespace chunked {  // on tensor cores, in bf16
constexpr int kMostKeyWidth = 128;
void forward(const Launcher& launch, const Rule& rule, const Ends& states, void* y);
void backward(const Launcher& launch, const Rule& rule, const Backward& call);
}  // namespace chunked

namespace recurrent {  // token by token in fp32, for any call
void forward(const Launcher& launch, const Rule& rule, const Ends& states, void* y);
void backward(const Launcher& launch, const Rule& rule, const Backward& call);
}  // namespace recurrent

}  // namespace hk::delta
