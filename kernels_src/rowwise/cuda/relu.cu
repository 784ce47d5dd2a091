#include "common/arithmetic.h"
#include "pack.cuh"
#include "rowwise.h"

namespace hk::rowwise {
namespace {

constexpr int kThreads = 128;

template <class T>
constexpr int kPerBlock = kThreads * Vector<T>::kSize;

__device__ __forceinline__ float gated(float gate, float value) { return gate <= 0 ? 0 : value; }

template <class T, bool kOwnGate>
__global__ void __launch_bounds__(kThreads)
    keep_positive_kernel(int64_t count, const T* gate, const T* values, T* result) {
  const int64_t start = int64_t(blockIdx.x) * kPerBlock<T>;
  follow_previous_kernel();

  if (count - start < kPerBlock<T>) {
#pragma unroll 4
    for (int64_t i = start + threadIdx.x; i < count; i += kThreads) {
      result[i] = T(gated(float(gate[i]), float(values[i])));
    }
    return;
  }
  const int64_t first = start + threadIdx.x * Vector<T>::kSize;
  const Vector<T> gates = Vector<T>::once(gate + first), held = kOwnGate ? gates : Vector<T>::once(values + first);
  Vector<T>::store(result + first, [&](int i) { return gated(gates[i], held[i]); });
}

}  // namespace

void keep_positive(Context& context, const Rows& rows, const void* gate, const void* values, void* result) {
  const Launcher launch(context);
  const int64_t count = rows.count * rows.width;
  with_type(rows.dtype, [&]<class T>(T) {
    launch(gate == values ? keep_positive_kernel<T, true> : keep_positive_kernel<T, false>,
           {ceil_div(count, kPerBlock<T>), kThreads}, count, static_cast<const T*>(gate), static_cast<const T*>(values),
           static_cast<T*>(result));
  });
}

}  // namespace hk::rowwise
