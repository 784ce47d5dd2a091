#include "common/cuda/any_dtype.cuh"
#include "common/cuda/launch.cuh"
#include "sinks.h"

namespace hk::attention {
namespace {

constexpr int kThreads = 256, kWarps = kThreads / kWarpSize;
constexpr int kPackBytes = 16;
constexpr int kPartTokens = 128;  // that one block sums for one head

// What a thread loads at once.
template <class T, int kCount>
struct alignas(sizeof(T) * kCount) Pack {
  using Value = T;
  static constexpr int kSize = kCount;
  T values[kCount];
};

// Calls function(Pack{}) with packs of 16 bytes if all the byte counts that are or-ed in `bytes` allow it.
template <class Function>
void with_pack(Dtype dtype, int64_t bytes, Function function) {
  with_type(dtype, [&]<class T>(T) {
    bytes % kPackBytes == 0 ? function(Pack<T, kPackBytes / sizeof(T)>{}) : function(Pack<T, 1>{});
  });
}

template <class P>
__global__ void __launch_bounds__(kThreads)
    add_sinks_kernel(Rows rows, Strided out, const float* lse, Sinks sinks, P* new_out, float* new_lse) {
  using T = typename P::Value;
  const int64_t index = int64_t(blockIdx.x) * kThreads + threadIdx.x, packs = rows.width / P::kSize;
  const int64_t row = index / packs, column = index % packs, token = row / rows.heads, head = row % rows.heads;
  follow_previous_kernel();
  if (token >= rows.tokens()) return;

  P pack = reinterpret_cast<const P*>(static_cast<const T*>(out.data) + out.offset(rows, token, head))[column];
  const int64_t at = rows.lse_index(token, head);
  const Share share = share_with_sink(lse[at], sinks.data ? load_value(sinks.data, sinks.dtype, head) : -INFINITY);
  repeat<P::kSize>([&](int i) { pack.values[i] = T(float(pack.values[i]) * share.of_keys); });
  new_out[index] = pack;
  if (column == 0) new_lse[at] = share.lse;
}

// `parts` is [parts, heads], and each block writes one.
template <class P>
__global__ void __launch_bounds__(kThreads)
    grad_parts_kernel(Rows rows, const P* grad_out, const P* out, const float* lse, Sinks sinks, float* parts) {
  __shared__ float warp_sums[kWarps];
  const int64_t head = blockIdx.x % rows.heads, first = blockIdx.x / rows.heads * kPartTokens;
  const int64_t packs = rows.width / P::kSize, left = rows.tokens() - first;
  const int64_t count = (left < kPartTokens ? left : kPartTokens) * packs;
  follow_previous_kernel();

  const float sink = load_value(sinks.data, sinks.dtype, head);
  float sum = 0;
  for (int64_t place = threadIdx.x; place < count; place += kThreads) {
    const int64_t token = first + place / packs, index = (token * rows.heads + head) * packs + place % packs;
    const P grad = grad_out[index], result = out[index];
    float dot = 0;
    repeat<P::kSize>([&](int i) { dot = fmaf(float(grad.values[i]), float(result.values[i]), dot); });
    sum -= expf(sink - lse[rows.lse_index(token, head)]) * dot;
  }
  sum = warp_sum(sum);
  if (own_lane() == 0) warp_sums[threadIdx.x / kWarpSize] = sum;
  __syncthreads();
  sum = warp_sum<kWarps>(warp_sums[threadIdx.x % kWarps]);
  if (threadIdx.x == 0) parts[blockIdx.x] = sum;
}

// A block is one warp, for one head.
__global__ void sum_parts_kernel(const float* parts, int64_t count, Dtype dtype, void* grad_sinks) {
  follow_previous_kernel();
  float sum = 0;
  for (int64_t part = threadIdx.x; part < count; part += kWarpSize) sum += parts[part * gridDim.x + blockIdx.x];
  sum = warp_sum(sum);
  if (threadIdx.x == 0) store_value(grad_sinks, dtype, blockIdx.x, sum);
}

}  // namespace

void add_sinks(Context& context, const Rows& rows, const Strided& out, const float* lse, const Sinks& sinks,
               void* new_out, float* new_lse) {
  const Launcher launch(context);
  const int64_t steps = (rows.width | out.batch_stride | out.token_stride | out.head_stride) * size_of(rows.dtype);
  with_pack(rows.dtype, steps | reinterpret_cast<intptr_t>(out.data), [&]<class P>(P) {
    const int64_t packs = rows.tokens() * rows.heads * (rows.width / P::kSize);
    launch(add_sinks_kernel<P>, {ceil_div(packs, kThreads), kThreads}, rows, out, lse, sinks, static_cast<P*>(new_out),
           new_lse);
  });
}

void sinks_grad(Context& context, const Rows& rows, const void* grad_out, const void* out, const float* lse,
                const Sinks& sinks, void* grad_sinks) {
  const Launcher launch(context);
  const int64_t count = ceil_div(rows.tokens(), kPartTokens);
  float* parts = context.scratch<float>(count * rows.heads);
  with_pack(rows.dtype, rows.width * size_of(rows.dtype), [&]<class P>(P) {
    launch(grad_parts_kernel<P>, {count * rows.heads, kThreads}, rows, static_cast<const P*>(grad_out),
           static_cast<const P*>(out), lse, sinks, parts);
  });
  launch(sum_parts_kernel, {rows.heads, kWarpSize}, parts, count, sinks.dtype, grad_sinks);
}

}  // namespace hk::attention
