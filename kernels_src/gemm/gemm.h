// The label GEMM's kernels over pointers and sizes. cpu/ and cuda/ each implement this header, and bce.cpp builds the
// loss, its gradients and the training step from it.
//
// Sums are taken in fp32, in an order that the shapes fix. The factors of a product share one dtype: bf16 or fp16, and
// on the CPU also fp32. The binding has checked all shapes, and every size is between 1 and kMaxSize. Addresses and
// strides are aligned to one element and no more, unless a comment says so. No output overlaps an input.
#pragma once

#include <cstdint>

#include "common/arithmetic.h"
#include "common/context.h"

namespace hk::gemm {

constexpr int64_t kMaxSize = int64_t{1} << 30;

// Strides count elements. One is 1, and the other is at least the length of a line, if there are several lines.
struct Matrix {
  void* data;
  int64_t rows, cols;
  int64_t row_stride, col_stride;
  Dtype dtype;

  HK_HOST_DEVICE bool row_major() const { return col_stride == 1; }
  HK_HOST_DEVICE Matrix transposed() const { return {data, cols, rows, col_stride, row_stride, dtype}; }

  HK_HOST_DEVICE void* at(int64_t row, int64_t col) const {
    return static_cast<char*>(data) + (row * row_stride + col * col_stride) * (dtype == Dtype::kFloat32 ? 4 : 2);
  }

  HK_HOST_DEVICE Matrix row_range(int64_t first, int64_t count) const {
    return {at(first, 0), count, cols, row_stride, col_stride, dtype};
  }
};

// Dense, in fp32 or the dtype of the factors.
struct Vector {
  void* data;
  Dtype dtype;
};

// A number of which a part may lie in the operands' memory, where the host can't see it.
struct Scalar {
  float value;
  const float* times = nullptr;

  HK_HOST_DEVICE float get() const { return times ? value * *times : value; }
};

// With a seed, a 16-bit result is rounded stochastically, as rounding.h says. An fp32 result ignores it.
struct Rounding {
  const int64_t* seed = nullptr;  // in the operands' memory
  int64_t first_row = 0;          // the number of the result's row 0 in the whole matrix
};

// out = alpha * sum + beta * out, then the sigmoid of that if asked, all in fp32 and rounded once.
// If beta.value is 0, out is not read. A sigmoid and a seed never come together.
struct Epilogue {
  Scalar alpha{1}, beta{0};
  bool sigmoid = false;
  Rounding rounding{};
};

// out = epilogue(a @ b), for a of [m, k] and b of [k, n], each row-major or column-major. out is row-major, in fp32 or
// the dtype of the factors. Memory between the lines of a matrix may hold NaN, and is never written.
void product(Context& context, const Matrix& a, const Matrix& b, const Matrix& out, const Epilogue& epilogue);

// The two products that follow a run's grads, which are those of Terms below:
//   grad_x = x_epilogue(grads.T @ weight), and then out = epilogue(grads @ x).
// All are row-major. Unlike any other output, `out` may be the weight itself, and it is read only then.
struct GradProducts {
  Matrix grads, x, weight;
  Matrix grad_x, out;
  Epilogue x_epilogue, epilogue;
};

// Makes both in one pass over the grads and the weight, or returns false if it can't.
#ifdef CUDA_KERNEL
bool in_one_pass(Context& context, const GradProducts& products);
#else
inline bool in_one_pass(Context&, const GradProducts&) { return false; }
#endif

// A run of adjacent labels, with logit[label][row] = dot(weight[label], x[row]) + bias[label].
struct Logits {
  Matrix x;       // [rows, width], row-major
  Matrix weight;  // [labels, width], row-major
  Vector bias;    // [labels], or null data
};

constexpr int64_t kGradsAlign = 8;

// A logit's gradient lies in [-1, 1], and mostly near 0. Lifted, it keeps fp16's full precision down to 2^-29. The
// reduction's and the caller's factors are applied to the sums instead, in fp32.
constexpr float lift_of(Dtype dtype) { return dtype == Dtype::kFloat16 ? 0x1p15f : 1; }

// What the two passes over the logits write. At least one of loss and grads.data is there.
struct Terms {
  float* loss;  // [rows], added to; or null

  // [labels, rows] in the dtype of the factors, or null data. It is row-major scratch, aligned to 64 bytes, with a row
  // stride of round_up(rows, kGradsAlign). Its padding may be overwritten with anything.
  Matrix grads;

  // An entry of grads is multiplied by scale * row_scale[row] before it is rounded. That lifts it into fp16's range.
  float scale;
  const float* row_scale;  // [rows], or null for ones
};

// Treats every label as negative. Without grads, `logits` may hold any number of labels.
//   loss[row]        += the sum over the labels of softplus(logit)
//   grads[label][row] = scale * row_scale[row] * sigmoid(logit)
// Most logits of a trained head lie far below zero, so both must keep their relative precision there.
void negatives(Context& context, const Logits& logits, const Terms& terms);

// Each row's positive labels, numbered in the whole classifier, in any order. -1 is padding.
struct Positives {
  const int64_t* ids;  // dense [rows, most]
  int64_t most;
  int64_t first_label;  // the id of the run's label 0
  int64_t all_labels;   // of the whole classifier
};

// Follows `negatives`, with the same logits and terms. For each distinct id of a row that lies in the run:
//   loss[row]        -= logit, since softplus(-logit) = softplus(logit) - logit
//   grads[label][row] = -scale * row_scale[row] * sigmoid(-logit)
// No other id is used as an index. One outside [-1, all_labels) makes loss[row] NaN; on the CPU the binding has
// refused it already.
void positives(Context& context, const Logits& logits, const Positives& positives, const Terms& terms);

// out[label] = epilogue(the sum of grads[label]), for the grads of Terms. There is no sigmoid. Stochastic rounding
// takes the element to lie in column kBiasColumn of rounding.h.
void sum_rows(Context& context, const Matrix& grads, const Vector& out, const Epilogue& epilogue);

// How many labels' grads to hold at once: at least 1, and the same on every call with these sizes. Scratch that the
// kernels ask for during one run of labels is used again for the next.
int64_t labels_at_once(Context& context, int64_t rows, int64_t width, Dtype dtype);

}  // namespace hk::gemm
