// The one place where CPU kernels call torch.
#include "parallel.h"

#include <torch/csrc/stable/c/shim.h>

#include <algorithm>
#include <atomic>

#include "common/check.h"

namespace hk::cpu {

int threads_for(int64_t elements) {
  constexpr int64_t kElementsPerThread = 1 << 15;
  uint32_t threads = 1;
  HK_CHECK(torch_get_num_threads(&threads) == AOTI_TORCH_SUCCESS, "torch did not report its number of threads");
  return std::clamp<int64_t>(elements / kElementsPerThread, 1, threads);
}

void run_tasks(int64_t tasks, int threads, void (*run)(const void*, int64_t, int), const void* closure) {
  std::atomic<int64_t> next{0};
  auto work = [&](int thread) {
    for (int64_t task; (task = next.fetch_add(1, std::memory_order_relaxed)) < tasks;) run(closure, task, thread);
  };
  if (threads == 1 || tasks <= 1) return work(0);
  const auto enter = [](int64_t thread, int64_t, void* shared) { (*static_cast<decltype(work)*>(shared))(thread); };
  HK_CHECK(torch_parallel_for(0, std::min<int64_t>(threads, tasks), 1, enter, &work) == AOTI_TORCH_SUCCESS,
           "a CPU kernel's thread failed, probably for lack of memory; use a smaller batch or fewer threads");
}

}  // namespace hk::cpu
