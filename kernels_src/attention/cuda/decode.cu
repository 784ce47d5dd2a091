// A block takes up to 8 query heads of one key head, and one split of the slots that are in use. Its warps take tiles
// of 16 slots in turn, and load keys and values straight into the fragments of mma.sync. A sum doesn't depend on the
// order of its terms, so each lane may put 16 adjacent bytes where the instruction expects others.
#include <algorithm>

#include "common/cuda/any_dtype.cuh"
#include "common/cuda/launch.cuh"
#include "common/cuda/memory.cuh"
#include "common/cuda/sm80/mma.cuh"
#include "decode.h"

namespace hk::attention {
namespace {

constexpr int kWarps = 4, kThreads = kWarps * kWarpSize;
constexpr int kHeads = 8, kTile = 16, kChunk = 64;  // a chunk is a part of a head's width
constexpr int kMostSplits = 64;

// The softmax over some of the keys. Its weights are exp2(score - peak), with scores in units of log 2.
struct Softmax {
  float peak, total;
};

// With several splits, what each leaves for join_splits: [batch, heads, splits], and the weighted sums of values.
struct Splits {
  int count;
  Softmax* softmaxes;
  float* sums;
};

__device__ __forceinline__ float weight_of(float score, float peak) {
  return score == -INFINITY ? 0 : fast_exp2(score - peak);
}

__device__ __forceinline__ float sink_of(const Decoding& call, int head) {
  return call.sinks.data ? kLog2E * load_value(call.sinks.data, call.sinks.dtype, head) : -INFINITY;
}

__device__ __forceinline__ float share_of(float sum, float total) { return total == 0 ? 0 : sum / total; }

// In mma's terms, a lane has one of 8 `line`s and one of 4 `quad`s. For the scores, its line is a head of q and a slot
// of k. For the sums, which are transposed, it is 8 features of each chunk, and its quad is two heads.
template <class T, int kChunks>
struct Warp {
  const int line = own_lane() / 4, quad = own_lane() % 4;
  uint4 q[2 * kChunks];
  Softmax softmax = {-INFINITY, 0};  // of the line's head. Each quad has a part of the total.
  float sums[kChunks][4][4] = {};

  // Bit i of `seen` stands for slot i of the tile. key(i) and value(i) give addresses.
  template <class Key, class Value>
  __device__ __forceinline__ void add_tile(unsigned seen, int width, float scale, Key key, Value value) {
    const auto own_slot = [&](int i) { return i / 2 * 8 + 2 * quad + i % 2; };
    const auto load = [&](const T* row, int slot, int col) {
      return seen >> slot & 1 && col < width ? load_once(row + col) : uint4{};
    };
    uint4 keys[2][2 * kChunks], values[4][kChunks];
    repeat<2>([&](int half) {
      const T* row = key(8 * half + line);
      repeat<2 * kChunks>([&](int i) { keys[half][i] = load(row, 8 * half + line, (4 * i + quad) * kVectorSize); });
    });
    repeat<4>([&](int i) {
      const T* row = value(own_slot(i));
      repeat<kChunks>(
          [&](int chunk) { values[i][chunk] = load(row, own_slot(i), chunk * kChunk + line * kVectorSize); });
    });

    float products[2][4] = {}, scores[4], peak = softmax.peak;
    repeat<2 * kChunks>([&](int i) {
      repeat<2>([&](int half) {
        sm80::mma<T>(products[half], {q[i].x, 0, q[i].y, 0}, keys[half][i].x, keys[half][i].y);
        sm80::mma<T>(products[half], {q[i].z, 0, q[i].w, 0}, keys[half][i].z, keys[half][i].w);
      });
    });
    repeat<4>([&](int i) {
      scores[i] = seen >> own_slot(i) & 1 ? scale * products[i / 2][i % 2] : -INFINITY;
      peak = at_least(peak, scores[i]);
    });
    peak = warp_max<4>(peak);
    const float kept = weight_of(softmax.peak, peak);
    softmax = {peak, softmax.total * kept};
    repeat<4>([&](int i) { softmax.total += scores[i] = weight_of(scores[i], peak); });

    const uint32_t low = pack<T>(scores[0], scores[1]), high = pack<T>(scores[2], scores[3]);
    const float factors[2] = {__shfl_sync(kAllLanes, kept, 8 * quad), __shfl_sync(kAllLanes, kept, 8 * quad + 4)};
    repeat<kChunks>([&](int chunk) {
      repeat<4>([&](int pair) {  // of features. Their values in two adjacent slots share a register.
        const auto of = [&](int i) { return reinterpret_cast<const uint32_t*>(&values[i][chunk])[pair]; };
        const uint32_t transposed[4] = {__byte_perm(of(0), of(1), 0x5410), __byte_perm(of(0), of(1), 0x7632),
                                        __byte_perm(of(2), of(3), 0x5410), __byte_perm(of(2), of(3), 0x7632)};
        repeat<4>([&](int i) { sums[chunk][pair][i] *= factors[i % 2]; });
        sm80::mma<T>(sums[chunk][pair], transposed, low, high);
      });
    });
  }

