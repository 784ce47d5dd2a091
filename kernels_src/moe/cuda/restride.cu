// A block moves one tile of each of several planes, through shared memory.
#include "common/cuda/any_dtype.cuh"
#include "kernels.cuh"
#include "restride.h"

namespace hk::moe {
namespace {

constexpr int kSide = kWarpSize, kWarps = 8, kPlanes = 4;

// The element's offset, or -1 outside the array.
__device__ __forceinline__ int64_t offset_in(const Array& array, int plane, int line, int place) {
  const bool inside = plane < array.sizes[0] && line < array.sizes[1] && place < array.sizes[2];
  return inside ? plane * array.strides[0] + line * array.strides[1] + place * array.strides[2] : -1;
}

__global__ void __launch_bounds__(kWarps* kWarpSize) restride_tiles(const Restriding walk, int down, int across) {
  constexpr int kCount = kPlanes * kSide / kWarps;
  __shared__ float tiles[kPlanes][kSide][kSide + 1];
  const int place = blockIdx.x % across * kSide, line = blockIdx.x / across % down * kSide;
  const int plane = blockIdx.x / across / down * kPlanes, lane = own_lane(), warp = threadIdx.x / kWarpSize;
  const auto for_each = [&](bool turns, auto function) {
    repeat<kCount>([&](int i) {
      const int run = warp + i / kPlanes * kWarps;
      function(i, i % kPlanes, turns ? lane : run, turns ? run : lane);
    });
  };
  follow_previous_kernel();

  uint32_t held[kCount] = {};
  for_each(walk.turns, [&](int i, int p, int l, int c) {
    const int64_t offset = offset_in(walk.from, plane + p, line + l, place + c);
    const char* source = static_cast<const char*>(walk.from.data) + offset * size_of(walk.from.dtype);
    if (offset >= 0) held[i] = load_bits(source, walk.from.dtype);
  });
  for_each(walk.turns, [&](int i, int p, int l, int c) { tiles[p][l][c] = value_of(held[i], walk.from.dtype); });
  __syncthreads();
  for_each(false, [&](int, int p, int l, int c) {
    const int64_t offset = offset_in(walk.to, plane + p, line + l, place + c);
    if (offset >= 0) store_value(walk.to.data, walk.to.dtype, offset, tiles[p][l][c]);
  });
}

}  // namespace

void restride(Context& context, const Array& from, const Array& to) {
  const Launcher launch(context);
  const Restriding walk(from, to);
  const int down = ceil_div(walk.to.sizes[1], kSide), across = ceil_div(walk.to.sizes[2], kSide);
  launch(restride_tiles, {ceil_div(walk.to.sizes[0], kPlanes) * down * across, kWarps * kWarpSize}, walk, down, across);
}

}  // namespace hk::moe
