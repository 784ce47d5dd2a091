#include "scale.h"

void scale(const float* x, float* out, int64_t count, float factor, void*) {
  for (int64_t i = 0; i < count; ++i) out[i] = x[i] * factor;
}
