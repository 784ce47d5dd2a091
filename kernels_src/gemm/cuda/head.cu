// Only the device knows how many tokens count. So the host launches the work of every chunk, and each kernel reads how
// much of it there is.
#include "head.h"

#include "common/cuda/cross_entropy.cuh"
#include "kernels.cuh"

namespace hk::gemm {
namespace {

constexpr int kListThreads = 1024, kRowThreads = 256;
constexpr int kRowAlign = 256;    // a multiple of both tiers' tile heights, and of a step's depth
constexpr int kColumnAlign = 64;  // rows of scratch memory start at cache lines

// The work of one chunk. Its rows past the tokens are zeros, up to `logits.rows`.
struct Work {
  int tokens;
  Extent logits, grad_x, grad_weight, grad_bias;
};

// The products' sizes for a full chunk.
struct Sizes {
  int chunk, chunks, width, classes;
  Tiling grad_x;
};

__device__ __forceinline__ Work work_of(const Sizes& sizes, int tokens, bool is_first) {
  if (tokens <= 0 && !is_first) return {};  // the first chunk writes the parameters' gradients in any case
  const int rows = min(round_up(max(tokens, 1), kRowAlign), sizes.chunk), row_steps = ceil_div(rows, kStepDepth);
  const int class_steps = ceil_div(sizes.classes, kStepDepth);
  return {tokens,
          {rows, ceil_div(sizes.width, kStepDepth), 1},
          {rows, class_steps, splits_for(sizes.grad_x, rows, sizes.width, class_steps)},
          {sizes.classes, row_steps, 1},
          {1, row_steps, 1}};
}

// One block lists the tokens that count, in their order, and gives the others a loss of zero.
__global__ void __launch_bounds__(kListThreads)
    list_tokens(Head head, Sizes sizes, int* order, Work* work, float* losses) {
  __shared__ int counts[kListThreads / kWarpSize];
  const int warp = threadIdx.x / kWarpSize;
  follow_previous_kernel();

  int listed = 0;
  for (int first = 0; first < head.x.rows; first += kListThreads) {
    const int token = first + threadIdx.x;
    const bool counts_in = token < head.x.rows && head.labels[token] != head.loss.ignore_index;
    const unsigned lanes = __ballot_sync(kAllLanes, counts_in);
    if (own_lane() == 0) counts[warp] = __popc(lanes);
    __syncthreads();
    const int before = __reduce_add_sync(kAllLanes, own_lane() < warp ? counts[own_lane()] : 0);
    if (counts_in) order[listed + before + __popc(lanes & (1u << own_lane()) - 1)] = token;
    if (token < head.x.rows) losses[token] = 0;
    listed += __reduce_add_sync(kAllLanes, counts[own_lane()]);
    __syncthreads();
  }
  for (int chunk = threadIdx.x; chunk < sizes.chunks; chunk += kListThreads) {
    work[chunk] = work_of(sizes, min(listed - chunk * sizes.chunk, sizes.chunk), chunk == 0);
  }
}

// The kernels below have a block for each of its rows.
struct Chunk {
  const Work* work;
  const int* order;
  Matrix x, logits;
  Matrix ones;  // [1, rows], whose product with G is the bias's gradient

