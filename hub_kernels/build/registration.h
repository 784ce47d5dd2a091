// The macros that bindings written for Hugging Face's builder expect from this header.
#pragma once

// Some bindings count on what Python.h brings in. Nothing here calls Python.
#if __has_include(<Python.h>)
#include <Python.h>
#endif

#define HUB_KERNELS_PASTE(a, b) a##b
#define HUB_KERNELS_QUOTE(a) #a
#define CONCAT(a, b) HUB_KERNELS_PASTE(a, b)
#define STRINGIFY(a) HUB_KERNELS_QUOTE(a)

// One more level of macros, so that the name may be a macro itself.
#define TORCH_LIBRARY_EXPAND(name, library) TORCH_LIBRARY(name, library)
#define TORCH_LIBRARY_IMPL_EXPAND(name, key, library) TORCH_LIBRARY_IMPL(name, key, library)
#define STABLE_TORCH_LIBRARY_EXPAND(name, library) STABLE_TORCH_LIBRARY(name, library)
#define STABLE_TORCH_LIBRARY_IMPL_EXPAND(name, key, library) STABLE_TORCH_LIBRARY_IMPL(name, key, library)

// The library is opened by torch.ops.load_library, so it needs no Python module around it.
#define REGISTER_EXTENSION(name)
