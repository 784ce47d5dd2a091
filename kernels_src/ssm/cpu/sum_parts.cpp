#include "sum_parts.h"

#include "common/cpu/parallel.h"
#include "common/cpu/simd.h"

namespace hk::ssm {
namespace {

// There is too little to sum for wider vectors to matter.
#define HK_SIMD_BITS 128
#include "common/cpu/vector.h"
// This one builds on the former.
#include "common/cpu/float16.h"

template <class T>
void sum_group(const Parts& parts, int64_t group, void* out) {
  for (int64_t i = 0; i < parts.width; i += kLanes) {
    Floats total{};
    for (int64_t part = 0; part < parts.count; ++part) {
      total += load(parts.data + (part * parts.groups + group) * parts.group_stride + i, parts.width - i);
    }
    store(static_cast<T*>(out) + group * parts.width + i, total, parts.width - i);
  }
}

}  // namespace

void sum_parts(Context&, const Parts& parts, void* out, Dtype dtype) {
  const int threads = hk::cpu::threads_for(parts.count * parts.groups * parts.width);
  hk::cpu::parallel_tasks(parts.groups, threads, [&](int64_t group, int) {
    with_type(dtype, [&]<class T>(T) { sum_group<T>(parts, group, out); });
  });
}

}  // namespace hk::ssm
