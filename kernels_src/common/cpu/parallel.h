// Tasks on torch's thread pool.
#pragma once

#include <cstdint>

#include "common/arithmetic.h"

namespace hk::cpu {

// With this many, the last tasks leave the other threads idle only briefly.
constexpr int64_t kTasksPerThread = 4;

// The size, a multiple of `step`, that cuts `total` into the fewest parts of at most `limit`, all about equal.
inline int64_t even_size(int64_t total, int64_t limit, int64_t step = 1) {
  return round_up(ceil_div(total, ceil_div(total, limit)), step);
}

// How many threads are worth waking for work that touches this many elements.
int threads_for(int64_t elements);

void run_tasks(int64_t tasks, int threads, void (*run)(const void* closure, int64_t task, int thread),
               const void* closure);

// Calls body(task, thread) for each task in [0, tasks), with thread in [0, threads). Thread i starts with task i, so an
// even split finds its data in the cache where torch's own split left it. Then a free thread takes the next task, so
// long tasks should come first, and no result may depend on the thread.
template <class Body>
void parallel_tasks(int64_t tasks, int threads, const Body& body) {
  const auto run = [](const void* closure, int64_t task, int thread) {
    (*static_cast<const Body*>(closure))(task, thread);
  };
  run_tasks(tasks, threads, run, &body);
}

}  // namespace hk::cpu
