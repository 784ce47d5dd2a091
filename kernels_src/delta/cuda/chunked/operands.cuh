// The rule for a chunk of 64 tokens, as matrix products. Rows are tokens, and q and k are normalised and scaled.
//
//   overlaps[i][j] = k_i . k_j * decay from j to i, for j < i
//   scores[i][j]   = q_i . k_j * decay from j to i, for j <= i
//   solved         = (I + overlaps * beta)^-1 overlaps, with beta as a diagonal matrix
//
//   errors    = v - (decay from the start) k S         against the state at the chunk's start
//   residuals = errors - solved (beta * errors)        against the state at each token
//   y         = (decay from the start) q S + scores (beta * residuals)
//   S         = (the chunk's decay) S + ((decay to the end) k)^T (beta * residuals)
//
// `prepare` makes what doesn't depend on S, for all chunks at once. Sweeps then carry S forward, and its gradient
// backward, and from what they leave all chunks get their gradients at once. Tensor cores read q and k as they are
// given: norms and decays are factors in fp32.
#pragma once

#include "common/cuda/warpgroup.cuh"
#include "cuda/chunks.cuh"

namespace hk::delta::chunked {

using namespace hk::warpgroup;

using T = nv_bfloat16;
constexpr int kKeys = kMostKeyWidth, kValues = 64;  // A sweep takes this many of a head's values.
constexpr int kSquare = kChunkLength * kChunkLength;
static_assert(kValues == kChunkLength);

using Square = Sums<kChunkLength>;
using SquareOperand = Operand<T, kChunkLength>;
using FloatSquare = float[kChunkLength][kChunkLength + 8];  // in shared memory, padded to spread over the banks

// Below this, a decay is zero in fp32. Clamping to it keeps the differences of running sums exact enough.
constexpr float kLeastLog2Decay = -128;

__device__ __forceinline__ float log2_decay_of(float g) { return at_least(kLog2E * g, kLeastLog2Decay); }
__device__ __forceinline__ bool clears_state(float g) { return kLog2E * g < kLeastLog2Decay; }

// For each token. Those past a sequence's end don't decay, and have a beta of zero.
struct alignas(16) Factors {
  float log2_decay[kChunkLength];  // from the chunk's start
  float beta[kChunkLength], q_norm[kChunkLength], k_norm[kChunkLength];
  float queries[kChunkLength];  // scale * q_norm * the decay from the start
  float reads[kChunkLength];    // k_norm * the decay from the start
  float writes[kChunkLength];   // k_norm * the decay to the end
  float whole_decay[kKeys];     // for each channel
};

// With a decay for each channel, the sweeps read these in place of q and k, and their three factors are 1.
struct Decayed {
  T queries[kChunkLength * kKeys], reads[kChunkLength * kKeys], writes[kChunkLength * kKeys];
};

constexpr int kFactorVectors = sizeof(Factors) / 16;

// For each slot and head.
struct Prepared {
  T scores[kSquare], solved_transposed[kSquare];
  Factors factors;
};

// What one sweep leaves for each slot, head and tile of values.
struct Trace {
  T state[kValues * kKeys];  // transposed, as the sweep enters the chunk
  T tokens[kSquare];         // forward the residuals; backward the gradient of beta * residuals
};

HK_HOST_DEVICE int value_tiles(const Rule& rule) { return ceil_div(rule.value_width, kValues); }

// `decayed` is null for one decay a head.
void prepare(const Launcher& launch, const Rule& rule, Prepared* prepared, Decayed* decayed);

struct Traced {
  const Prepared* prepared;
  const Trace* traces[2];  // forward and backward
};

void find_gradients(const Launcher& launch, const Rule& rule, const Backward& call, const Traced& traced);
void find_channel_gradients(const Launcher& launch, const Rule& rule, const Backward& call, const Traced& traced);

constexpr int kLeastSharedBytes = 99 * 1024;  // that any GPU gives a block

// How many stages, up to `most`, fit in shared memory after `other_bytes`.
inline int fitting_stages(const Launcher& launch, int other_bytes, int stage_bytes, int most) {
  return std::min(most, (launch.most_shared_bytes() - other_bytes) / stage_bytes);
}

// Starts the team's copy of rows by cols values. The rest of the tile becomes zero.
template <int kCols>
__device__ __forceinline__ void copy_tile(Tile<kCols>& tile, const T* first, int64_t stride = kCols,
                                          int rows = kChunkLength, int cols = kCols) {
  repeat<kCols / kSwizzleWidth>([&](int block) {
    sm80::copy_block(tile.address() + block * kBlockBytes, first, rows, cols, stride, 0, block * kSwizzleWidth);
  });
}

// The same for a chunk of a head, from column `col` of its `width` on.
template <int kCols>
__device__ __forceinline__ void copy_head(Tile<kCols>& tile, const Heads& heads, const Span& chunk, int head, int width,
                                          int col = 0) {
  copy_tile(tile, static_cast<const T*>(heads.data) + heads.index(chunk.row, chunk.begin, head) + col,
            heads.token_stride, count_of(chunk), width - col);
}

__device__ __forceinline__ void copy_factors(Factors& target, const Factors& source) {
  repeat<ceil_div(kFactorVectors, kThreads)>([&](int round) {
    const int i = round * kThreads + threadIdx.x;
    if (i < kFactorVectors)
      copy_async(shared_address(&target) + 16 * i, reinterpret_cast<const uint4*>(&source) + i, true);
  });
}

// Writes rows by cols values to global memory. A warp uses its own rows of the tile on the way.
template <int kCols>
__device__ __forceinline__ void store_rows(const Operand<T, kCols>& operand, Tile<kCols>& tile, T* first,
                                           int64_t stride = kCols, int rows = kChunkLength, int cols = kCols) {
  constexpr int kLanes = kCols / kVectorSize;
  __syncwarp();
  operand.write(tile);
  __syncwarp();
  repeat<16 * kLanes / kWarpSize>([&](int i) {
    const int row = 16 * warp_in_group() + i * kWarpSize / kLanes + own_lane() / kLanes,
              col = own_lane() % kLanes * kVectorSize;
    const uint4 vector = load_shared(tile.address() + tile.offset(row, col));
    if (row < rows && col < cols) store_vector(first + row * stride + col, vector);
  });
}

// An operand whose values are function(half, i), for Sums::row(half) and Sums::col(i).
template <int kCols, class Function>
__device__ __forceinline__ Operand<T, kCols> operand_of(Function function) {
  Operand<T, kCols> operand;
  operand.for_each_pair(
      [&](uint32_t& pair, int half, int i) { pair = pack<T>(function(half, i), function(half, i + 1)); });
  return operand;
}

// One of the factors, for each of a thread's columns.
template <int kCols>
struct ByColumn {
  float values[kCols / 4];

