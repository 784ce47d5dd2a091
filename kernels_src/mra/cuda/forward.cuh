// The forward pass: an online softmax over the coarse keys, which the one over the selected tokens carries on.
#pragma once

#include <cfloat>

#include "partners.cuh"

namespace hk::mra {

// The thread's two rows.
template <int kWidth>
struct Softmax {
  float max[2] = {-FLT_MAX, -FLT_MAX};
  float total[2] = {};  // of this lane's columns
  Sums<kWidth> sums;

  // Turns logits into weights, and brings what has been summed to their scale.
  __device__ __forceinline__ void exponentiate(Logits& logits) {
    float new_max[2] = {max[0], max[1]}, shrink[2];
    logits.for_each([&](float logit, int half, int) { new_max[half] = fmaxf(new_max[half], logit); });
    for (int half : {0, 1}) {
      new_max[half] = warp_max<kLanesPerRow>(new_max[half]);
      shrink[half] = fast_exp2(max[half] - new_max[half]);
      max[half] = new_max[half];
      total[half] *= shrink[half];
    }
    sums.for_each([&](float& sum, int half, int) { sum *= shrink[half]; });
    logits.for_each([&](float& logit, int half, int) { logit = fast_exp2(logit - max[half]); });
  }

  template <class P>
  __device__ __forceinline__ void add(Logits& weights, const Tile<P, kWidth>& values) {
    weights.for_each([&](float weight, int half, int) { total[half] += weight; });
    values.add_weighted(sums, weights);
  }
};

template <class P, int kWidth>
struct ForwardTiles {
  Tile<P, kWidth> q, k[2], v[2];
};

// Adds all partners to the softmax. announce(tile, valid) is called as a partner's copies start, and inspect(logits)
// sees the logits before they are masked.
template <class P, int kWidth, class Walk, class Announce, class Inspect>
__device__ __forceinline__ void attend_to_partners(const Forward& pass, Walk& partners, Softmax<kWidth>& softmax,
                                                   Announce announce, Inspect inspect) {
  using T = typename P::Element;
  auto& tiles = shared_storage<ForwardTiles<P, kWidth>>();
  const Rows<T> k(pass.layout, pass.inputs.k, partners.head), v(pass.layout, pass.inputs.v, partners.head);
  tiles.q.load({pass.layout, pass.inputs.q, partners.head}, partners.own, partners.own_valid);
  Stream stream(partners, [&](int tile, int stage) {
    const uint32_t valid = partners.valid_ahead();
    tiles.k[stage].load(k, tile, valid);
    tiles.v[stage].load(v, tile, valid);
    announce(tile, valid);
  });
  OwnRows queries(tiles.q);
  stream.for_each([&](int stage) {
    Logits logits = queries.dots(tiles.k[stage]);
    logits.for_each([&](float& logit, int, int) { logit = __fmul_rn(logit, pass.scale * kLog2E); });
    inspect(logits);
    partners.mask(logits);
    softmax.exponentiate(logits);
    partners.weigh(logits);
    softmax.add(logits, tiles.v[stage]);
  });
  for (float& total : softmax.total) total = warp_sum<kLanesPerRow>(total);
}

template <class P, int kWidth>
__global__ void __launch_bounds__(kTileThreads) attend_coarse(const __grid_constant__ Forward pass) {
  follow_previous_kernel();
  Partners<Level::kCoarse, Side::kQueries> partners(pass.layout, pass.selection);
  Softmax<kWidth> softmax;
  float peak[2] = {-FLT_MAX, -FLT_MAX};
  const auto raise_peaks = [&](Logits& logits) {
    const uint32_t filled = partners.filled();
    logits.for_each([&](float logit, int half, int i) {
      if (Logits::has_col(filled, i)) peak[half] = at_least(peak[half], logit);
    });
  };
  attend_to_partners<P>(pass, partners, softmax, [](int, uint32_t) {}, raise_peaks);
  for (int half : {0, 1}) {
    peak[half] = warp_max<kLanesPerRow>(peak[half]);
    if (threadIdx.x % kLanesPerRow != 0 || !partners.owns(half)) continue;
    pass.normalizers.peaks[partners.own_block(half)] = softmax.total[half] == 0 ? kNoPeak : peak[half];
    pass.seeds[partners.own_block(half)] = {softmax.max[half], softmax.total[half]};
  }
  shared_storage<ForwardTiles<P, kWidth>>().q.store(softmax.sums, {pass.layout, pass.coarse_sums, partners.head},
                                                    partners.own, partners.present());
}

// sums[row] += share * a block's row of a dense tensor that has one a block.
template <int kWidth>
__device__ __forceinline__ void add_block_row(Sums<kWidth>& sums, const Heads& by_block, int64_t block, float share) {
  const int dim = by_block.row_stride;
  const float* row = static_cast<const float*>(by_block.data) + block * dim;
#pragma unroll
  for (int i = 0; i < kWidth / 4; i += 2) {
    const float2 pair = sums.col(i) < dim ? *reinterpret_cast<const float2*>(row + sums.col(i)) : float2{};
    for (int half : {0, 1}) {
      sums.at(half, i) = fmaf(share, pair.x, sums.at(half, i));
      sums.at(half, i + 1) = fmaf(share, pair.y, sums.at(half, i + 1));
    }
  }
}

// As many thread blocks as Hopper's shared memory holds. With three products, such a bound only causes spills.
template <class P, int kWidth>
constexpr int kForwardBlocks = P::kCompensated ? 0 : 228 * 1024 / (sizeof(ForwardTiles<P, kWidth>) + 1024);

template <class P, int kWidth>
__global__ void __launch_bounds__(kTileThreads, kForwardBlocks<P, kWidth>)
    attend_fine(const __grid_constant__ Forward pass) {
  follow_previous_kernel();
  Partners<Level::kFine, Side::kQueries> partners(pass.layout, pass.selection);
  Softmax<kWidth> softmax;
  float peak = kNoPeak;
  if (pass.seeds) {
    const Seed seed = pass.seeds[partners.number];
    peak = pass.normalizers.peaks[partners.number];
    for (int half : {0, 1}) softmax.max[half] = seed.max, softmax.total[half] = seed.total / kLanesPerRow;
    add_block_row(softmax.sums, pass.coarse_sums, partners.number, 1);
  }

  // A spoilt key can have a logit of -inf and drop out unseen, but its block's mean shows it. Each mean is used a tile
  // after it is asked for, so that nothing waits for it.
  const float* key_means = pass.means.k + int64_t(partners.number - partners.own) * pass.layout.dim;
  float key_mean = 0;
  bool has_tiles = false, spoilt_keys = false;
  const auto see_keys = [&](int tile, uint32_t valid) {
    has_tiles |= valid != 0;
    spoilt_keys |= isnan(key_mean);
    key_mean = key_means[tile * pass.layout.dim];
  };
  attend_to_partners<P>(pass, partners, softmax, see_keys, [](Logits&) {});

  const uint32_t tokens = partners.own_valid;
  const bool lost = !has_tiles && tokens && pass.means.is_spoilt(pass.layout, partners.head);
  if (threadIdx.x == 0 && (lost || !pass.seeds)) pass.normalizers.peaks[partners.number] = lost ? NAN : kNoPeak;
  const float extra = lost || spoilt_keys || isnan(key_mean) ? NAN : peak != kNoPeak || !has_tiles ? kEpsilon : 0;

  // The weights were kept relative to their own maximum, where 16 bits hold them best. The peak only scales epsilon.
  bool is_token[2];
  float inverse[2];
  for (int half : {0, 1}) {
    const float max = softmax.max[half], total = softmax.total[half] + extra * fast_exp2(at_least(peak - max, 0));
    is_token[half] = tokens >> Logits::row(half) & 1;
    inverse[half] = 1 / total;
    float* log_sum = pass.normalizers.log_sums + int64_t(partners.number) * kBlock + Logits::row(half);
    if (threadIdx.x % kLanesPerRow == 0) *log_sum = is_token[half] ? max + log2f(total) : INFINITY;
  }
  softmax.sums.for_each([&](float& sum, int half, int) { sum = is_token[half] ? sum * inverse[half] : 0; });
  shared_storage<ForwardTiles<P, kWidth>>().q.store(softmax.sums, {pass.layout, pass.out, partners.head}, partners.own,
                                                    partners.present());
}

template <class P, Level kLevel>
void Passes<P, kLevel>::forward(const Launcher& launch, const Forward& pass, int64_t all_heads) {
  with_tile_width(pass.layout.dim, [&](auto width) {
    const Grid grid{all_heads * Partners<kLevel, Side::kQueries>::tiles(pass.layout), kTileThreads,
                    sizeof(ForwardTiles<P, width>)};
    if constexpr (kLevel == Level::kFine) {
      launch(attend_fine<P, width>, grid, pass);
    } else {
      launch(attend_coarse<P, width>, grid, pass);
    }
  });
}

}  // namespace hk::mra
