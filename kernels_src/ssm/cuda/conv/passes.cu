// The forward and backward pass. A warp takes a strip of adjacent channels through a tile of one row's tokens, and
// keeps the latest tokens in registers. So it reads each input once, but for a few tokens around the tile.
#include "common/cuda/launch.cuh"
#include "cursor.cuh"
#include "filter.cuh"

namespace hk::ssm::conv {
namespace {

constexpr int kWarps = 4, kThreads = kWarps * kWarpSize;  // the warps of a block take consecutive tiles of one strip
constexpr int kBatch = 8;                                 // tokens whose loads are under way together
constexpr int kMostSteps = 64, kEnoughBlocks = 8;         // the latter for each multiprocessor

struct Tiling {
  int strips, tokens, tiles;  // the last two of a tile and of a row

  // Tiles are as long as leaves enough blocks. With the `halo` tokens around it, a tile takes whole batches.
  Tiling(const Conv& conv, int thread_channels, int halo, int multiprocessors)
      : strips(ceil_div(conv.channels, kWarpSize * thread_channels)) {
    for (int steps = kMostSteps;; steps /= 2) {
      tokens = steps - halo;
      tiles = ceil_div(conv.length, tokens);
      if (blocks(conv) >= kEnoughBlocks * multiprocessors || steps < 8 * halo) break;
    }
  }

  int64_t parts(const Conv& conv) const { return ceil_div(int64_t{conv.batch} * tiles, kWarps); }
  int64_t blocks(const Conv& conv) const { return parts(conv) * strips; }
};

// What a thread works on.
template <class Values>
struct Place {
  using T = typename Values::Element;
  using Column = Cursor<typename Values::Bits>;
  int part, strip_channel, channel, row, first, last;
  bool exists;

  __device__ __forceinline__ Place(const Conv& conv, const Tiling& tiling) : part(blockIdx.x / tiling.strips) {
    strip_channel = blockIdx.x % tiling.strips * kWarpSize * Values::kCount;
    channel = strip_channel + own_lane() * Values::kCount;
    const int64_t tile = int64_t{part} * kWarps + threadIdx.x / kWarpSize;
    row = tile / tiling.tiles;
    first = int(tile - int64_t{row} * tiling.tiles) * tiling.tokens;
    last = min(first + tiling.tokens, conv.length);
    exists = row < conv.batch && channel < conv.channels;
  }

  __device__ __forceinline__ Column column(const void* data, int64_t row_start, int64_t stride) const {
    return {reinterpret_cast<const char*>(static_cast<const T*>(data) + row_start + channel), stride * int{sizeof(T)}};
  }

  __device__ __forceinline__ Column column(const View& view) const {
    return column(view.data, row * view.strides[0], view.strides[1]);
  }

  // Calls body(span, tokens, result) for each sequence's part of the tile, and zeroes the result at unused tokens.
  template <class Body>
  __device__ __forceinline__ void for_each_span(const Conv& conv, void* result, const Body& body) const {
    const Column out = column(result, conv.dense_index(row, 0), conv.channels);
    for (int from = first, to; from < last; from = to) {
      const Span span = conv.span_at(row, from);
      to = min(span.end, last);
      if (span.used) {
        body(span, Range{from, to}, out);
      } else {
#pragma unroll 1
        for (int t = from; t < to; ++t) out.from(t).store({}, true);
      }
    }
  }
};

template <class Values, int kTaps>
__global__ void __launch_bounds__(kThreads, kTaps == kFewTaps ? 6 : 4)
    forward_kernel(Conv conv, Tiling tiling, void* y) {
  constexpr int kHistory = kTaps - 1;
  const Place<Values> place(conv, tiling);
  follow_previous_kernel();
  if (!place.exists) return;

  const Filter<Values, kTaps> filter(conv, place.channel);
  place.for_each_span(conv, y, [&](const Span& span, Range own, auto result) {
    const Range seen{span.begin, own.end};
    auto x = place.column(conv.x).from(own.begin - kHistory), out = result.from(own.begin - kHistory);
    Window<Values, kTaps> inputs;
#pragma unroll 1
    for (int start = own.begin - kHistory; start < own.end; start += kBatch) {
      typename Values::Bits batch[kBatch];
#pragma unroll
      for (int i = 0; i < kBatch; ++i) batch[i] = x.load(seen.has(start + i));
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        inputs.push(Values::of(batch[i]));
        out.store(activate(filter.apply(inputs), conv.silu).bits(), own.has(start + i));
      }
    }
  });
}

// The gradient before the activation.
template <class Values>
__device__ __forceinline__ Values through_silu(Values grad, const Values& sum) {
#pragma unroll
  for (int c = 0; c < Values::kCount; ++c) {
    const float gate = sigmoid(sum[c]);
    grad[c] *= gate * fmaf(sum[c], 1 - gate, 1);
  }
  return grad;
}

// A thread's terms of the gradients of the taps and the bias.
template <class Values, int kTaps>
struct ParameterSums {
  static constexpr int kRows = kTaps + 1;
  Values rows[kRows] = {};

