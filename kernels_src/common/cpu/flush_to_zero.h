// A state that only decays ends up subnormal, and may stay so. Many CPUs take a hundred cycles for each such product.
#pragma once

#ifdef __x86_64__
#include <xmmintrin.h>
#endif

namespace hk::cpu {

// While this lives, the thread's subnormal results become zero.
class FlushToZero {
#ifdef __x86_64__
 public:
  FlushToZero() { _MM_SET_FLUSH_ZERO_MODE(_MM_FLUSH_ZERO_ON); }
  ~FlushToZero() { _MM_SET_FLUSH_ZERO_MODE(before_); }

 private:
  unsigned before_ = _MM_GET_FLUSH_ZERO_MODE();
#endif
};

}  // namespace hk::cpu
