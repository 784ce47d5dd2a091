#include "backward.cuh"

namespace hk::mra {
template struct Passes<Float32, Level::kFine>;
template struct Passes<Float32, Level::kCoarse>;
}  // namespace hk::mra
