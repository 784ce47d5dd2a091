// The macros of Hugging Face's shim, as those of the torch at hand.
#pragma once

#include <torch/csrc/stable/macros.h>
#include <torch/headeronly/util/shim_utils.h>

#define TORCH_STABLE_ABI_SHIM_CUDA_CHECK STD_CUDA_CHECK
#define TORCH_STABLE_ABI_SHIM_CUDA_KERNEL_LAUNCH_CHECK STD_CUDA_KERNEL_LAUNCH_CHECK
#define TORCH_STABLE_ABI_SHIM_TORCH_ERROR_CODE_CHECK TORCH_ERROR_CODE_CHECK
