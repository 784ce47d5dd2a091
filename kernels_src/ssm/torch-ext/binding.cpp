// Each family of ops defines its schemas and registers its implementations in a file of its own.
#include "common/torch/glue.h"

namespace hk::ssm::ops {

using Library = torch::stable::detail::StableLibrary;

}  // namespace hk::ssm::ops

HK_LIBRARY(TORCH_EXTENSION_NAME, library) {
}

HK_LIBRARY_IMPL(TORCH_EXTENSION_NAME, HK_DISPATCH_KEY, library) {
}