  __device__ __forceinline__ explicit ByColumn(const float (&factors)[kCols]) {
    repeat<kCols / 8>([&](int i) {
      const float2 two = *reinterpret_cast<const float2*>(factors + Sums<kCols>::col(2 * i));
      values[2 * i] = two.x, values[2 * i + 1] = two.y;
    });
  }
  __device__ __forceinline__ float operator[](int i) const { return values[i]; }
};

// Row r of the result is row source(r).
template <class Source>
__device__ __forceinline__ Square read_square(const FloatSquare& square, Source source) {
  Square values;
  values.for_each([&](float& value, int half, int i) {
    const float2 two = reinterpret_cast<const float2&>(square[source(Square::row(half))][Square::col(i / 2 * 2)]);
    value = i % 2 ? two.y : two.x;
  });
  return values;
}

__device__ __forceinline__ void write_square(FloatSquare& square, Square& values) {
  values.for_each([&](float& value, int half, int i) {
    if (i % 2 == 0)
      reinterpret_cast<float2&>(square[Square::row(half)][Square::col(i)]) = {value, values.at(half, i + 1)};
  });
}

// Running sums of 64 terms, of which lane l has 2 * l and the next.
__device__ __forceinline__ float2 running_sums(float2 terms) {
  const float before = __shfl_up_sync(kAllLanes, warp_prefix_sum(terms.x + terms.y), 1);
  const float first = terms.x + (own_lane() == 0 ? 0 : before);
  return {first, first + terms.y};
}

}  // namespace hk::delta::chunked
