#include "mimo/step_sizes.h"

#include "common/cpu/rows.h"

namespace hk::ssm::mimo {

void step_sizes(Context&, const StepSizes& sizes) {
  const auto read = [](const View& view, int64_t offset) {
    float value;
    cpu::load_row(&value, static_cast<const char*>(view.data) + offset * size_of(view.dtype), view.dtype, 1);
    return value;
  };
  for (int64_t index = 0; index < sizes.batch * sizes.heads; ++index) sizes.compute(index, read);
}

}  // namespace hk::ssm::mimo