  template <int kWidth>
  __device__ __forceinline__ void store(Softmax (&softmaxes)[kHeads], float (&rows)[kHeads][kWidth]) const {
    const float total = warp_sum<4>(softmax.total);
    if (quad == 0) softmaxes[line] = {softmax.peak, total};
    repeat<2 * kChunks>([&](int i) {
      repeat<2>([&](int head) {
        const auto &first = sums[i / 2][i % 2 * 2], &second = sums[i / 2][i % 2 * 2 + 1];
        reinterpret_cast<float4&>(rows[2 * quad + head][i / 2 * kChunk + line * kVectorSize + i % 2 * 4]) = {
            first[head], first[2 + head], second[head], second[2 + head]};
      });
    });
  }
};

template <class T, int kChunks>
__global__ void __launch_bounds__(kThreads)
    decode_kernel(const __grid_constant__ Decoding call, Splits splits, T* out) {
  __shared__ Softmax softmaxes[kWarps][kHeads];
  __shared__ __align__(16) float sums[kWarps][kHeads][kChunks * kChunk + 4];  // padded against bank conflicts
  const int parts = ceil_div(call.group(), kHeads), part = blockIdx.x % parts,
            split = blockIdx.x / parts % splits.count;
  const int task = blockIdx.x / parts / splits.count, row = task / call.key_heads, key_head = task % call.key_heads;
  const int first_head = key_head * call.group() + part * kHeads, heads = min(kHeads, call.group() - part * kHeads);
  const int warp = threadIdx.x / kWarpSize, width = call.width;
  const auto start = [&](const Heads& of, int head) {
    return static_cast<T*>(of.data) + row * of.batch_stride + head * of.head_stride;
  };
  T *keys = start(call.keys, key_head), *values = start(call.values, key_head);
  const T *k = start(call.k, key_head), *v = start(call.v, key_head);
  follow_previous_kernel();

  const int64_t position = *call.position;
  Warp<T, kChunks> own;
  repeat<2 * kChunks>([&](int i) {
    const int col = (4 * i + own.quad) * kVectorSize;
    own.q[i] = own.line < heads && col < width ? load_vector(start(call.q, first_head + own.line) + col) : uint4{};
  });
  const auto is_shown = [&](int slot) {
    return slot < call.capacity && (!call.mask || call.mask[int64_t(row) * call.capacity + slot]);
  };
  // The splits take turns too, so that they share the work whatever the length and the padding.
  int first = (split * kWarps + warp) * kTile;
  bool shown = is_shown(first + own_lane() % kTile);
  const int used = call.used_slots(position), new_slot = call.new_slot(position), step = splits.count * kWarps * kTile;
  for (; first < used; first += step) {
    const unsigned seen = __ballot_sync(kAllLanes, shown && first + own_lane() % kTile < used);
    shown = is_shown(first + step + own_lane() % kTile);
    if (!seen) continue;
    own.add_tile(
        seen, width, kLog2E * call.scale,
        [&](int i) { return first + i == new_slot ? k : keys + (first + i) * call.keys.slot_stride; },
        [&](int i) { return first + i == new_slot ? v : values + (first + i) * call.values.slot_stride; });
  }
  // Nobody reads the new token from the cache, so its slot may be written at any time.
  if (const int col = own_lane() * kVectorSize; new_slot >= 0 && part + split == 0 && warp < 2 && col < width) {
    T* slot = warp ? values + new_slot * call.values.slot_stride : keys + new_slot * call.keys.slot_stride;
    store_vector(slot + col, load_vector((warp ? v : k) + col));
  }

  own.store(softmaxes[warp], sums[warp]);
  __syncthreads();
  constexpr int kTeam = kThreads / kHeads;
  const int head = threadIdx.x / kTeam;
  if (head >= heads) return;
  const int64_t result = (int64_t(row) * call.heads + first_head + head) * splits.count + split;
  const float sink = split == 0 ? sink_of(call, first_head + head) : -INFINITY;
  float peak = sink, weights[kWarps];
  repeat<kWarps>([&](int w) { peak = at_least(peak, softmaxes[w][head].peak); });
  float total = weight_of(sink, peak);
  repeat<kWarps>([&](int w) {
    weights[w] = weight_of(softmaxes[w][head].peak, peak);
    total = fmaf(weights[w], softmaxes[w][head].total, total);
  });
  if (splits.count > 1 && threadIdx.x % kTeam == 0) splits.softmaxes[result] = {peak, total};
  for (int col = threadIdx.x % kTeam; col < width; col += kTeam) {
    float sum = 0;
    repeat<kWarps>([&](int w) { sum = fmaf(weights[w], sums[w][head][col], sum); });
    if (splits.count > 1) {
      splits.sums[result * width + col] = sum;
    } else {
      out[result * width + col] = T(share_of(sum, total));
    }
  }
}

// A block takes a head, and a thread one of its features.
template <class T>
__global__ void __launch_bounds__(kMostWidth) join_splits(Splits splits, int width, T* out) {
  static_assert(kMostSplits == 2 * kWarpSize);
  constexpr int kBatch = 16;
  follow_previous_kernel();
  const int64_t first = int64_t(blockIdx.x) * splits.count;
  const int col = threadIdx.x;
  Softmax own[2];
  repeat<2>([&](int i) {
    const int split = i * kWarpSize + own_lane();
    own[i] = split < splits.count ? splits.softmaxes[first + split] : Softmax{-INFINITY, 0};
  });
  float sums[kMostSplits];
  repeat<kMostSplits>([&](int split) {
    sums[split] = split < splits.count && col < width ? splits.sums[(first + split) * width + col] : 0;
  });
  const float peak = warp_max(at_least(own[0].peak, own[1].peak));
  const float weights[2] = {weight_of(own[0].peak, peak), weight_of(own[1].peak, peak)};
  const float total = warp_sum(weights[0] * own[0].total + weights[1] * own[1].total);
  float sum = 0;
  repeat<kMostSplits / kBatch>([&](int batch) {
    if (batch * kBatch >= splits.count) return;
    repeat<kBatch>([&](int i) {
      const int split = batch * kBatch + i;
      sum = fmaf(__shfl_sync(kAllLanes, weights[split / kWarpSize], split % kWarpSize), sums[split], sum);
    });
  });
  if (col < width) out[int64_t(blockIdx.x) * width + col] = T(share_of(sum, total));
}

}  // namespace

void decode(Context& context, const Decoding& call, void* out) {
  const Launcher launch(context);
  const int64_t tasks = int64_t(call.batch) * call.key_heads * ceil_div(call.group(), kHeads);
  const int64_t heads = int64_t(call.batch) * call.heads, rounds = ceil_div(call.capacity, kWarps * kTile);
  // A second launch costs as much as two rounds.
  const int64_t most = rounds <= 2 ? 1 : std::min<int64_t>(rounds, kMostSplits);
  Splits splits{int(std::clamp<int64_t>(3 * launch.multiprocessors / tasks, 1, most))};
  if (splits.count > 1) {
    splits.softmaxes = context.scratch<Softmax>(heads * splits.count);
    splits.sums = context.scratch<float>(heads * splits.count * call.width);
  }
  with_half_type(call.dtype, [&]<class T>(T) {
    const auto kernel = call.width <= kChunk       ? decode_kernel<T, 1>
                        : call.width <= 2 * kChunk ? decode_kernel<T, 2>
                                                   : decode_kernel<T, 4>;
    launch(kernel, {tasks * splits.count, kThreads}, call, splits, static_cast<T*>(out));
    if (splits.count > 1) {
      launch(join_splits<T>, {heads, round_up(call.width, kWarpSize)}, splits, call.width, static_cast<T*>(out));
    }
  });
}

}  // namespace hk::attention
