#include "mimo/trapezoid.h"

namespace hk::ssm::mimo {

template <class Pass>
void trapezoid(Context&, const Pass& pass) {
  for (int64_t token = 0; token < pass.batch * pass.length; ++token) {
    for (int64_t head = 0; head < pass.heads; ++head) pass.compute(token, head);
  }
}

template void trapezoid(Context&, const TrapezoidWeights&);
template void trapezoid(Context&, const TrapezoidGrads&);

}  // namespace hk::ssm::mimo
