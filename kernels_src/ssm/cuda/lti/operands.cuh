// What the time-invariant scan's kernels feed to the tensor cores.
//
// Every product is in TF32, which holds bf16 and fp16 values exactly, and a state of any size. With fp32 signals it
// takes three products. The order of a sum's terms is free, so along the depth of a product lane l holds terms
// 2 * (l % 4) and the next, as it does along the columns of a result. A result is thus an operand as it stands.
#pragma once

#include "common/cuda/launch.cuh"
#include "common/cuda/memory.cuh"
#include "common/cuda/sm80/mma.cuh"
#include "lti/passes.h"

namespace hk::ssm::lti {

constexpr int kBlockSize = kLtiBlock * kLtiBlock;

// A slice is eight channels of one step. A thread has this many in flight.
constexpr int kSlicesAtOnce = 8;

// A block is one warp. In a result, a lane has rows own_row() and 8 more, and columns own_pair() and 1 more.
__device__ __forceinline__ int own_row() { return threadIdx.x / 4; }
__device__ __forceinline__ int own_pair() { return threadIdx.x % 4 * 2; }

__device__ __forceinline__ float nearest_tf32(float value) {
  return __uint_as_float(sm80::round_to_tf32(__float_as_uint(value)));
}

// A lane's values of a left (4) or right (2) operand, for signals of type T.
template <class T, int kCount>
struct Operand {
  static constexpr bool kSplit = std::is_same_v<T, float>;
  uint32_t high[kCount], low[kCount];

  // Signals and the extended system need no rounding unless they are split.
  template <bool kRound = kSplit>
  __device__ __forceinline__ void set(int i, float value) {
    const float rounded = kRound ? nearest_tf32(value) : value;
    high[i] = __float_as_uint(rounded);
    if constexpr (kSplit) low[i] = __float_as_uint(value - rounded);
  }
};

template <class T>
__device__ __forceinline__ Operand<T, 4> left_operand(float2 upper, float2 lower) {
  Operand<T, 4> left;
  left.set(0, upper.x), left.set(1, lower.x), left.set(2, upper.y), left.set(3, lower.y);
  return left;
}

template <class T>
__device__ __forceinline__ Operand<T, 4> left_operand(const float (&result)[4]) {
  Operand<T, 4> left;
#pragma unroll
  for (int i = 0; i < 4; ++i) left.template set<true>(i, result[i % 2 * 2 + i / 2]);
  return left;
}

template <class T>
__device__ __forceinline__ Operand<T, 2> right_operand(float2 pair) {
  Operand<T, 2> right;
  right.set(0, pair.x), right.set(1, pair.y);
  return right;
}

// sums += left @ right. Tensor cores truncate their sums, so sums that are long or precise are taken outside them.
template <bool kLongSum = false, class T>
__device__ __forceinline__ void add_product(float (&sums)[4], const Operand<T, 4>& left, const Operand<T, 2>& right) {
  if constexpr (kLongSum || Operand<T, 4>::kSplit) {
    float product[4] = {};
    if constexpr (Operand<T, 4>::kSplit) {
      sm80::mma<float>(product, left.low, right.high[0], right.high[1]);
      sm80::mma<float>(product, left.high, right.low[0], right.low[1]);
    }
    sm80::mma<float>(product, left.high, right.high[0], right.high[1]);
#pragma unroll
    for (int i = 0; i < 4; ++i) sums[i] += product[i];
  } else {
    sm80::mma<float>(sums, left.high, right.high[0], right.high[1]);
  }
}

// The lane's row and pair of columns in a block of the extended b or c.
__device__ __forceinline__ float2 own_values(const float* block) {
  return *reinterpret_cast<const float2*>(block + own_row() * kLtiBlock + own_pair());
}

__device__ __forceinline__ float state_at(const float* state, int n, const LtiSweep& sweep) {
  return state && n < sweep.states ? state[n] : 0;
}

// One row of a signal. It is zero beyond its steps and channels.
template <class T>
class RowReader {
 public:
  __device__ __forceinline__ RowReader(const LtiSweep& sweep, const LtiSignal& signal, int64_t head, const LtiRow& row)
      : first_(static_cast<const T*>(signal.data) + sweep.offset(signal, head, row)),
        step_stride_(sweep.stride(signal)),
        channel_stride_(signal.channel_stride),
        steps_(row.steps),
        channels_(sweep.channels) {}

  // Always loads, from the nearest place that exists: without branches, a thread's loads are in flight together.
  __device__ __forceinline__ float operator()(int step, int channel) const {
    const int near_step = max(min(step, steps_ - 1), 0), near_channel = min(channel, channels_ - 1);
    const float value = float(first_[near_step * step_stride_ + near_channel * channel_stride_]);
    return __uint_as_float(__float_as_uint(value) & -uint32_t((step < steps_) & (channel < channels_)));
  }

  __device__ __forceinline__ float2 own_values(int step, int slice) const {
    const int channel = slice * kLtiBlock + own_pair();
    return {(*this)(step, channel), (*this)(step, channel + 1)};
  }

  // Brings some steps to L2, shared out among the lanes of the row.
  template <int kSteps>
  __device__ __forceinline__ void announce(int first_step) const {
#pragma unroll
    for (int i = 0; i < kSteps; i += 4) {
      const int step = first_step + i + threadIdx.x % 4;
      if (step < steps_) prefetch(first_ + step * step_stride_);
    }
  }

 private:
  const T* first_;
  int64_t step_stride_, channel_stride_;
  int steps_, channels_;
};

// Calls function(T{}, slices), with the count of a step's slices as an integral constant.
template <class Function>
void with_signal_type(const LtiLayout& layout, Function function) {
  const auto with_slices = [&](auto value) {
    switch (layout.padded_channels / kLtiBlock) {
      case 1: return function(value, std::integral_constant<int, 1>{});
      case 2: return function(value, std::integral_constant<int, 2>{});
      case 4: return function(value, std::integral_constant<int, 4>{});
      default: return function(value, std::integral_constant<int, kLtiMaxChannels / kLtiBlock>{});
    }
  };
  layout.dtype == Dtype::kFloat32 ? with_slices(float{}) : with_half_type(layout.dtype, with_slices);
}

}  // namespace hk::ssm::lti
