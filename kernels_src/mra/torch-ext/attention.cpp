// The ops of mra.h.
#include <array>
#include <utility>

#include "mra.h"
#include "operands.h"

namespace hk::mra::ops {
namespace {

constexpr int64_t kDimStep = kOnCuda ? 8 : 1;

Sizes checked(const Sizes& sizes) {
  HK_CHECK(sizes.batch > 0 && sizes.heads > 0, "expected at least one sequence and one head");
  HK_CHECK(sizes.length > 0 && sizes.blocks() <= kMaxBlocks,  //
           "expected 1 to ", kMaxBlocks * kBlock, " positions, got ", sizes.length);
  HK_CHECK(sizes.dim > 0 && sizes.dim <= kMaxDim && sizes.dim % kDimStep == 0,  //
           "expected a head size of at most ", kMaxDim, " that is a positive multiple of ", kDimStep, ", got ",
           sizes.dim);
  return sizes;
}

Budget budget_of(int64_t blocks, int64_t first_n, int64_t diagonal_n) {
  HK_CHECK(blocks >= 0 && first_n >= 0 && diagonal_n >= 0,  //
           "expected a budget and priors of at least 0, got ", blocks, ", ", first_n, " and ", diagonal_n);
  // Larger values mean the same as these, which fit 32 bits.
  return {std::min<int64_t>(blocks, kMaxBlocks * kMaxBlocks), std::min<int64_t>(first_n, kMaxBlocks),
          std::min<int64_t>(diagonal_n, 2 * kMaxBlocks)};
}

Summary summary_of(Call& call, const Sizes& sizes, const Tensor& means, const Tensor& tokens) {
  return {dense_input<float>(call, means, "means", {3, sizes.batch, sizes.heads, sizes.blocks(), sizes.dim},
                             ScalarType::Float),
          dense_input<uint32_t>(call, tokens, "tokens", {sizes.batch, sizes.blocks()}, ScalarType::Int)};
}

// A call on q, k and v, whose other operands must agree with q.
struct QkvCall {
  Call call;
  ScalarType scalar_type;
  Dtype dtype;
  Sizes sizes;
  Qkv inputs;

  QkvCall(const Tensor& q, const Tensor& k, const Tensor& v)
      : call(q), scalar_type(q.scalar_type()), dtype(dtype_of(q, "q")) {
    call.check(q, "q", {kAny, kAny, kAny, kAny}, scalar_type);
    const auto shape = q.sizes();
    sizes = checked({shape[0], shape[1], shape[2], shape[3]});
    inputs = {input(q, "q"), input(k, "k"), input(v, "v")};
  }

  // A copy is made only if the kernels can't read the tensor in place.
  Heads input(const Tensor& tensor, const char* name) {
    const auto [batch, heads, length, dim] = sizes;
    call.check(tensor, name, {batch, heads, length, dim}, scalar_type);
    const auto strides = tensor.strides();
    // The stride of an axis of size 1 can be anything.
    const Heads view{tensor.data_ptr(), batch > 1 ? strides[0] : dim, heads > 1 ? strides[1] : dim,
                     length > 1 ? strides[2] : dim};
    const uintptr_t steps = (view.batch_stride | view.head_stride | view.row_stride) * size_of(dtype);
    const bool aligned = (reinterpret_cast<uintptr_t>(view.data) | steps) % kByteAlign == 0;
    if ((dim == 1 || strides[3] == 1) && aligned && view.row_stride * size_of(dtype) <= UINT32_MAX) return view;
    return {call.keep(call.dense_copy(tensor)), heads * length * dim, length * dim, dim};
  }

  Tensor new_result() const { return call.empty({sizes.batch, sizes.length, sizes.heads, sizes.dim}, scalar_type); }

  Heads result(const Tensor& tensor) const {
    return {tensor.data_ptr(), sizes.length * sizes.heads * sizes.dim, sizes.dim, sizes.heads * sizes.dim};
  }

  const uint8_t* mask(const MaybeTensor& tensor) {
    if (!tensor) return nullptr;
    return dense_input<uint8_t>(call, *tensor, "mask", {sizes.batch, sizes.length}, ScalarType::Bool);
  }

  Attention attention(const Tensor& means, const Tensor& tokens, const Tensor& selection, double scale, bool full,
                      bool allow_tf32) {
    const uint32_t* words = dense_input<uint32_t>(
        call, selection, "selection", {sizes.batch, sizes.heads, sizes.blocks(), sizes.words()}, ScalarType::Int);
    return {sizes, dtype, inputs, summary_of(call, sizes, means, tokens), words, float(scale), full, allow_tf32};
  }