  __device__ __forceinline__ void add(const Values& grad, const Window<Values, kTaps>& inputs) {
#pragma unroll
    for (int c = 0; c < Values::kCount; ++c) {
#pragma unroll
      for (int k = 0; k < kTaps; ++k) rows[k][c] = fmaf(grad[c], inputs.tokens[k][c], rows[k][c]);
      rows[kTaps][c] += grad[c];
    }
  }

  // The block's sum makes one part. Every thread must call this.
  __device__ __forceinline__ void store(float* parts, const Conv& conv, const Place<Values>& place) const {
    constexpr int kOwn = Values::kCount * kRows, kStripSums = kWarpSize * kOwn;
    __shared__ float by_warp[kWarps * kStripSums];
#pragma unroll
    for (int i = 0; i < kOwn; ++i) by_warp[threadIdx.x * kOwn + i] = rows[i % kRows][i / kRows];
    __syncthreads();
    for (int i = threadIdx.x; i < kStripSums; i += kThreads) {
      const int channel = place.strip_channel + i / kRows, tap = i % kRows;
      float total = 0;
#pragma unroll
      for (int warp = 0; warp < kWarps; ++warp) total += by_warp[warp * kStripSums + i];
      if (channel < conv.channels && tap >= conv.first_tap()) parts[part_index(conv, place.part, channel, tap)] = total;
    }
  }
};

template <class Values, int kTaps>
__global__ void __launch_bounds__(kThreads, kTaps == kFewTaps ? 3 : 2)
    backward_kernel(Conv conv, Tiling tiling, View grad_y, void* grad_x, float* parts) {
  constexpr int kHistory = kTaps - 1;
  const Place<Values> place(conv, tiling);
  ParameterSums<Values, kTaps> sums;
  follow_previous_kernel();

  if (place.exists) {
    const Filter<Values, kTaps> filter(conv, place.channel);
    place.for_each_span(conv, grad_x, [&](const Span& span, Range own, auto result) {
      // An input's gradient is complete kHistory tokens later.
      const Range seen{span.begin, min(own.end + kHistory, span.end)};
      const int first = own.begin - kHistory;
      auto x = place.column(conv.x).from(first), incoming = place.column(grad_y).from(first);
      auto out = result.from(first - kHistory);
      Window<Values, kTaps> inputs, grads;
#pragma unroll 1
      for (int start = first; start < own.end + kHistory; start += kBatch) {
        typename Values::Bits x_batch[kBatch], grad_batch[kBatch];
#pragma unroll
        for (int i = 0; i < kBatch; ++i) {
          x_batch[i] = x.load(seen.has(start + i));
          grad_batch[i] = incoming.load(seen.has(start + i));
        }
#pragma unroll
        for (int i = 0; i < kBatch; ++i) {
          inputs.push(Values::of(x_batch[i]));
          Values grad = Values::of(grad_batch[i]);
          if (conv.silu) grad = through_silu(grad, filter.apply(inputs));
          grads.push(grad);
          if (own.has(start + i)) sums.add(grad, inputs);
          out.store(filter.apply_transposed(grads).bits(), own.has(start + i - kHistory));
        }
      }
    });
  }
  sums.store(parts, conv, place);
}

// Whether each token's channels can be read 8 bytes at a time.
bool is_wide(const Conv& conv, const View& view) {
  const int64_t values = conv.channels | view.strides[0] | view.strides[1];
  return (reinterpret_cast<uintptr_t>(view.data) | values * size_of(view.dtype)) % sizeof(uint2) == 0;
}

// Calls function(Values{}, taps) with a thread's Channels.
template <class Function>
void with_channels(const Conv& conv, bool wide, const Function& function) {
  const auto with_type = [&](auto type) {
    using T = decltype(type);
    with_taps(conv,
              [&](auto taps) { wide ? function(Channels<T, true>{}, taps) : function(Channels<T, false>{}, taps); });
  };
  conv.x.dtype == Dtype::kFloat32 ? with_type(float{}) : with_half_type(conv.x.dtype, with_type);
}

}  // namespace

void forward(Context& context, const Conv& conv, void* y) {
  const Launcher launch(context);
  with_channels(conv, is_wide(conv, conv.x), [&](auto values, auto taps) {
    using Values = decltype(values);
    constexpr int kTaps = decltype(taps)::value;
    const Tiling tiling(conv, Values::kCount, kTaps - 1, launch.multiprocessors);
    launch(forward_kernel<Values, kTaps>, {tiling.blocks(conv), kThreads}, conv, tiling, y);
  });
}

ParameterParts backward(Context& context, const Conv& conv, const View& grad_y, void* grad_x) {
  const Launcher launch(context);
  ParameterParts parts;
  with_channels(conv, is_wide(conv, conv.x) && is_wide(conv, grad_y), [&](auto values, auto taps) {
    using Values = decltype(values);
    constexpr int kTaps = decltype(taps)::value;
    const Tiling tiling(conv, Values::kCount, 2 * (kTaps - 1), launch.multiprocessors);
    parts.count = tiling.parts(conv);
    parts.data = context.scratch<float>(parts.count * conv.channels * (conv.width + 1));
    launch(backward_kernel<Values, kTaps>, {tiling.blocks(conv), kThreads}, conv, tiling, grad_y, grad_x, parts.data);
  });
  return parts;
}

}  // namespace hk::ssm::conv