  __device__ __forceinline__ bool has_token() const { return blockIdx.x < work->tokens; }
  __device__ __forceinline__ bool has_row() const { return blockIdx.x < work->logits.rows; }
};

// Fills a row from `source`, or with zeros if that is null. The target is aligned.
__device__ __forceinline__ void copy_row(void* target, const void* source, int count) {
  const int vectors = reinterpret_cast<uintptr_t>(source) % sizeof(uint4) ? 0 : count / kVectorSize;
  for (int i = threadIdx.x; i < vectors; i += blockDim.x) {
    static_cast<uint4*>(target)[i] = source ? static_cast<const uint4*>(source)[i] : uint4{};
  }
  for (int i = vectors * kVectorSize + threadIdx.x; i < count; i += blockDim.x) {
    static_cast<uint16_t*>(target)[i] = source ? static_cast<const uint16_t*>(source)[i] : 0;
  }
}

// The logits start as the bias, and the product adds to them.
template <class T>
__global__ void __launch_bounds__(kRowThreads) gather(Head head, Chunk chunk) {
  follow_previous_kernel();
  if (!chunk.has_row()) return;
  copy_row(chunk.x.at(blockIdx.x, 0), chunk.has_token() ? head.x.at(chunk.order[blockIdx.x], 0) : nullptr, head.x.cols);
  if (head.bias) copy_row(chunk.logits.at(blockIdx.x, 0), head.bias, head.weight.rows);
  if (threadIdx.x == 0) static_cast<T*>(chunk.ones.data)[blockIdx.x] = T(1.f);
}

template <class T>
__global__ void __launch_bounds__(kMostLossThreads)
    find_losses(const __grid_constant__ Head head, Chunk chunk, float* losses, bool want_grads) {
  follow_previous_kernel();
  if (!chunk.has_row()) return;
  T* logits = static_cast<T*>(chunk.logits.at(blockIdx.x, 0));
  const int token = chunk.has_token() ? chunk.order[blockIdx.x] : -1;
  const LossRow<T> row(head.loss, logits, head.weight.rows, token < 0 ? 0 : head.labels[token]);
  if (token < 0) return want_grads ? row.clear(logits) : void();
  const TokenLoss result = row.forward();
  if (threadIdx.x == 0) losses[token] = result.loss;
  if (want_grads)
    row.backward(result.normalizer, lift_of(head.x.dtype) * (head.token_scale ? head.token_scale[token] : 1), logits);
}

__global__ void __launch_bounds__(kRowThreads) scatter(Chunk chunk, const float* parts, float* grad_x) {
  follow_previous_kernel();
  if (!chunk.has_token()) return;
  const Extent extent = chunk.work->grad_x;
  const int64_t width = chunk.x.cols;
#pragma unroll 4
  for (int column = threadIdx.x; column < width; column += kRowThreads) {
    float sum = 0;
    for (int split = 0; split < extent.splits; ++split)
      sum += parts[(split * extent.rows + blockIdx.x) * width + column];
    grad_x[chunk.order[blockIdx.x] * width + column] = sum;
  }
}

template <class T>
__global__ void __launch_bounds__(kRowThreads) rescale_kernel(T* values, int64_t count, const float* factor) {
  constexpr int kBatch = 4, kSize = kVectorSize;
  follow_previous_kernel();
  const float scale = *factor;
  if (scale == 1) return;
  const int64_t thread = int64_t(blockIdx.x) * kRowThreads + threadIdx.x, stride = int64_t(gridDim.x) * kRowThreads;
  const int64_t vectors = count / kSize;
  for (int64_t first = thread; first < vectors; first += kBatch * stride) {
    hk::Vector<T> held[kBatch];
    const auto for_each = [&](auto function) {
      repeat<kBatch>([&](int k) {
        if (first + k * stride < vectors) function(held[k], values + (first + k * stride) * kSize);
      });
    };
    for_each([&](auto& vector, T* place) { vector = vector.once(place); });
    for_each([&](auto& vector, T* place) { vector.store(place, [&](int i) { return vector[i] * scale; }); });
  }
  if (const int64_t rest = vectors * kSize + thread; rest < count) values[rest] = T(float(values[rest]) * scale);
}

Matrix scratch_matrix(Context& context, int64_t rows, int64_t cols, Dtype dtype) {
  const int64_t stride = round_up(cols, kColumnAlign);
  return {context.scratch<uint16_t>(rows * stride), rows, cols, stride, 1, dtype};
}

template <class T>
void run_chunks(const Launcher& launch, const Head& head, float* losses, const HeadGrads& grads) {
  Context& context = launch.context;
  const int64_t tokens = head.x.rows, width = head.x.cols, classes = head.weight.rows;
  const int rows = std::min(head.chunk, tokens), chunks = ceil_div(tokens, rows);
  const Dtype dtype = head.x.dtype;
  int* order = context.scratch<int>(tokens);
  Work* work = context.scratch<Work>(chunks);
  Chunk chunk{work, order, scratch_matrix(context, rows, width, dtype), scratch_matrix(context, rows, classes, dtype),
              scratch_matrix(context, 1, rows, dtype)};

  const Scalar alpha{head.loss.scale / lift_of(dtype)};
  const Product logits = product_of(chunk.x, head.weight.transposed(), chunk.logits, {{1}, {head.bias ? 1.f : 0.f}});
  Product grad_x = product_of(chunk.logits, head.weight, {nullptr, rows, width, width, 1, Dtype::kFloat32}, {alpha});
  const Tiling tiling = tiling_for(launch, grad_x);
  if (grads.x) {
    const int64_t split_rows = tiling.at_once / ceil_div(width, tiling.cols) * tiling.rows;
    grad_x.out.data = context.scratch<float>(std::max<int64_t>(rows, split_rows) * width);
    launch.clear(grads.x, tokens * width);
  }
  const Matrix grad_bias{grads.bias, 1, classes, classes, 1, Dtype::kFloat32};
  const auto multiply = [&](Product product, const Extent* live) {
    product.live = live;
    launch_product(launch, product);
  };

  launch(list_tokens, {1, kListThreads}, head, Sizes{rows, chunks, int(width), int(classes), tiling}, order, work,
         losses);
  for (int index = 0; index < chunks; ++index, ++chunk.work, chunk.order += rows) {
    const Epilogue gathering{alpha, {index ? 1.f : 0.f}};
    launch(gather<T>, {rows, kRowThreads}, head, chunk);
    multiply(logits, &chunk.work->logits);
    launch(find_losses<T>, {rows, LossRow<T>::threads_for(classes, kMostLossThreads)}, head, chunk, losses,
           grads.any());
    if (grads.x) {
      multiply(grad_x, &chunk.work->grad_x);
      launch(scatter, {rows, kRowThreads}, chunk, static_cast<const float*>(grad_x.out.data), grads.x);
    }
    if (grads.weight.data) {
      multiply(product_of(chunk.logits.transposed(), chunk.x, grads.weight, gathering), &chunk.work->grad_weight);
    }
    if (grads.bias) multiply(product_of(chunk.ones, chunk.logits, grad_bias, gathering), &chunk.work->grad_bias);
  }
}

}  // namespace

void head_loss(Context& context, const Head& head, float* losses, const HeadGrads& grads) {
  const Launcher launch(context);
  with_half_type(head.x.dtype, [&]<class T>(T) { run_chunks<T>(launch, head, losses, grads); });
}

void rescale(Context& context, const Vector& values, int64_t count, const float* factor) {
  const Launcher launch(context);
  const int64_t blocks = std::min<int64_t>(ceil_div(count, kRowThreads * kVectorSize), 8 * launch.multiprocessors);
  with_half_type(values.dtype, [&]<class T>(T) {
    launch(rescale_kernel<T>, {blocks, kRowThreads}, static_cast<T*>(values.data), count, factor);
  });
}

}  // namespace hk::gemm