  Normalizers normalizers(const Tensor& log_sums, const Tensor& peaks) {
    const int64_t batch = sizes.batch, heads = sizes.heads, blocks = sizes.blocks();
    return {dense_input<float>(call, log_sums, "log_sums", {batch, heads, blocks * kBlock}, ScalarType::Float),
            dense_input<float>(call, peaks, "peaks", {batch, heads, blocks}, ScalarType::Float)};
  }
};

// Arrays of 4-byte elements, aligned as if each had an allocation of its own.
template <class... Counts>
std::array<void*, sizeof...(Counts)> scratch_arrays(Call& call, Counts... counts) {
  constexpr int64_t kStep = 64;
  uint32_t* next = call.scratch<uint32_t>((round_up(counts, kStep) + ...));
  return {std::exchange(next, next + round_up(counts, kStep))...};
}

}  // namespace

std::tuple<Tensor, Tensor> summarize(const Tensor& q, const Tensor& k, const Tensor& v, const MaybeTensor& mask) {
  QkvCall op(q, k, v);
  const Sizes& sizes = op.sizes;
  Tensor means = op.call.empty({3, sizes.batch, sizes.heads, sizes.blocks(), sizes.dim}, ScalarType::Float);
  Tensor tokens = op.call.empty({sizes.batch, sizes.blocks()}, ScalarType::Int);
  mra::summarize(op.call, sizes, op.dtype, op.inputs, op.mask(mask),
                 {data_of<float>(means), data_of<uint32_t>(tokens)});
  return {means, tokens};
}

Tensor select(const Tensor& means, const Tensor& tokens, double scale, int64_t budget, int64_t first_n,
              int64_t diagonal_n) {
  Call call(means);
  call.check(means, "means", {3, kAny, kAny, kAny, kAny}, ScalarType::Float);
  const auto shape = means.sizes();
  const Sizes sizes = checked({shape[1], shape[2], shape[3] * kBlock, shape[4]});
  Tensor selection = call.empty({sizes.batch, sizes.heads, sizes.blocks(), sizes.words()}, ScalarType::Int);
  mra::select(call, sizes, summary_of(call, sizes, means, tokens), scale, budget_of(budget, first_n, diagonal_n),
              data_of<uint32_t>(selection));
  return selection;
}

std::tuple<Tensor, Tensor, Tensor> attend(const Tensor& q, const Tensor& k, const Tensor& v, const Tensor& means,
                                          const Tensor& tokens, const Tensor& selection, double scale, bool full,
                                          bool allow_tf32) {
  QkvCall op(q, k, v);
  const Sizes& sizes = op.sizes;
  const Attention attention = op.attention(means, tokens, selection, scale, full, allow_tf32);
  Tensor out = op.new_result();
  Tensor log_sums = op.call.empty({sizes.batch, sizes.heads, sizes.blocks() * kBlock}, ScalarType::Float);
  Tensor peaks = op.call.empty({sizes.batch, sizes.heads, sizes.blocks()}, ScalarType::Float);
  mra::attend(op.call, attention, op.result(out), {data_of<float>(log_sums), data_of<float>(peaks)});
  return {out, log_sums, peaks};
}

std::tuple<Tensor, Tensor, Tensor> attend_backward(const Tensor& grad_out, const Tensor& out, const Tensor& log_sums,
                                                   const Tensor& peaks, const Tensor& q, const Tensor& k,
                                                   const Tensor& v, const Tensor& means, const Tensor& tokens,
                                                   const Tensor& selection, double scale, bool full, bool allow_tf32) {
  QkvCall op(q, k, v);
  const Attention attention = op.attention(means, tokens, selection, scale, full, allow_tf32);
  Tensor grad_q = op.new_result(), grad_k = op.new_result(), grad_v = op.new_result();
  mra::attend_backward(op.call, attention, op.input(out, "out"), op.normalizers(log_sums, peaks),
                       op.input(grad_out, "grad_out"), {op.result(grad_q), op.result(grad_k), op.result(grad_v)});
  return {grad_q, grad_k, grad_v};
}

Tensor attention(const Tensor& q, const Tensor& k, const Tensor& v, const MaybeTensor& mask, int64_t budget,
                 int64_t first_n, int64_t diagonal_n, double scale, bool full, bool allow_tf32) {
  QkvCall op(q, k, v);
  const Sizes& sizes = op.sizes;
  const int64_t rows = sizes.all_heads() * sizes.blocks();
  const auto [means, tokens, words, log_sums, peaks] = scratch_arrays(
      op.call, 3 * rows * sizes.dim, sizes.batch * sizes.blocks(), rows * sizes.words(), rows * kBlock, rows);
  const Summary summary{static_cast<float*>(means), static_cast<uint32_t*>(tokens)};
  uint32_t* selection = static_cast<uint32_t*>(words);
  mra::summarize(op.call, sizes, op.dtype, op.inputs, op.mask(mask), summary);
  mra::select(op.call, sizes, summary, scale, budget_of(budget, first_n, diagonal_n), selection);
  Tensor out = op.new_result();
  mra::attend(op.call, {sizes, op.dtype, op.inputs, summary, selection, float(scale), full, allow_tf32}, op.result(out),
              {static_cast<float*>(log_sums), static_cast<float*>(peaks)});
  return out;
}

}  // namespace hk::mra::ops
