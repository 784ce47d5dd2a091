// What a chunk needs that doesn't depend on the state. A block takes one chunk of one head.
#include "channels.cuh"

namespace hk::delta::chunked {
namespace {

struct Shared {
  Tile<kKeys> q, k;
  Factors factors;
  union {
    FloatSquare overlaps;  // transposed
    ChannelDecays decays;
  };
};

struct SharedByChannel : Shared {
  Tile<kChannels> decayed;
};

// For one warp. A decay for each channel counts as none here.
__device__ __forceinline__ void read_gates(Factors& factors, const Rule& rule, const Span& chunk, int head) {
  float g[2] = {};
  repeat<2>([&](int i) {
    const int token = 2 * own_lane() + i;
    const int64_t at = rule.token_index(chunk.row, chunk.begin + token) * rule.heads + head;
    if (token < count_of(chunk) && !rule.channel_decay) g[i] = log2_decay_of(rule.g[at]);
    factors.beta[token] = token < count_of(chunk) ? rule.beta[at] : 0;
  });
  reinterpret_cast<float2*>(factors.log2_decay)[own_lane()] = running_sums({g[0], g[1]});
}

__device__ __forceinline__ void find_norms(float (&norms)[kChunkLength], const Rule& rule, const Tile<kKeys>& tile) {
  const auto rows = Operand<T, kKeys>::read(tile);
  const RowDots squares(rows, rows);
  if (!squares.in_this_lane()) return;
  repeat<2>([&](int half) { norms[Square::row(half)] = norm_factor(rule, squares.dots[half][half]); });
}

// Forward substitution in fp32, for one column. A warp's columns are all in one half.
__device__ __forceinline__ void solve_column(const Shared& shared, int col, T* solved) {
  alignas(16) float values[kChunkLength];
  const auto four = [&](int row, int i) { return *reinterpret_cast<const float4*>(&shared.overlaps[row][4 * i]); };
  repeat<kChunkLength / 4>([&](int i) { reinterpret_cast<float4*>(values)[i] = four(col, i); });
  repeat<2>([&](int half) {
    if (half < col / kWarpSize) return;  // These rows are zero.
    repeat<kWarpSize>([&](int step) {
      const int row = half * kWarpSize + step;
      const float known = -values[row] * shared.factors.beta[row];
      repeat<kChunkLength / 4>([&](int i) {
        if (4 * i + 3 <= row) return;
        const float4 overlaps = four(row, i);
        repeat<4>([&](int e) {
          if (4 * i + e > row) values[4 * i + e] += known * (&overlaps.x)[e];
        });
      });
    });
  });
  repeat<kChunkLength / kVectorSize>([&](int i) {
    store_vector(solved + col * kChunkLength + i * kVectorSize, narrow<T>(reinterpret_cast<const Floats*>(values)[i]));
  });
}

// The scores take the lower triangle, and the overlaps, whose products are symmetric, the upper one.
struct Pairs {
  Square scores, overlaps;

  __device__ __forceinline__ void find(Shared& shared, const Rule& rule) {
    Factors& factors = shared.factors;
    start_from_tiles<T>(scores, shared.q, shared.k);
    start_from_tiles<T>(overlaps, shared.k, shared.k);
    finish(scores, overlaps);
    __syncthreads();
    const ByColumn log2_decay(factors.log2_decay), k_norm(factors.k_norm);
    scores.for_each([&](float& score, int half, int i) {
      const int row = Square::row(half), col = Square::col(i);
      const float between = factors.log2_decay[row] - log2_decay[i];
      const float factor = fast_exp2(col <= row ? between : -between) * k_norm[i];
      score = col <= row ? score * factor * (rule.scale * factors.q_norm[row]) : 0;
      overlaps.at(half, i) = col > row ? overlaps.at(half, i) * factor * factors.k_norm[row] : 0;
    });
    const float whole = factors.log2_decay[kChunkLength - 1];
    factors.whole_decay[threadIdx.x] = fast_exp2(whole);
    if (const int token = threadIdx.x; token < kChunkLength) {
      const float since_start = fast_exp2(factors.log2_decay[token]);
      factors.queries[token] = rule.scale * factors.q_norm[token] * since_start;
      factors.reads[token] = factors.k_norm[token] * since_start;
      factors.writes[token] = factors.k_norm[token] * fast_exp2(whole - factors.log2_decay[token]);
    }
  }

