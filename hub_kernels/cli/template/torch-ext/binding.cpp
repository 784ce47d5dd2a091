#include <torch/csrc/stable/accelerator.h>
#include <torch/csrc/stable/library.h>
#include <torch/csrc/stable/ops.h>
#include <torch/csrc/stable/tensor.h>

#include "registration.h"
#include "scale.h"

using torch::headeronly::ScalarType;
using torch::stable::Tensor;

static Tensor scale_op(Tensor x, double factor) {
  STD_TORCH_CHECK(x.scalar_type() == ScalarType::Float, "expected x in float32");
  void* stream = nullptr;
#ifdef CUDA_KERNEL
  const torch::stable::accelerator::DeviceGuard guard(x.get_device_index());
  TORCH_ERROR_CODE_CHECK(aoti_torch_get_current_cuda_stream(x.get_device_index(), &stream));
#endif
  const Tensor dense = torch::stable::contiguous(x);
  Tensor out = torch::stable::new_empty(dense, dense.sizes());
  scale(static_cast<const float*>(dense.data_ptr()), static_cast<float*>(out.data_ptr()), dense.numel(), factor, stream);
  return out;
}

STABLE_TORCH_LIBRARY_EXPAND(TORCH_EXTENSION_NAME, library) { library.def("scale(Tensor x, float factor) -> Tensor"); }

#ifdef CUDA_KERNEL
STABLE_TORCH_LIBRARY_IMPL_EXPAND(TORCH_EXTENSION_NAME, CUDA, library) { library.impl("scale", TORCH_BOX(&scale_op)); }
#else
STABLE_TORCH_LIBRARY_IMPL_EXPAND(TORCH_EXTENSION_NAME, CPU, library) { library.impl("scale", TORCH_BOX(&scale_op)); }
#endif

REGISTER_EXTENSION(TORCH_EXTENSION_NAME)
