// From a product's sums to its results, for any epilogue and any alignment.
#pragma once

#include "kernels.cuh"
#include "logistic.cuh"
#include "rounding.h"

namespace hk::gemm {

template <class T>
__device__ __forceinline__ float round_with(float value, uint32_t noise) {
  return kIsBFloat16<T> ? round_to_bfloat16(value, noise) : round_to_float16(value, noise);
}

// An Epilogue, with the numbers read that it keeps on the device.
struct Finish {
  float alpha, beta;
  bool reads, sigmoid, stochastic;
  int64_t seed, first_row;

  __device__ __forceinline__ Finish(const Epilogue& epilogue, Dtype out)
      : alpha(epilogue.alpha.get()),
        beta(epilogue.beta.get()),
        reads(epilogue.beta.value != 0),
        sigmoid(epilogue.sigmoid),
        stochastic(epilogue.rounding.seed && out != Dtype::kFloat32),
        seed(stochastic ? *epilogue.rounding.seed : 0),
        first_row(epilogue.rounding.first_row) {}

  __device__ __forceinline__ uint32_t key(int row) const { return row_key(seed, first_row + row); }

  // One result. `col` is for its noise.
  template <class T>
  __device__ __forceinline__ void single(void* out, Dtype dtype, float sum, int row, uint32_t col) const {
    const bool wide = dtype == Dtype::kFloat32;
    float value = alpha * sum;
    if (reads) value = fmaf(beta, wide ? *static_cast<float*>(out) : float(*static_cast<T*>(out)), value);
    if (sigmoid) value = gemm::sigmoid(value);
    if (stochastic) value = round_with<T>(value, noise_at(key(row), col));
    if (wide) *static_cast<float*>(out) = value;
    if (!wide) *static_cast<T*>(out) = T(value);
  }
};

// A warp finishes kRows rows of a tile that is kCols wide. Its stores start at whole sectors wherever a row begins, so
// that only a row's two ends share a sector with another store.
template <class T>
class RowFinisher {
 public:
  static constexpr int kRows = 4, kCols = 128;

  __device__ __forceinline__ RowFinisher(const Product& product, const Finish& finish, int split, int first_col)
      : product_(product),
        finish_(finish),
        first_row_(int64_t(split) * product.extent().rows),
        first_col_(first_col),
        cols_(max(min(kCols, product.cols - first_col), 0)) {}

  // sum_at(i, col) is the sum for row `row + i` and the tile's column `col`.
  template <class SumAt>
  __device__ __forceinline__ void operator()(int row, SumAt sum_at) const {
    product_.out.dtype == Dtype::kFloat32 ? run<float>(row, sum_at) : run<T>(row, sum_at);
  }

 private:
  static constexpr int kRounds = kCols / kWarpSize + 1;

  template <class Out, class SumAt>
  __device__ __forceinline__ void run(int row, SumAt sum_at) const {
    Out* targets[kRows];
    int first[kRows];
    unsigned counts[kRows];
#pragma unroll
    for (int i = 0; i < kRows; ++i) {
      Out* start = static_cast<Out*>(product_.out.data) + (first_row_ + row + i) * product_.out.row_stride + first_col_;
      first[i] = int(own_lane()) - int(reinterpret_cast<uintptr_t>(start) % 32 / sizeof(Out));
      targets[i] = start + first[i], counts[i] = row + i < product_.rows ? cols_ : 0;
    }

    float values[kRows][kRounds];
    const auto for_each = [&](auto function) {
#pragma unroll
      for (int n = 0; n < kRows * kRounds; ++n) {
        const int i = n / kRounds, round = n % kRounds, col = first[i] + round * kWarpSize;
        function(values[i][round], i, col, targets[i] + round * kWarpSize, unsigned(col) < counts[i]);
      }
    };
    for_each(
        [&](float& value, int i, int col, Out*, bool exists) { value = exists ? finish_.alpha * sum_at(i, col) : 0; });
    if (finish_.reads) {
      for_each([&](float& value, int, int, Out* out, bool exists) {
        value = fmaf(finish_.beta, float(exists ? *out : Out{}), value);
      });
    }
    if (finish_.sigmoid) for_each([&](float& value, int, int, Out*, bool) { value = sigmoid(value); });
    if (sizeof(Out) == 2 && finish_.stochastic) {
      for_each([&](float& value, int i, int col, Out*, bool) {
        value = round_with<T>(value, noise_at(finish_.key(row + i), first_col_ + col));
      });
    }
    for_each([&](float value, int, int, Out* out, bool exists) {
      if (exists) *out = Out(value);
    });
  }

  const Product& product_;
  const Finish& finish_;
  const int64_t first_row_;
  const int first_col_, cols_;
};

}  // namespace hk::gemm
