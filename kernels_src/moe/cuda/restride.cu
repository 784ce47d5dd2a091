// A block moves one tile of each of several planes, through shared memory.
#include "kernels.cuh"
#include "restride.h"

namespace hk::moe {
namespace {

constexpr int kSide = kWarpSize, kWarps = 8, kPlanes = 4, kRuns = kSide / kWarps;

// Calls function(p, r, element) for a thread's element of run r in plane p, where that lies within the array.
// A warp's lanes lie along the last axis, or the middle one if it `turns`. Its runs are kWarps apart along the other.
template <class T, class Function>
__device__ __forceinline__ void for_each_element(const Array& array, bool turns, int3 corner, Function function) {
  const int lane = own_lane(), warp = threadIdx.x / kWarpSize;
  const int line = corner.y + (turns ? lane : warp), place = corner.z + (turns ? warp : lane);
  const int planes = array.sizes[0] - corner.x, lines = array.sizes[1] - line, places = array.sizes[2] - place;
  const int room = (turns ? lines : places) <= 0 ? 0 : turns ? places : lines;
  const int64_t run_step = kWarps * (turns ? array.strides[2] : array.strides[1]);
  T* first =
      static_cast<T*>(array.data) + corner.x * array.strides[0] + line * array.strides[1] + place * array.strides[2];
  repeat<kPlanes>([&](int p) {
    repeat<kRuns>([&](int r) {
      if (p < planes && r * kWarps < room) function(p, r, first[p * array.strides[0] + r * run_step]);
    });
  });
}

template <class From, class To>
__global__ void __launch_bounds__(kWarps* kWarpSize) restride_tiles(const Restriding walk, int down, int across) {
  __shared__ float tiles[kPlanes][kSide][kSide + 1];
  const int3 corner =
      make_int3(blockIdx.x / across / down * kPlanes, blockIdx.x / across % down * kSide, blockIdx.x % across * kSide);
  const int lane = own_lane(), warp = threadIdx.x / kWarpSize;
  follow_previous_kernel();

  From held[kPlanes][kRuns] = {};
  for_each_element<From>(walk.from, walk.turns, corner, [&](int p, int r, From& source) { held[p][r] = source; });
  repeat<kPlanes>([&](int p) {
    repeat<kRuns>([&](int r) {
      const int run = warp + r * kWarps;
      (walk.turns ? tiles[p][lane][run] : tiles[p][run][lane]) = float(held[p][r]);
    });
  });
  __syncthreads();
  for_each_element<To>(walk.to, false, corner,
                       [&](int p, int r, To& target) { target = To(tiles[p][warp + r * kWarps][lane]); });
}

}  // namespace

void restride(Context& context, const Array& from, const Array& to) {
  const Launcher launch(context);
  const Restriding walk(from, to);
  const int down = ceil_div(walk.to.sizes[1], kSide), across = ceil_div(walk.to.sizes[2], kSide);
  const Grid grid{ceil_div(walk.to.sizes[0], kPlanes) * down * across, kWarps * kWarpSize};
  with_type(from.dtype, [&]<class From>(From) {
    with_type(to.dtype, [&]<class To>(To) { launch(restride_tiles<From, To>, grid, walk, down, across); });
  });
}

}  // namespace hk::moe
