#include "low_rank.h"

namespace hk::moe {
namespace {

constexpr int64_t kStep = kRowAlign == 1 ? 1 : 8;  // on CUDA, lines start at multiples of 16 bytes

Array scratch_array(Context& context, Dtype dtype, int64_t experts, int64_t lines, int64_t length) {
  void* data = context.scratch_bytes(experts * lines * length * size_of(dtype));
  return {data, dtype, {experts, lines, length}, {lines * length, length, 1}};
}

// The array itself if a product can read its last axis as lines, and else a copy.
Array in_lines(Context& context, const Array& array, Dtype dtype) {
  const auto is_whole = [](int64_t count) { return count > 0 && count % kStep == 0; };
  if (array.dtype == dtype && array.strides[2] == 1 && is_whole(array.sizes[2]) && is_whole(array.strides[1]) &&
      is_whole(array.strides[0]) && reinterpret_cast<uintptr_t>(array.data) % (kStep * size_of(dtype)) == 0) {
    return array;
  }
  const Array copy = scratch_array(context, dtype, array.sizes[0], array.sizes[1], round_up(array.sizes[2], kStep));
  restride(context, array, copy);
  return copy;
}

Weights as_weights(const Array& array) {
  const auto &sizes = array.sizes, &strides = array.strides;
  return {array.data, sizes[0], sizes[1], sizes[2], strides[0], strides[1], strides[2], nullptr};
}

}  // namespace

Expansion expansion_of(Context& context, const Matrix& input, bool gathers, const Weights& weights,
                       const Routing& routing) {
  const LowRank& term = weights.low_rank;
  if (term.rank() == 0) return {};
  const Dtype dtype = input.dtype;
  Matrix low{term.low, routing.rows(), padded_rank(term.rank()), dtype};
  if (!low.data) low.data = context.scratch_bytes(low.rows * low.cols * size_of(dtype));
  const Array b =
      weights.transposed() ? swapped(in_lines(context, term.b, dtype)) : in_lines(context, swapped(term.b), dtype);
  shrink(context, input, gathers, as_weights(in_lines(context, term.a, dtype)), term.scale, routing, low);
  return {low, as_weights(b)};
}

void factor_grad(Context& context, const Matrix& low, const Scores& scores, const Matrix& wide, bool gathers,
                 const Routing& routing, const Array& out) {
  const auto [experts, rank, width] = out.sizes;
  const bool is_dense = out.strides[2] == 1 && out.strides[1] == width && out.strides[0] == rank * width;
  const Array dense = is_dense ? out : scratch_array(context, out.dtype, experts, rank, width);
  dense_factor_grad(context, low, scores, wide, gathers, routing, dense);
  if (!is_dense) restride(context, dense, out);
}

}  // namespace hk::moe
