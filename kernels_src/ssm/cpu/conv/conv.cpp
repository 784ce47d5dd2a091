// The causal convolution. A task takes a strip of channels through a tile of one row's tokens.
#include "conv/conv.h"

#include "common/cpu/memory.h"
#include "common/cpu/parallel.h"
#include "common/cpu/simd.h"

namespace hk::ssm::conv {
namespace {

constexpr int kStrip = 512;  // its filter and the rows under it stay in L1
constexpr int kTileTokens = 128;

struct Tile {
  int row, first, last, channel, count;
  int64_t part;
};

#define HK_SIMD_SOURCE "cpu/conv/conv_simd.h"
#include "common/cpu/for_each_simd.h"

int64_t parts_of(const Conv& conv, int length) { return int64_t{conv.batch} * ceil_div(length, kTileTokens); }

// Calls body(tile, taps) for the first `length` tokens of each row.
template <class Body>
void for_each_tile(const Conv& conv, int length, const Body& body) {
  const int64_t strips = ceil_div(conv.channels, kStrip), tiles = ceil_div(length, kTileTokens);
  const int threads = hk::cpu::threads_for(int64_t{conv.batch} * length * conv.channels);
  hk::cpu::parallel_tasks(parts_of(conv, length) * strips, threads, [&](int64_t task, int) {
    const int64_t part = task / strips;
    const int row = part / tiles, first = part % tiles * kTileTokens, channel = task % strips * kStrip;
    const Tile tile{
        row, first, std::min(first + kTileTokens, length), channel, std::min(kStrip, conv.channels - channel), part};
    with_taps(conv, [&](auto taps) { body(tile, taps); });
  });
}

void prepare_result(const Conv& conv, void* result) {
  hk::cpu::prefer_huge_pages(result, conv.dense_index(conv.batch, 0) * size_of(conv.x.dtype));
}

}  // namespace

void forward(Context&, const Conv& conv, void* y) {
  prepare_result(conv, y);
  for_each_tile(conv, conv.length,
                [&](const Tile& tile, auto taps) { HK_SIMD_CALL(forward_tile<taps>(conv, tile, y)); });
}

void resume(Context&, const Conv& conv, const State& state, void* y) {
  for_each_tile(conv, conv.taps(),
                [&](const Tile& tile, auto taps) { HK_SIMD_CALL(resume_tile<taps>(conv, state, tile, y)); });
}

ParameterParts backward(Context& context, const Conv& conv, const View& grad_y, void* grad_x) {
  const int64_t count = parts_of(conv, conv.length);
  float* parts = context.scratch<float>(count * conv.channels * (conv.width + 1));
  prepare_result(conv, grad_x);
  for_each_tile(conv, conv.length, [&](const Tile& tile, auto taps) {
    HK_SIMD_CALL(backward_tile<taps>(conv, grad_y, tile, grad_x, parts));
  });
  return {parts, count};
}

}  // namespace hk::ssm::conv
