// Integer helpers for host and device code.
#pragma once

#ifdef __CUDACC__
#define HK_HOST_DEVICE __host__ __device__ __forceinline__
#else
#define HK_HOST_DEVICE inline
#endif

namespace hk {

template <class Int, class Step>
HK_HOST_DEVICE constexpr Int ceil_div(Int value, Step step) {
  return (value + step - 1) / step;
}

template <class Int, class Step>
HK_HOST_DEVICE constexpr Int round_up(Int value, Step step) {
  return ceil_div(value, step) * step;
}

}  // namespace hk
