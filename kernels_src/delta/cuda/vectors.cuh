// q and k outside the tensor cores: a warp takes one token of one key head.
#pragma once

#include "chunks.cuh"
#include "common/cuda/any_dtype.cuh"

namespace hk::delta {

constexpr int kVectorWarps = 4, kVectorThreads = kVectorWarps * kWarpSize;

inline int64_t token_count(const Rule& rule) { return int64_t(rule.batch) * rule.length; }

inline Grid grid_of_vectors(const Rule& rule) {
  return {ceil_div(token_count(rule) * rule.key_heads, kVectorWarps), kVectorThreads};
}

// A warp's q and k as they were given. A lane has every 32nd channel.
struct GivenVectors {
  static constexpr int kCount = kMostWidth / kWarpSize;

  int64_t index, token;
  int key_head;
  bool exists;
  float values[2][kCount] = {}, norms[2];

  __device__ __forceinline__ explicit GivenVectors(const Rule& rule)
      : index(int64_t(blockIdx.x) * kVectorWarps + threadIdx.x / kWarpSize),
        token(index / rule.key_heads),
        key_head(index % rule.key_heads),
        exists(token < int64_t(rule.batch) * rule.length) {
    if (!exists) return;
    repeat<2>([&](int which) {
      const Heads& heads = which == 0 ? rule.q : rule.k;
      const int64_t first = heads.index(int(token) / rule.length, int(token) % rule.length, key_head);
      float squares = 0;
      for_each_channel(
          rule, [&](int i, int channel) { values[which][i] = load_value(heads.data, rule.dtype, first + channel); });
      repeat<kCount>([&](int i) { squares += values[which][i] * values[which][i]; });
      norms[which] = norm_factor(rule, warp_sum(squares));
    });
  }

  template <class Function>
  static __device__ __forceinline__ void for_each_channel(const Rule& rule, Function function) {
    repeat<kCount>([&](int i) {
      if (const int channel = i * kWarpSize + own_lane(); channel < rule.key_width) function(i, channel);
    });
  }

  // Calls function(token * heads + head) for the value heads.
  template <class Function>
  __device__ __forceinline__ void for_each_head(const Rule& rule, Function function) const {
    for (int member = 0; member < rule.group(); ++member) function(index * rule.group() + member);
  }
};

// q and k after their norms and the scale, or the gradients of those. Both are dense [tokens, key_heads, key_width].
struct KeyVectors {
  float *q, *k;

  static KeyVectors scratch(const Launcher& launch, const Rule& rule) {
    const int64_t count = token_count(rule) * rule.key_heads * rule.key_width;
    return {launch.context.scratch<float>(count), launch.context.scratch<float>(count)};
  }
};

// Makes the gradients of q and k as they were given.
void through_norms(const Launcher& launch, const Rule& rule, const KeyVectors& grads, const Gradients& results);

}  // namespace hk::delta
