// What a kernel gets from the framework besides its operands.
#pragma once

#include <cstdint>

namespace hk {

enum class Dtype { kFloat32, kBFloat16, kFloat16 };

constexpr int64_t size_of(Dtype dtype) { return dtype == Dtype::kFloat32 ? 4 : 2; }

// Lives for one op call. On CUDA the operands' device is current throughout.
class Context {
 public:
  int device = 0;
  void* stream = nullptr;  // a cudaStream_t; null on CPU

  // Uninitialised memory on the operands' device, aligned to 64 bytes, valid for all work of this call.
  virtual void* scratch_bytes(int64_t bytes) = 0;

  template <class T>
  T* scratch(int64_t count) {
    return static_cast<T*>(scratch_bytes(count * static_cast<int64_t>(sizeof(T))));
  }

 protected:
  ~Context() = default;
};

}  // namespace hk
