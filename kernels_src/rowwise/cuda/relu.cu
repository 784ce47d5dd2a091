#include "common/arithmetic.h"
#include "common/cuda/pack.cuh"
#include "rowwise.h"

namespace hk::rowwise {
namespace {

constexpr int kThreads = 128;

// Several vectors a thread start and end a pass up to 1 us sooner on an H100, but slow a long one by 3%.
constexpr int kShortPassPacks = 4, kShortPassBytes = 64 << 20;

__device__ __forceinline__ float gated(float gate, float value) { return gate <= 0 ? 0 : value; }

template <class T, bool kOwnGate, int kPacks>
__global__ void __launch_bounds__(kThreads)
    keep_positive_kernel(int64_t count, const T* gate, const T* values, T* result) {
  constexpr int kPerBlock = kThreads * kPacks * Vector<T>::kSize;
  const int64_t start = int64_t(blockIdx.x) * kPerBlock;
  follow_previous_kernel();

  if (count - start < kPerBlock) {
#pragma unroll 4
    for (int64_t i = start + threadIdx.x; i < count; i += kThreads) {
      result[i] = T(gated(float(gate[i]), float(values[i])));
    }
    return;
  }
  const auto at = [&](int k) { return start + (k * kThreads + threadIdx.x) * Vector<T>::kSize; };
  Vector<T> gates[kPacks];
  repeat<kPacks>([&](int k) { gates[k] = Vector<T>::once(gate + at(k)); });
  repeat<kPacks>([&](int k) {
    const Vector<T> held = kOwnGate ? gates[k] : Vector<T>::once(values + at(k));
    Vector<T>::store(result + at(k), [&](int i) { return gated(gates[k][i], held[i]); });
  });
}

}  // namespace

void keep_positive(Context& context, const Rows& rows, const void* gate, const void* values, void* result) {
  const Launcher launch(context);
  const int64_t count = rows.count * rows.width;
  with_type(rows.dtype, [&]<class T>(T) {
    const int packs = gate == values && count * sizeof(T) <= kShortPassBytes ? kShortPassPacks : 1;
    const auto kernel = gate != values ? keep_positive_kernel<T, false, 1>
                        : packs == 1   ? keep_positive_kernel<T, true, 1>
                                       : keep_positive_kernel<T, true, kShortPassPacks>;
    launch(kernel, {ceil_div(count, kThreads * packs * Vector<T>::kSize), kThreads}, count, static_cast<const T*>(gate),
           static_cast<const T*>(values), static_cast<T*>(result));
  });
}

}  // namespace hk::rowwise
