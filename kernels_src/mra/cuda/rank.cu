// The score of every pair of blocks, as an integer that sorts the same way.
#include <algorithm>

#include "partners.cuh"

namespace hk::mra {
namespace {

constexpr int kRowsPerBlock = 4;

template <int kWidth>
struct MeanTiles {
  Tile<Float32, kWidth> q, k;
};

// A thread block makes 32 x 32 of the coarse logits.
template <int kWidth>
__global__ void __launch_bounds__(kTileThreads)
    coarse_logits(const Layout layout, const Qkv means, float scale, float* out) {
  auto& tiles = shared_storage<MeanTiles<kWidth>>();
  const int head = blockIdx.x / layout.words / layout.words;
  const int down = blockIdx.x / layout.words % layout.words, across = blockIdx.x % layout.words;
  follow_previous_kernel();
  tiles.q.load({layout, means.q, head}, down, Layout::bits_below(layout.blocks, down));
  tiles.k.load({layout, means.k, head}, across, Layout::bits_below(layout.blocks, across));
  wait_for_copies();
  __syncthreads();

  Logits logits = OwnRows(tiles.q).dots(tiles.k);
  logits.for_each([&](float first, int half, int i) {
    const int row = 32 * down + Logits::row(half);
    if (i % 2 || row >= layout.blocks) return;
    float* pair = out + ((int64_t(head) * layout.blocks + row) * layout.words + across) * 32 + Logits::col(i);
    *reinterpret_cast<float2*>(pair) = {first * scale, logits.at(half, i + 1) * scale};
  });
}

struct Priors {
  int first_n, diagonal_reach;  // the reach is -1 if there is no diagonal

  __device__ __forceinline__ float add_to(float score, int a, int b) const {
    if (abs(a - b) <= diagonal_reach) score += kPriorBonus;
    if (a < first_n) score += kPriorBonus;
    if (b < first_n) score += kPriorBonus;
    return score;
  }
};

// Never 0. Adding zero makes -0 equal to 0.
__device__ __forceinline__ uint32_t sort_key(float score) {
  const int bits = __float_as_int(__fadd_rn(score, 0));
  return bits ^ (bits >> 31 | 0x80000000);
}

// The key of all pairs in a row whose peak is not finite. For whole warps.
__device__ __forceinline__ uint32_t key_without_peak(const Layout& layout, const Means& means, int head, int budget) {
  const TokenBits tokens(layout, head);
  int filled = 0;
#pragma unroll 1
  for (int b = own_lane(); b < layout.blocks; b += kWarpSize) filled += tokens[b] != 0;
  filled = warp_sum(filled);
  return filled * filled > budget && means.is_spoilt(layout, head) ? kUnknownKey : sort_key(INFINITY);
}

// A warp replaces a row of logits by their keys.
__global__ void __launch_bounds__(kRowsPerBlock* kWarpSize)
    logits_to_keys(const Layout layout, const Priors priors, const Means means, int budget, uint32_t* rows) {
  const int groups = ceil_div(layout.blocks, kRowsPerBlock), head = blockIdx.x / groups;
  const int a = blockIdx.x % groups * kRowsPerBlock + threadIdx.x / kWarpSize;
  follow_previous_kernel();
  if (a >= layout.blocks) return;
  const TokenBits tokens(layout, head);
  uint4* row = reinterpret_cast<uint4*>(rows + (int64_t(head) * layout.blocks + a) * layout.words * 32);
  const auto for_each_four = [&](auto function) {
#pragma unroll 4
    for (int i = own_lane(); i < layout.words * 8; i += kWarpSize) function(row[i], 4 * i);
  };

  float peak = -INFINITY;
  for_each_four([&](uint4 four, int b) {
    const auto see = [&](uint32_t logit, int b) { peak = tokens[b] ? at_least(peak, __uint_as_float(logit)) : peak; };
    see(four.x, b), see(four.y, b + 1), see(four.z, b + 2), see(four.w, b + 3);
  });
  peak = warp_max(peak);

  const bool filled = tokens[a];
  const uint32_t same_key = filled && !isfinite(peak) ? key_without_peak(layout, means, head, budget) : 0;
  const auto key = [&](uint32_t logit, int b) {
    const uint32_t own_key = sort_key(priors.add_to(__uint_as_float(logit) - peak, a, b));
    return filled && tokens[b] ? (same_key ? same_key : own_key) : 0;
  };
  for_each_four([&](uint4& stored, int b) {
    const uint4 four = stored;
    stored = {key(four.x, b), key(four.y, b + 1), key(four.z, b + 2), key(four.w, b + 3)};
  });
}

}  // namespace

void rank_pairs(const Launcher& launch, const Sizes& sizes, const Summary& summary, float scale, const Budget& budget,
                uint32_t* keys) {
  const Layout layout(sizes, summary.tokens);
  with_tile_width(sizes.dim, [&](auto width) {
    const Grid grid{sizes.all_heads() * sizes.words() * sizes.words(), kTileThreads, sizeof(MeanTiles<width>)};
    launch(coarse_logits<width>, grid, layout, three_by_block(summary.means, sizes), scale,
           reinterpret_cast<float*>(keys));
  });
  const Priors priors{int(std::min(budget.first_n, sizes.blocks())),
                      budget.diagonal_n > 0 ? int(std::min(budget.diagonal_n / 2, sizes.blocks())) : -1};
  launch(logits_to_keys, {sizes.all_heads() * ceil_div(sizes.blocks(), kRowsPerBlock), kRowsPerBlock * kWarpSize},
         layout, priors, Means(summary, sizes), int(std::min(budget.blocks, sizes.blocks() * sizes.blocks())), keys);
}

}  // namespace hk::mra
