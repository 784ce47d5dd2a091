// The loss's passes of gemm.h, but for the products in `negatives`.
#include <algorithm>

#include "finish.cuh"

namespace hk::gemm {
namespace {

// Scratch memory, at any number of labels. With a product's splits, it stays under 128 MiB on an H100.
constexpr int64_t kGradsBytes = 100 << 20, kTileLossBytes = 8 << 20;

constexpr int kSumThreads = 1024, kSumRows = 4;

// A thread block adds the tiles' losses to those of kSumRows rows.
__global__ void __launch_bounds__(kSumThreads) add_tile_losses(const float* by_tile, int tiles, int rows, float* loss) {
  __shared__ float by_warp[kSumThreads / kWarpSize][kSumRows];
  follow_previous_kernel();
  const int row = blockIdx.x * kSumRows + threadIdx.x % kSumRows;
  float sum = 0;
#pragma unroll 16
  for (int tile = threadIdx.x / kSumRows; tile < (row < rows ? tiles : 0); tile += kSumThreads / kSumRows) {
    sum += by_tile[int64_t(tile) * rows + row];
  }
  sum = warp_sum<kWarpSize, kSumRows>(sum);
  if (own_lane() < kSumRows) by_warp[threadIdx.x / kWarpSize][threadIdx.x % kSumRows] = sum;
  __syncthreads();
  if (threadIdx.x >= kSumRows || row >= rows) return;
  for (int warp = 1; warp < kSumThreads / kWarpSize; ++warp) sum += by_warp[warp][threadIdx.x];
  loss[row] += sum;
}

constexpr int kPositiveWarps = 16;

// A warp's dot product. It mostly waits for memory, so it loads whole vectors where it can.
template <class T>
__device__ __forceinline__ float warp_dot(const T* a, const T* b, int count) {
  const int lane = own_lane();
  const bool aligned = (reinterpret_cast<uintptr_t>(a) | reinterpret_cast<uintptr_t>(b)) % sizeof(uint4) == 0;
  const int whole = aligned ? count / kVectorSize * kVectorSize : 0;
  float sum = 0;
#pragma unroll 1
  for (int col = lane * kVectorSize; col < whole; col += kWarpSize * kVectorSize) prefetch(b + col);
#pragma unroll 1
  for (int col = lane * kVectorSize; col < whole; col += kWarpSize * kVectorSize) {
    sum += dot(widen<T>(load_vector(a + col)), widen<T>(load_vector(b + col)));
  }
#pragma unroll 4
  for (int col = whole + lane; col < count; col += kWarpSize) sum = fmaf(float(a[col]), float(b[col]), sum);
  return warp_sum(sum);
}

// A thread block takes one row, and its warps take that row's ids in turn.
template <class T>
__global__ void __launch_bounds__(kPositiveWarps* kWarpSize)
    correct_positives(const Logits logits, const Positives positives, const Terms terms) {
  __shared__ float by_warp[kPositiveWarps];
  follow_previous_kernel();
  const int row = blockIdx.x, warp = threadIdx.x / kWarpSize, lane = own_lane();
  const int64_t* ids = positives.ids + row * positives.most;
  const T* x = static_cast<const T*>(logits.x.at(row, 0));
  float sum = 0;
  for (int64_t slot = warp; slot < positives.most; slot += kPositiveWarps) {
    const int64_t id = ids[slot];
    if (id < -1 || id >= positives.all_labels) sum = NAN;
    if (id < positives.first_label || id >= positives.first_label + logits.weight.rows) continue;
    bool repeated = false;
    for (int64_t earlier = lane; earlier < slot; earlier += kWarpSize) repeated |= ids[earlier] == id;
    if (__any_sync(kAllLanes, repeated)) continue;

    const int label = id - positives.first_label;
    const T* weight = static_cast<const T*>(logits.weight.at(label, 0));
    const float logit = warp_dot(x, weight, logits.x.cols) + bias_of<T>(logits.bias, label, logits.weight.rows);
    sum += logit;
    if (terms.grads.data && lane == 0) {
      *static_cast<T*>(terms.grads.at(label, row)) = T(-scale_of(terms, row) * sigmoid(-logit));
    }
  }
  if (lane == 0) by_warp[warp] = sum;
  __syncthreads();
  if (threadIdx.x > 0 || !terms.loss) return;
  for (int other = 1; other < kPositiveWarps; ++other) sum += by_warp[other];
  terms.loss[row] -= sum;
}

constexpr int kLanesPerLabel = 8, kLabelThreads = 256;

template <class T>
__global__ void __launch_bounds__(kLabelThreads)
    sum_label_grads(const Matrix grads, const Vector out, const Epilogue epilogue) {
  follow_previous_kernel();
  const int64_t label = (int64_t(blockIdx.x) * kLabelThreads + threadIdx.x) / kLanesPerLabel;
  const int count = label < grads.rows ? grads.cols : 0;
  float sum = 0;
#pragma unroll 4
  for (int col = threadIdx.x % kLanesPerLabel * kVectorSize; col < count; col += kLanesPerLabel * kVectorSize) {
    const Floats values = widen<T>(load_vector(grads.at(label, col)));
#pragma unroll
    for (int i = 0; i < kVectorSize; ++i) sum += col + i < count ? values[i] : 0;
  }
  sum = warp_sum<kLanesPerLabel>(sum);
  if (count == 0 || threadIdx.x % kLanesPerLabel) return;
  void* target = static_cast<char*>(out.data) + label * size_of(out.dtype);
  Finish(epilogue, out.dtype).single<T>(target, out.dtype, sum, label, kBiasColumn);
}

void launch_negatives(const Launcher& launch, const Negatives& negatives, Dtype dtype) {
#ifdef HK_TIER_SM90A
  if (suits_sm90(launch, negatives.x, negatives.weight)) return sm90::negatives(launch, negatives, dtype);
#endif
  sm80::negatives(launch, negatives, dtype);
}

}  // namespace

void negatives(Context& context, const Logits& logits, const Terms& terms) {
  const Launcher launch(context);
  const int64_t labels = logits.weight.rows, rows = logits.x.rows;
  const int64_t most_tiles =
      std::clamp<int64_t>(kTileLossBytes / sizeof(float) / rows, 1, ceil_div(labels, kTileLabels));
  Terms part = terms;
  if (terms.loss) part.loss = context.scratch<float>(most_tiles * rows);
  for (int64_t first = 0; first < labels; first += most_tiles * kTileLabels) {
    const int64_t count = std::min(most_tiles * kTileLabels, labels - first);
    Vector bias = logits.bias;
    if (bias.data) bias.data = static_cast<char*>(bias.data) + first * size_of(bias.dtype);
    if (terms.grads.data) part.grads = terms.grads.row_range(first, count);
    launch_negatives(launch, {Factor(logits.x), Factor(logits.weight.row_range(first, count)), bias, part},
                     logits.x.dtype);
    if (!terms.loss) continue;
    launch(add_tile_losses, {ceil_div(rows, kSumRows), kSumThreads}, part.loss, int(ceil_div(count, kTileLabels)),
           int(rows), terms.loss);
  }
}

void positives(Context& context, const Logits& logits, const Positives& positives, const Terms& terms) {
  const Launcher launch(context);
  with_half_type(logits.x.dtype, [&](auto type) {
    launch(correct_positives<decltype(type)>, {logits.x.rows, kPositiveWarps * kWarpSize}, logits, positives, terms);
  });
}

void sum_rows(Context& context, const Matrix& grads, const Vector& out, const Epilogue& epilogue) {
  const Launcher launch(context);
  with_half_type(grads.dtype, [&](auto type) {
    launch(sum_label_grads<decltype(type)>, {ceil_div(grads.rows * kLanesPerLabel, kLabelThreads), kLabelThreads},
           grads, out, epilogue);
  });
}

// Where it can, this gives each multiprocessor the same number of tiles.
int64_t labels_at_once(Context& context, int64_t rows, int64_t, Dtype dtype) {
  const int64_t most = std::max<int64_t>(kGradsBytes / (round_up(rows, kGradsAlign) * size_of(dtype)), 1);
  const int64_t round = Launcher(context).multiprocessors * kTileLabels;
  return most < round ? most : most / round * round;
}

}  // namespace hk::gemm
