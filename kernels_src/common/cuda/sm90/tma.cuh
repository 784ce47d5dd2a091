// Tile copies by the tensor memory accelerator. Reads past a tensor's edge give zeros; writes past it are dropped.
#pragma once

#include <cuda.h>
#include <cudaTypedefs.h>

#include <string>

#include "common/cuda/launch.cuh"
#include "common/cuda/sm90/barrier.cuh"

namespace hk::sm90 {

// A batch of matrices of 16-bit values whose columns are adjacent. Strides count elements.
struct TensorShape {
  int64_t batch, rows, cols;
  int64_t batch_stride, row_stride;
};

inline TensorShape dense_shape(int64_t batch, int64_t rows, int64_t cols) {
  return {batch, rows, cols, rows * cols, cols};
}

// One axis of a tensor of 16-bit values, and how much of it a copy takes. The stride counts elements.
struct Axis {
  int64_t size, stride;
  int box = 1;
};

// Describes copies to or from a tile. The first axis is that of the adjacent columns. Only rows of 128 bytes are
// swizzled.
template <int kAxes>
CUtensorMap tensor_map(const void* data, const Axis (&axes)[kAxes]) {
  // Looked up at run time, so that the library loads without a driver.
  static const auto encode = [] {
    void* function = nullptr;
    check_cuda(cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", &function, 12000, cudaEnableDefault, nullptr),
               "looking up cuTensorMapEncodeTiled");
    HK_CHECK(function, "the NVIDIA driver lacks cuTensorMapEncodeTiled; upgrade it");
    return reinterpret_cast<PFN_cuTensorMapEncodeTiled_v12000>(function);
  }();
  cuuint64_t sizes[kAxes], strides[kAxes];
  cuuint32_t box[kAxes], steps[kAxes];
  for (int i = 0; i < kAxes; ++i)
    sizes[i] = axes[i].size, strides[i] = 2 * axes[i].stride, box[i] = axes[i].box, steps[i] = 1;
  const auto swizzle = axes[0].box == kSwizzleWidth ? CU_TENSOR_MAP_SWIZZLE_128B : CU_TENSOR_MAP_SWIZZLE_NONE;
  CUtensorMap map;
  const CUresult status = encode(&map, CU_TENSOR_MAP_DATA_TYPE_UINT16, kAxes, const_cast<void*>(data), sizes,
                                 strides + 1, box, steps, CU_TENSOR_MAP_INTERLEAVE_NONE, swizzle,
                                 CU_TENSOR_MAP_L2_PROMOTION_L2_256B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  if (status == CUDA_SUCCESS) return map;
  std::string shape;
  for (const Axis& axis : axes)
    shape = " " + std::to_string(axis.size) + " (" + std::to_string(axis.stride) + ")" + shape;
  fail("the driver refused (error ", int(status), ") to map a tensor with the sizes (and strides)", shape);
}

// For boxes of box_rows x 64 values.
inline CUtensorMap tensor_map(const void* data, const TensorShape& shape, int box_rows) {
  return tensor_map(
      data,
      {{shape.cols, 1, kSwizzleWidth}, {shape.rows, shape.row_stride, box_rows}, {shape.batch, shape.batch_stride}});
}

// Copies adjacent bytes, a multiple of 16, without a map.
__device__ __forceinline__ void load_bytes(void* target, const void* source, int bytes, Barrier& barrier) {
  asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];"
               :
               : "r"(shared_address(target)), "l"(source), "r"(bytes), "r"(barrier.address())
               : "memory");
}

// The first element of a box.
struct Corner {
  int batch, row, col;
};

__device__ __forceinline__ void load_box(uint32_t tile, const CUtensorMap& map, Corner at, Barrier& barrier) {
  asm volatile(
      "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {%2, %3, %4}], [%5];"
      :
      : "r"(tile), "l"(&map), "r"(at.col), "r"(at.row), "r"(at.batch), "r"(barrier.address())
      : "memory");
}

// The coordinates are in the order of the map's axes.
__device__ __forceinline__ void load_box_5d(uint32_t tile, const CUtensorMap& map, const int (&at)[5],
                                            Barrier& barrier) {
  asm volatile(
      "cp.async.bulk.tensor.5d.shared::cluster.global.mbarrier::complete_tx::bytes"
      " [%0], [%1, {%2, %3, %4, %5, %6}], [%7];"
      :
      : "r"(tile), "l"(&map), "r"(at[0]), "r"(at[1]), "r"(at[2]), "r"(at[3]), "r"(at[4]), "r"(barrier.address())
      : "memory");
}

__device__ __forceinline__ void prefetch_box_5d(const CUtensorMap& map, const int (&at)[5]) {
  asm volatile("cp.async.bulk.prefetch.tensor.5d.L2.global [%0, {%1, %2, %3, %4, %5}];"
               :
               : "l"(&map), "r"(at[0]), "r"(at[1]), "r"(at[2]), "r"(at[3]), "r"(at[4]));
}

// One read from L2 fills the tile, and signals the barrier, in both blocks of a cluster of two.
__device__ __forceinline__ void load_box_for_pair(uint32_t tile, const CUtensorMap& map, Corner at, Barrier& barrier) {
  asm volatile(
      "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster"
      " [%0], [%1, {%2, %3, %4}], [%5], %6;"
      :
      : "r"(tile), "l"(&map), "r"(at.col), "r"(at.row), "r"(at.batch), "r"(barrier.address()), "h"(uint16_t(0b11))
      : "memory");
}

__device__ __forceinline__ void store_box(const CUtensorMap& map, Corner at, uint32_t tile) {
  asm volatile("cp.async.bulk.tensor.3d.global.shared::cta.bulk_group [%0, {%1, %2, %3}], [%4];"
               :
               : "l"(&map), "r"(at.col), "r"(at.row), "r"(at.batch), "r"(tile)
               : "memory");
}

__device__ __forceinline__ void store_box_5d(const CUtensorMap& map, const int (&at)[5], uint32_t tile) {
  asm volatile("cp.async.bulk.tensor.5d.global.shared::cta.bulk_group [%0, {%1, %2, %3, %4, %5}], [%6];"
               :
               : "l"(&map), "r"(at[0]), "r"(at[1]), "r"(at[2]), "r"(at[3]), "r"(at[4]), "r"(tile)
               : "memory");
}

// Waits until this thread's stores have read their tiles.
__device__ __forceinline__ void wait_for_store_reads() {
  asm volatile("cp.async.bulk.commit_group;\n cp.async.bulk.wait_group.read 0;" ::: "memory");
}

}  // namespace hk::sm90
