#include <torch/csrc/stable/accelerator.h>
#include <torch/csrc/stable/library.h>
#include <torch/csrc/stable/tensor.h>

#include "registration.h"
#include "scale.h"

using torch::headeronly::ScalarType;
using torch::stable::Tensor;

static void scale_into(Tensor x, double factor, Tensor out) {
  for (const Tensor& tensor : {x, out}) {
    STD_TORCH_CHECK(tensor.scalar_type() == ScalarType::Float && tensor.is_contiguous() &&
                        tensor.numel() == x.numel() && tensor.get_device_index() == x.get_device_index(),
                    "expected x and out as contiguous float32 tensors of one size, on one device");
  }
  void* stream = nullptr;
#ifdef CUDA_KERNEL
  const torch::stable::accelerator::DeviceGuard guard(x.get_device_index());
  TORCH_ERROR_CODE_CHECK(aoti_torch_get_current_cuda_stream(x.get_device_index(), &stream));
#endif
  scale(static_cast<const float*>(x.data_ptr()), static_cast<float*>(out.data_ptr()), x.numel(), factor, stream);
}

STABLE_TORCH_LIBRARY_EXPAND(TORCH_EXTENSION_NAME, library) {
  library.def("scale_into(Tensor x, float factor, Tensor(a!) out) -> ()");
}

#ifdef CUDA_KERNEL
STABLE_TORCH_LIBRARY_IMPL_EXPAND(TORCH_EXTENSION_NAME, CUDA, library) {
#else
STABLE_TORCH_LIBRARY_IMPL_EXPAND(TORCH_EXTENSION_NAME, CPU, library) {
#endif
  library.impl("scale_into", TORCH_BOX(&scale_into));
}

REGISTER_EXTENSION(TORCH_EXTENSION_NAME)
