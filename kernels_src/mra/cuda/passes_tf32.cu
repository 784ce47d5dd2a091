#include "backward.cuh"

namespace hk::mra {
template struct Passes<Tf32, Level::kFine>;
template struct Passes<Tf32, Level::kCoarse>;
}  // namespace hk::mra
