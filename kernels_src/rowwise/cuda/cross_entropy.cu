// A block takes a token.
#include "common/cuda/cross_entropy.cuh"
#include "decoder.h"

namespace hk::rowwise {
namespace {

constexpr int kThreads = 512;

template <class T>
__device__ __forceinline__ LossRow<T> own_row(const Logits& logits, int64_t label) {
  return {logits.loss, static_cast<const T*>(logits.data) + blockIdx.x * logits.rows.width, int(logits.rows.width),
          label};
}

template <class T>
__global__ void __launch_bounds__(kThreads, 2) loss_kernel(const __grid_constant__ Logits logits, float* losses) {
  follow_previous_kernel();
  const int64_t label = logits.labels[blockIdx.x];
  const TokenLoss result = label == logits.loss.ignore_index ? TokenLoss{} : own_row<T>(logits, label).forward();
  if (threadIdx.x == 0) losses[blockIdx.x] = result.loss, logits.normalizers[blockIdx.x] = result.normalizer;
}

template <class T>
__global__ void __launch_bounds__(kThreads, 2)
    gradient_kernel(const __grid_constant__ Logits logits, const float* grad_losses, T* grad_logits) {
  follow_previous_kernel();
  const int64_t label = logits.labels[blockIdx.x];
  const LossRow<T> row = own_row<T>(logits, label);
  grad_logits += blockIdx.x * logits.rows.width;
  if (label == logits.loss.ignore_index) return row.clear(grad_logits);
  row.backward(logits.normalizers[blockIdx.x], grad_losses[blockIdx.x] * logits.loss.scale, grad_logits);
}

}  // namespace

void cross_entropy(Context& context, const Logits& logits, float* losses) {
  const Launcher launch(context);
  with_type(logits.rows.dtype, [&]<class T>(T) {
    launch(loss_kernel<T>, {logits.rows.count, LossRow<T>::threads_for(logits.rows.width, kThreads)}, logits, losses);
  });
}

void cross_entropy_backward(Context& context, const Logits& logits, const float* grad_losses, void* grad_logits) {
  const Launcher launch(context);
  with_type(logits.rows.dtype, [&]<class T>(T) {
    launch(gradient_kernel<T>, {logits.rows.count, LossRow<T>::threads_for(logits.rows.width, kThreads)}, logits,
           grad_losses, static_cast<T*>(grad_logits));
  });
}

}  // namespace hk::rowwise
