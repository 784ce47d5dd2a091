// Shares rows among torch's threads.
#pragma once

#include <array>
#include <cfloat>
#include <cmath>

#include "common/cpu/memory.h"
#include "common/cpu/parallel.h"
#include "common/cpu/simd.h"
#include "rowwise.h"

namespace hk::rowwise {

// The rows from `first` up to `last`, which one task does in order.
struct Span {
  int64_t first, last, width;
};

inline int threads_for(const Rows& rows) {
  return std::min<int64_t>(cpu::threads_for(rows.count * rows.width), rows.count);
}

// Calls body(span, task, thread) for `tasks` even spans, none of them empty. The result is about to be written in full.
template <class Body>
void for_each_span(const Rows& rows, void* result, int64_t tasks, int threads, const Body& body) {
  cpu::prefer_huge_pages(result, rows.count * rows.width * size_of(rows.dtype));
  cpu::parallel_tasks(tasks, threads, [&](int64_t task, int thread) {
    body(Span{rows.count * task / tasks, rows.count * (task + 1) / tasks, rows.width}, task, thread);
  });
}

// Floats for a row, in whole cache lines, so that any vector that starts in the row fits.
inline int64_t padded(int64_t width) { return round_up(width, cpu::kCacheLineFloats); }

}  // namespace hk::rowwise
