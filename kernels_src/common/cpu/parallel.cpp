// The one place where CPU kernels call torch.
#include "parallel.h"

#include <torch/csrc/stable/c/shim.h>

#include <algorithm>
#include <atomic>
#include <exception>

#include "common/check.h"

namespace hk::cpu {

int threads_for(int64_t elements) {
  constexpr int64_t kElementsPerThread = 1 << 15;
  uint32_t threads = 1;
  HK_CHECK(torch_get_num_threads(&threads) == AOTI_TORCH_SUCCESS, "torch did not report its number of threads");
  return std::clamp<int64_t>(elements / kElementsPerThread, 1, threads);
}

void run_tasks(int64_t tasks, int threads, void (*run)(const void*, int64_t, int), const void* closure) {
  const int64_t started = std::clamp<int64_t>(tasks, 1, threads);
  std::atomic<int64_t> next{started};
  // The stable ABI would drop an exception's type and message, so the first is carried past it.
  std::exception_ptr failure;
  std::atomic_flag failed;
  auto work = [&](int thread) {
    try {
      for (int64_t task = thread; task < tasks; task = next.fetch_add(1, std::memory_order_relaxed)) {
        run(closure, task, thread);
      }
    } catch (...) {
      if (!failed.test_and_set()) failure = std::current_exception();
    }
  };
  // One of torch's threads may get several of ours, as it does within another parallel region.
  const auto enter = [](int64_t first, int64_t last, void* shared) {
    for (int64_t thread = first; thread < last; ++thread) (*static_cast<decltype(work)*>(shared))(thread);
  };
  if (started == 1) {
    work(0);
  } else {
    HK_CHECK(torch_parallel_for(0, started, 1, enter, &work) == AOTI_TORCH_SUCCESS, "torch's thread pool failed");
  }
  if (failure) std::rethrow_exception(failure);
}

}  // namespace hk::cpu
