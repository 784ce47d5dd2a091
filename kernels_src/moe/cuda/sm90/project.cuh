// A projection: the grouped GEMM, then the bias and the gate.
#pragma once

#include "project_epilogue.cuh"

namespace hk::moe::sm90 {

template <class T, Major kWeightMajor>
struct Project : RowProduct<T, kWeightMajor> {
  RowEpilogue<T> epilogue;

  __device__ __forceinline__ int result_stages() const { return 1 + epilogue.keeps_pre; }

  __device__ __forceinline__ void load(Loader<RowRing>& loader, const RowTile& tile, int step) const {
    this->load_operands(loader, tile, step, [&](int block) { return epilogue.weight_row(tile, block); });
  }

  __device__ __forceinline__ void gather(Gatherer<RowRing>& gatherer, const RowTile& tile) const {
    this->gather_operands(gatherer, tile, epilogue.weight_row(tile, warp_in_group()));
  }

  __device__ __forceinline__ void consume(Consumer<RowRing>& consumer, const RowTile& tile) const {
    RowSums sums;
    if (epilogue.bias) epilogue.start_from_bias(sums, tile, consumer.id);
    this->multiply(consumer, sums, tile, epilogue.bias != nullptr);
    epilogue.put(consumer, sums, tile.groups);
  }

  __device__ __forceinline__ void store(Storer<RowRing>& storer, const RowTile& tile) const {
    epilogue.store(storer, tile);
  }
};

template <class T>
void project(const Launcher& launch, const Projection& projection, const Routing& routing) {
  const int halves = projection.gate.gating == Gating::kHalves ? 2 : 1;
  const bool keeps_pre = projection.pre.data != nullptr;
  const RowEpilogue<T> epilogue{.act = row_map(projection.act),
                                .pre = keeps_pre ? row_map(projection.pre, halves) : CUtensorMap{},
                                .bias = static_cast<const T*>(projection.weights.bias),
                                .gate = projection.gate,
                                .width = int(projection.weights.out / halves),
                                .keeps_pre = keeps_pre};
  projection.weights.transposed()
      ? launch_gemm(launch, Project<T, Major::kWidth>{{launch, projection, routing}, epilogue})
      : launch_gemm(launch, Project<T, Major::kDepth>{{launch, projection, routing}, epilogue});
}

}  // namespace hk::moe::sm90