  __device__ __forceinline__ void find_by_channel(SharedByChannel& shared, const Rule& rule, const Span& chunk,
                                                  int head, Decayed& decayed) {
    Factors& factors = shared.factors;
    if (const int token = threadIdx.x; token < kChunkLength)
      factors.queries[token] = factors.reads[token] = factors.writes[token] = 1;
#pragma unroll 1
    for (int first = 0; first < kKeys; first += kChannels) {
      shared.decays.load(rule, chunk, head, first);
      const auto part = [&](Tile<kKeys>& tile) -> auto& {
        return reinterpret_cast<Tile<kChannels>*>(&tile)[first / kChannels];
      };
      const Normalised q(part(shared.q), factors.q_norm, rule.scale), k(part(shared.k), factors.k_norm);
      if (threadIdx.x < kChannels) factors.whole_decay[first + threadIdx.x] = shared.decays.whole(threadIdx.x);
      Square decays = shared.decays.from_start();
      store_rows(q.times(decays), shared.decayed, decayed.queries + first, kKeys);
      store_rows(k.times(decays), shared.decayed, decayed.reads + first, kKeys);
      decays = shared.decays.to_end();
      store_rows(k.times(decays), shared.decayed, decayed.writes + first, kKeys);
#pragma unroll 1
      for (int reach = kMostReach; reach >= 0; reach = next_reach(reach)) add_level(shared, q, k, reach);
    }
    __syncthreads();
  }

  __device__ __forceinline__ void add_level(SharedByChannel& shared, const Normalised& q, const Normalised& k,
                                            int reach) {
    Square decays = shared.decays.to_middle(reach);
    const SquareOperand queries = q.times(decays), keys = k.times(decays);
    __syncthreads();
    keys.write(shared.decayed);
    share_tiles();
    Square of_q, of_k;
    finish(of_q, of_k);
    start<Major::kDepth>(of_q, queries, shared.decayed);
    start<Major::kDepth>(of_k, keys, shared.decayed);
    finish(of_q, of_k);
    scores.for_each([&](float& score, int half, int i) {
      const int row = Square::row(half), col = Square::col(i);
      const bool is_in = is_in_level(row, col, reach);
      score += is_in && col <= row ? of_q.at(half, i) : 0;
      overlaps.at(half, i) += is_in && col > row ? of_k.at(half, i) : 0;
    });
  }
};

template <bool kByChannel>
__global__ void __launch_bounds__(kThreads, kByChannel ? 2 : 4)
    prepare_chunk(const __grid_constant__ Rule rule, Prepared* all, Decayed* decayed) {
  extern __shared__ __align__(1024) char shared_memory[];
  auto& shared = *reinterpret_cast<std::conditional_t<kByChannel, SharedByChannel, Shared>*>(shared_memory);
  Prepared& prepared = all[blockIdx.x];
  const int head = blockIdx.x % rule.heads;
  follow_previous_kernel();
  const Span chunk = chunk_in(rule, blockIdx.x / rule.heads);
  if (count_of(chunk) <= 0) return;

  copy_head(shared.q, rule.q, chunk, head / rule.group(), rule.key_width);
  copy_head(shared.k, rule.k, chunk, head / rule.group(), rule.key_width);
  if (warp_in_group() == 0) read_gates(shared.factors, rule, chunk, head);
  wait_for_copies();
  share_tiles();
  find_norms(shared.factors.q_norm, rule, shared.q);
  find_norms(shared.factors.k_norm, rule, shared.k);
  Pairs pairs;
  if constexpr (kByChannel) {
    pairs.find_by_channel(shared, rule, chunk, head, decayed[blockIdx.x]);
  } else {
    pairs.find(shared, rule);
  }
  write_square(shared.overlaps, pairs.overlaps);
  store_rows(SquareOperand::rounded(pairs.scores), reinterpret_cast<Tile<kChunkLength>&>(shared.q), prepared.scores);
  __syncthreads();

  for (int i = threadIdx.x; i < kFactorVectors; i += kThreads) {
    reinterpret_cast<uint4*>(&prepared.factors)[i] = reinterpret_cast<const uint4*>(&shared.factors)[i];
  }
  // Blocks differ in which two warps solve, so that all four schedulers of an SM get work.
  const int col = (threadIdx.x + (blockIdx.x * 0x9e3779b9 >> 30) * kWarpSize) % kThreads;
  if (col < kChunkLength) solve_column(shared, col, prepared.solved_transposed);
}

}  // namespace

void prepare(const Launcher& launch, const Rule& rule, Prepared* prepared, Decayed* decayed) {
  const Grid grid{slot_count(rule) * rule.heads, kThreads, int(decayed ? sizeof(SharedByChannel) : sizeof(Shared))};
  launch(decayed ? prepare_chunk<true> : prepare_chunk<false>, grid, rule, prepared, decayed);
}

}  // namespace hk::delta::chunked
