// Each token gathers and sums its own rows, so there are no atomics and the order of the sum is fixed.
#include "common/cuda/memory.cuh"
#include "kernels.cuh"

namespace hk::moe {
namespace {

constexpr int kThreads = 128;

// One thread makes 8 values of one token, with kBatch rows in flight.
template <class T, int kBatch>
__global__ void __launch_bounds__(kThreads) combine_rows(const T* rows, const int* slot_row, Scores scores, T* out,
                                                         int top_k, int width, int blocks_per_token) {
  follow_previous_kernel();
  const int64_t token = blockIdx.x / blocks_per_token;
  const int col = (blockIdx.x % blocks_per_token * kThreads + threadIdx.x) * kVectorSize;
  if (col >= width) return;

  Floats sum{};
  for (int first = 0; first < top_k; first += kBatch) {
    int row[kBatch];
    float score[kBatch];
    uint4 values[kBatch];
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      const int64_t slot = token * top_k + min(first + i, top_k - 1);
      row[i] = first + i < top_k ? slot_row[slot] : -1;
      score[i] = score_of<T>(scores, slot);
    }
#pragma unroll
    for (int i = 0; i < kBatch; ++i) values[i] = row[i] < 0 ? uint4{} : load_once(rows + int64_t(row[i]) * width + col);
#pragma unroll
    for (int i = 0; i < kBatch; ++i) add_scaled(sum, row[i] < 0 ? 0 : score[i], widen<T>(values[i]));
  }
  store_vector(out + token * width + col, narrow<T>(sum));
}

}  // namespace

void combine(const Launcher& launch, const Matrix& rows, const Routing& routing, const Scores& scores,
             const Matrix& out) {
  const int blocks_per_token = ceil_div(out.cols, kThreads * kVectorSize);
  with_half_type(out.dtype, [&](auto type) {
    using T = decltype(type);
    launch(routing.top_k <= 2 ? combine_rows<T, 2> : combine_rows<T, 8>, {out.rows * blocks_per_token, kThreads},
           static_cast<const T*>(rows.data), routing.slot_row, scores, static_cast<T*>(out.data), int(routing.top_k),
           int(out.cols), blocks_per_token);
  });
}

}  // namespace hk::moe
