// For a binding that gets its op namespace when it is linked: see name.cpp.
#pragma once

#include_next <registration.h>

extern "C" const char* hub_kernels_namespace(const char* name);

#define HUB_KERNELS_LIBRARY(kind, name, key, library, fill)                                                            \
  static void fill(torch::Library&);                                                                                   \
  [[maybe_unused]] static const bool CONCAT(fill, _done) = [] {                                                        \
    static torch::Library held(torch::Library::kind, hub_kernels_namespace(STRINGIFY(name)), key, __FILE__, __LINE__); \
    fill(held);                                                                                                        \
    return true;                                                                                                       \
  }();                                                                                                                 \
  void fill(torch::Library& library)

#undef TORCH_LIBRARY_EXPAND
#undef TORCH_LIBRARY_IMPL_EXPAND
#define TORCH_LIBRARY_EXPAND(name, library) \
  HUB_KERNELS_LIBRARY(DEF, name, std::nullopt, library, CONCAT(hub_kernels_fill_, __COUNTER__))
#define TORCH_LIBRARY_IMPL_EXPAND(name, key, library) \
  HUB_KERNELS_LIBRARY(IMPL, name, c10::DispatchKey::key, library, CONCAT(hub_kernels_fill_, __COUNTER__))
