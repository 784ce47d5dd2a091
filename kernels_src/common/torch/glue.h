// The part of a binding that every kernel needs, on torch's stable ABI.
#pragma once

#include <torch/csrc/stable/accelerator.h>
#include <torch/csrc/stable/library.h>
#include <torch/csrc/stable/ops.h>
#include <torch/csrc/stable/tensor.h>

#include <string>
#include <vector>

#include "common/check.h"
#include "common/context.h"

// One more level of macros, so that the namespace and the dispatch key may be macros themselves.
#define HK_LIBRARY(name, library) STABLE_TORCH_LIBRARY(name, library)
#define HK_LIBRARY_IMPL(name, key, library) STABLE_TORCH_LIBRARY_IMPL(name, key, library)

#ifdef CUDA_KERNEL
#define HK_DISPATCH_KEY CUDA
#else
#define HK_DISPATCH_KEY CPU
#endif

namespace hk {

using torch::headeronly::ScalarType;
using torch::stable::Tensor;
using Shape = std::initializer_list<int64_t>;

template <class Sizes>
std::string shape_text(const Sizes& sizes) {
  std::string text;
  for (int64_t size : sizes) text += (text.empty() ? "" : ", ") + (size < 0 ? "any" : std::to_string(size));
  return "[" + text + "]";
}

inline Dtype dtype_of(const Tensor& tensor, const char* name) {
  switch (tensor.scalar_type()) {
    case ScalarType::Float: return Dtype::kFloat32;
    case ScalarType::BFloat16: return Dtype::kBFloat16;
    case ScalarType::Half: return Dtype::kFloat16;
    default: fail("expected ", name, " in float32, bfloat16 or float16, got ", toString(tensor.scalar_type()));
  }
}

// One op call. Its first tensor fixes the device; the others are checked against it.
class Call final : public Context {
 public:
  static constexpr int64_t kAnySize = -1;

  explicit Call(const Tensor& first) : first_(first) {
#ifdef CUDA_KERNEL
    device = first.get_device_index();
    guard_.emplace(device);
    TORCH_ERROR_CODE_CHECK(aoti_torch_get_current_cuda_stream(device, &stream));
#endif
  }

  void check(const Tensor& tensor, const char* name, Shape shape, ScalarType dtype) const {
    const auto sizes = tensor.sizes();
    const auto fits = [](int64_t wanted, int64_t size) { return wanted == kAnySize || wanted == size; };
    HK_CHECK(std::equal(shape.begin(), shape.end(), sizes.begin(), sizes.end(), fits),  //
             "expected ", name, " of shape ", shape_text(shape), ", got ", shape_text(sizes));
    HK_CHECK(tensor.scalar_type() == dtype,  //
             "expected ", name, " in ", toString(dtype), ", got ", toString(tensor.scalar_type()));
#ifdef CUDA_KERNEL
    HK_CHECK(tensor.is_cuda() && tensor.get_device_index() == device, "expected ", name, " on cuda:", device);
#else
    HK_CHECK(tensor.is_cpu(), "expected ", name, " on the CPU");
#endif
  }

  // The stable ABI drops the allocator's message. Batch-size finders look for the words used here.
  Tensor empty(Shape shape, ScalarType dtype) const {
    try {
      return torch::stable::new_empty(first_, shape, dtype);
    } catch (const std::runtime_error&) {
      fail(first_.is_cuda() ? "CUDA out of memory." : "DefaultCPUAllocator: can't allocate memory.",
           " Tried to allocate ", shape_text(shape), " in ", toString(dtype), "; use a smaller batch");
    }
  }

  // The tensor's elements in row-major order. A strided tensor is copied, and the copy lives as long as the call.
  const void* dense(const Tensor& tensor) {
    return tensor.is_contiguous() ? tensor.data_ptr() : keep(torch::stable::contiguous(tensor));
  }

  void* keep(Tensor tensor) { return kept_.emplace_back(std::move(tensor)).data_ptr(); }

  void* scratch_bytes(int64_t bytes) override { return keep(empty({bytes}, ScalarType::Byte)); }

 private:
  Tensor first_;
  std::optional<torch::stable::accelerator::DeviceGuard> guard_;
  std::vector<Tensor> kept_;
};

}  // namespace hk
