// The loss of one row of logits and its gradient, by a thread block of whole warps.
#pragma once

#include <algorithm>
#include <cfloat>

#include "common/cross_entropy.h"
#include "common/cuda/pack.cuh"

namespace hk {

constexpr int kMostLossThreads = 1024;

template <class T>
class LossRow {
 public:
  static constexpr int kSize = Vector<T>::kSize, kBatch = 4;  // vectors that a thread loads at once

  static int threads_for(int64_t classes, int most) {
    return std::min<int64_t>(round_up(ceil_div(classes, kBatch * kSize), kWarpSize), most);
  }

  // The row is cut into a body of aligned vectors and the few elements before and after it, which threads take one
  // each.
  __device__ __forceinline__ LossRow(const CrossEntropy& loss, const T* logits, int classes, int64_t label)
      : loss_(loss), logits_(logits), classes_(classes), label_(uint64_t(label) < classes ? int(label) : -1) {
    head_ = min(int(-(reinterpret_cast<uintptr_t>(logits) / sizeof(T)) % kSize), classes);
    vectors_ = (classes - head_) / kSize;
    edge_ = threadIdx.x + (threadIdx.x < head_ ? 0 : vectors_ * kSize);
  }

  // Every thread gets the result, and all have read the whole row by then.
  __device__ __forceinline__ TokenLoss forward() const { return loss_.cap ? forward<true>() : forward<false>(); }

  // Writes factor * d loss / d (scale * logit). `grads` is aligned like the logits, and may be the same memory.
  __device__ __forceinline__ void backward(Normalizer normalizer, float factor, T* grads) const {
    if (label_ < 0) factor = NAN;
    loss_.cap ? backward<true>(normalizer, factor, grads) : backward<false>(normalizer, factor, grads);
  }

  __device__ __forceinline__ void clear(T* grads) const {
    if (edge_ < classes_) grads[edge_] = T(0.f);
    for (int index = threadIdx.x; index < vectors_; index += blockDim.x) Vector<T>{}.put(grads + column(index));
  }

 private:
  struct Totals {
    float peak, sum, z_sum;  // `sum` is of exp(z - peak)
  };

  static __device__ __forceinline__ float exp_below(float z, float peak) { return fast_exp2((z - peak) * kLog2E); }

  __device__ __forceinline__ int column(int vector) const { return head_ + vector * kSize; }

  // Near zero the series keeps the relative precision, which a large cap would bring out.
  template <bool kCapped>
  __device__ __forceinline__ float z_of(float logit) const {
    if (!kCapped) return loss_.scale * logit;
    const float u = __fdividef(loss_.scale, loss_.cap) * logit;
    return loss_.cap * (fabsf(u) < 0.04f ? fmaf(u * u, -u / 3, u) : fmaf(2, precise_sigmoid(2 * u), -1));
  }

  // Calls function(vector, index) for a thread's vectors of one batch, after it has loaded them all.
  template <class Function>
  __device__ __forceinline__ void for_each_in_batch(int first, Function function) const {
    Vector<T> held[kBatch];
    repeat<kBatch>([&](int k) {
      const int index = first + k * blockDim.x;
      if (index < vectors_) held[k] = Vector<T>::once(logits_ + column(index));
    });
    repeat<kBatch>([&](int k) {
      const int index = first + k * blockDim.x;
      if (index < vectors_) function(held[k], index);
    });
  }

  // A thread sums against its own running peak, which starts finite so that -inf weighs nothing.
  template <bool kCapped>
  __device__ __forceinline__ TokenLoss forward() const {
    const float chosen = label_ < 0 ? NAN : z_of<kCapped>(float(logits_[label_]));
    Totals own{-FLT_MAX, 0, 0};
    const auto add = [&]<class Pack>(const Pack& pack, int) {
      float z[Pack::kSize], peak = own.peak, sum = 0, z_sum = 0;
      repeat<Pack::kSize>([&](int i) { peak = fmaxf(peak, z[i] = z_of<kCapped>(pack[i])); });
      repeat<Pack::kSize>([&](int i) { sum += exp_below(z[i], peak), z_sum += z[i]; });
      own = {peak, fmaf(own.sum, exp_below(own.peak, peak), sum), own.z_sum + z_sum};
    };
    if (edge_ < classes_) add(Scalar<T>::once(logits_ + edge_), 0);
    for (int first = threadIdx.x; first < vectors_; first += kBatch * blockDim.x) for_each_in_batch(first, add);

    __shared__ Totals warps[kMostLossThreads / kWarpSize];
    own = over_warp(own);
    if (own_lane() == 0) warps[threadIdx.x / kWarpSize] = own;
    __syncthreads();
    const Totals all = over_warp(own_lane() < blockDim.x / kWarpSize ? warps[own_lane()] : Totals{-FLT_MAX, 0, 0});
    return token_loss(loss_, {all.peak, all.sum > 0 ? logf(all.sum) : NAN}, chosen, all.z_sum / classes_);
  }

  static __device__ __forceinline__ Totals over_warp(const Totals& own) {
    const float peak = warp_max(own.peak);
    return {peak, warp_sum(own.sum * exp_below(own.peak, peak)), warp_sum(own.z_sum)};
  }

  // It goes from the row's end to its start, where it finds in L2 what the forward pass has read last.
  template <bool kCapped>
  __device__ __forceinline__ void backward(Normalizer normalizer, float factor, T* grads) const {
    const float share = factor * expf(-normalizer.log_sum), floor = factor * loss_.smoothing / classes_;
    const float target = factor * (1 - loss_.smoothing), per_cap = kCapped ? __fdividef(1, loss_.cap) : 0;
    const auto write = [&]<class Pack>(const Pack& pack, int first) {
      Pack::store(grads + first, [&](int i) {
        const float z = z_of<kCapped>(pack[i]);
        float grad = fmaf(exp_below(z, normalizer.peak), share, -floor);
        if (i == label_ - first) grad -= target;
        return kCapped ? grad * fmaf(-z * per_cap, z * per_cap, 1) : grad;
      });
    };
    if (edge_ < classes_) write(Scalar<T>::once(logits_ + edge_), edge_);
    const int step = kBatch * blockDim.x;
    for (int first = vectors_ / step * step + threadIdx.x; first >= 0; first -= step) {
      for_each_in_batch(first, [&](const Vector<T>& vector, int index) { write(vector, column(index)); });
    }
  }

  const CrossEntropy& loss_;
  const T* logits_;
  int classes_, label_;  // -1 for a label outside the classes
  int head_, vectors_, edge_;
};

}  // namespace hk
