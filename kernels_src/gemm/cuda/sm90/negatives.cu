// The logits on wgmma, as [rows, labels], and the loss and its gradient straight from the registers.
#include "cuda/logistic.cuh"
#include "tiles.cuh"

namespace hk::gemm::sm90 {
namespace {

static_assert(kTileWidth == kTileLabels && kTileWidth / 4 <= SoftplusSum::kMostTerms);

template <class T, bool kLoss, bool kGrads>
struct LogitTiles : Factors {
  CUtensorMap grads{};
  Vector bias;
  Terms terms;
  int rows, labels;

  explicit LogitTiles(const Negatives& negatives)
      : Factors(negatives.x, negatives.weight, negatives.weight.lines,
                {negatives.x.lines, ceil_div(negatives.x.length, kStepDepth), 1}),
        bias(negatives.bias),
        terms(negatives.terms),
        rows(negatives.x.lines),
        labels(negatives.weight.lines) {
    if (kGrads) grads = map_of(terms.grads.data, labels, terms.grads.row_stride, terms.grads.row_stride);
  }

  __device__ __forceinline__ int result_stages() const { return kGrads; }

  __device__ __forceinline__ void consume(Consumer<TileRing>& consumer, const Tile& tile) const {
    // These loads pass while the product runs. The lanes of a column share out its biases.
    float biases[4], scales[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      biases[i] = bias_of<T>(bias, tile.col() + i / 2 * 64 + 2 * own_lane() + i % 2, labels);
      scales[i] = kGrads ? scale_of(terms, first_row(tile, consumer.id, i / 2) + own_row(i % 2)) : 0;
    }
    Sums sums = {};
    consumer.template multiply<T, kTileWidth, Major::kDepth, Major::kDepth>(sums, tile.steps, false);

    SoftplusSum losses[4];  // of the thread's rows
    // Turns the logits of 64 labels into their gradients.
    const auto take_labels = [&](int right) {
#pragma unroll
      for (int i = 0; i < 16; ++i) {
        const float own_bias = __shfl_sync(kAllLanes, biases[2 * right + i % 2], i / 2 * 4 + own_lane() % 4);
        const auto sum = [&](int row) -> float& { return sums[row / 2][32 * right + i / 2 * 4 + row % 2 * 2 + i % 2]; };
#pragma unroll
        for (int row = 0; row < 4; ++row) {
          sum(row) += own_bias;
          if (kLoss) losses[row].add(sum(row));
        }
        sigmoids(sum(0), sum(1), sum(2), sum(3));
#pragma unroll
        for (int row = 0; row < 4; ++row) sum(row) *= scales[row];
      }
    };
    if constexpr (kGrads) {
      consumer.put_results(true, [&](const Results& results) {
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          if (i % 2 == 0) take_labels(i / 2);
          store_block<T, true>(results.at(i * kBlockBytes), sums[i % 2] + i / 2 * 32);
        }
      });
    } else {
      take_labels(0), take_labels(1);
    }
    if (!kLoss) return;
    float totals[4] = {losses[0].total(), losses[1].total(), losses[2].total(), losses[3].total()};
    const float total = scattered_sum<1>(totals);
    const int row = first_row(tile, consumer.id, own_lane() / 2 % 2) + own_row(own_lane() % 2);
    if (row < rows && tile.col() < labels) terms.loss[int64_t(tile.col() / kTileWidth) * rows + row] = total;
  }

  __device__ __forceinline__ void store(Storer<TileRing>& storer, const Tile& tile) const {
    if (!kGrads) return;
    storer.store(true, [&](const Results& results) {
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const Corner corner{0, tile.col() + i / 2 * 64, first_row(tile, storer.consumer, i % 2)};
        store_box(grads, corner, results.at(i * kBlockBytes));
      }
    });
  }
};

}  // namespace

void negatives(const Launcher& launch, const Negatives& negatives, Dtype dtype) {
  with_half_type(dtype, [&](auto type) {
    using T = decltype(type);
    if (!negatives.terms.grads.data) return launch_gemm(launch, LogitTiles<T, true, false>(negatives));
    negatives.terms.loss ? launch_gemm(launch, LogitTiles<T, true, true>(negatives))
                         : launch_gemm(launch, LogitTiles<T, false, true>(negatives));
  });
}

}  // namespace hk::gemm::sm90
