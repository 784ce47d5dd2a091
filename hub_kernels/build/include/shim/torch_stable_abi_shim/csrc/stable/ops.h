// Hugging Face's shim is a copy of torch's wrappers under another name. This gives it the wrappers of the torch at
// hand.
#pragma once

#include <torch/csrc/stable/ops.h>

#include "macros.h"

namespace torch_stable_abi_shim {
using namespace torch::stable;
}
