// From codes in shared memory to the fragments of a product, for the GEMMs of both tiers.
#pragma once

#include "common/cuda/formats.cuh"

namespace hk::moe {

// Dense rows of codes, each of kRuns runs of 16 weights, and a factor for each run.
template <int kRuns>
struct StagedCodes {
  const char *codes, *factors;

  // A warp's two slices for half a step's depth, in 16 of the rows, or with Major::kWidth in 16 of the columns. The
  // four lanes of a row all read its codes.
  template <class T, Format kFormat, Major kMajor>
  __device__ __forceinline__ void decode(uint32_t (&slices)[2][4], int strip, int half) const {
    using Codes = ChunkCodes<kFormat>;
    using Factors = ChunkFactors<T, kFormat>;
    using Run = std::conditional_t<code_bits(kFormat) == 4, uint2, uint4>;
    const int line = own_lane() / 4;
    if constexpr (kMajor == Major::kDepth) {
      repeat<2>([&](int lower) {
        const int chunk = kRuns / 2 * (16 * strip + 8 * lower + line) + half;
        const Codes own_codes = reinterpret_cast<const Codes*>(codes)[chunk];
        const uint2 own_factors = reinterpret_cast<const uint2*>(factors)[chunk];
        const uint4 pairs = own_codes.pairs_of_lane(Factors{own_factors.x, own_factors.y});
        repeat<4>([&](int i) { slices[i / 2][i % 2 * 2 + lower] = (&pairs.x)[i]; });
      });
    } else {
      // The warp's runs in two rows make a chunk.
      repeat<2>([&](int slice) {
        Codes own_codes;
        Factors own_factors;
        repeat<2>([&](int lower) {
          const int run = kRuns * (kChunk * half + kSliceDepth * slice + 8 * lower + line) + strip;
          reinterpret_cast<Run*>(own_codes.loads)[lower] = reinterpret_cast<const Run*>(codes)[run];
          own_factors.halves[lower] = reinterpret_cast<const uint32_t*>(factors)[run];
        });
        const uint4 pairs = own_codes.pairs_of_lane(own_factors);
        repeat<4>([&](int i) { slices[slice][i] = transposed((&pairs.x)[i]); });
      });
    }
  }
};

}  // namespace hk::moe
