// The passes are spread over three files, so that they compile side by side.
#include "backward.cuh"

namespace hk::mra {
template struct Passes<BFloat16, Level::kFine>;
template struct Passes<Float16, Level::kFine>;
}  // namespace hk::mra
