// The MoE kernels over pointers and sizes. cpu/ and cuda/ each implement this header.
//
// A slot is one choice of one token: slot = token * top_k + choice. Routing gives every slot a row, so that the rows
// of an expert are adjacent. Sums are taken in fp32, in an order that the shapes and the routing fix.
// The binding has checked all shapes; tokens, top_k, experts and every width are at least 1.
#pragma once

#include <cstdint>

#include "common/arithmetic.h"
#include "common/context.h"
#include "common/formats.h"
#include "common/gate.h"

namespace hk::moe {

// Each expert's rows are padded to a multiple of this. On CUDA no tile then straddles two experts.
#ifdef CUDA_KERNEL
constexpr int kRowAlign = 16;
#else
constexpr int kRowAlign = 1;
#endif

constexpr int64_t max_rows(int64_t slots, int64_t experts) { return slots + (kRowAlign - 1) * experts; }

// A dense row-major matrix. On CUDA its start and width are multiples of 16 bytes.
struct Matrix {
  void* data;
  int64_t rows, cols;
  Dtype dtype;
};

// Any strides, and any dtype. Strides count elements.
struct Array {
  void* data;
  Dtype dtype;
  int64_t sizes[3], strides[3];
};

inline Array swapped(const Array& array) {
  const auto &sizes = array.sizes, &strides = array.strides;
  return {array.data, array.dtype, {sizes[0], sizes[2], sizes[1]}, {strides[0], strides[2], strides[1]}};
}

// Adds scale * b^T @ a to a weight. A product then has two steps: low[row] = scale * a @ input, and b^T @ low[row]
// joins the sums of the weight's own product.
struct LowRank {
  Array a, b;  // [experts, rank, in] and [experts, rank, out]
  float scale;
  void* low;  // gets [rows, padded_rank] in the dtype of the matrices, unless it is null

  int64_t rank() const { return a.sizes[1]; }  // 0 if there is no such term
};

constexpr int64_t kMaxRank = 4096;
constexpr int64_t padded_rank(int64_t rank) { return round_up(rank, kRowAlign); }

// One linear layer an expert, [experts, out, in], in the dtype of the matrices. Strides count elements, and one of
// the last two is 1. Packed weights have null data, and the strides that their values would have if they were unpacked.
// So where they are transposed, `out` counts the packed columns.
struct Weights {
  const void* data;
  int64_t experts, out, in;
  int64_t expert_stride, out_stride, in_stride;
  const void* bias;  // dense [experts, out], or null
  LowRank low_rank = {};
  PackedWeights packed = {};

  bool transposed() const { return in_stride != 1; }
};

// The router's weights, dense [tokens, top_k], in fp32 or the dtype of the matrices. Null data means all ones.
struct Scores {
  const void* data;
  Dtype dtype;
};

// The router's choices, dense [tokens, top_k]. A slot whose id is outside [0, experts) is skipped.
struct Choices {
  const int64_t* ids;
  int64_t tokens, top_k;
};

struct Routing {
  int32_t* offsets;   // [experts + 1]: expert e owns rows offsets[e] up to offsets[e + 1], in slot order
  int32_t* row_slot;  // [max_rows]: -1 for padding and for the rows past the last expert
  int32_t* slot_row;  // [tokens * top_k]: -1 for a skipped slot
  int64_t tokens, top_k, experts;

  int64_t slots() const { return tokens * top_k; }
  int64_t rows() const { return max_rows(slots(), experts); }
};

void route(Context& context, const Choices& choices, const Routing& routing);

// pre[row] = weights[expert] @ hidden[token] + bias[expert]; act[row] = gate(pre[row]), from the unrounded sums.
// pre.data may be null. Rows past the last expert are left unwritten, here and in down_backward.
void up(Context& context, const Matrix& hidden, const Weights& weights, const Routing& routing, const Gate& gate,
        const Matrix& act, const Matrix& pre);

// out[token] = the sum over its slots of score * (weights[expert] @ act[row] + bias[expert]).
void down(Context& context, const Matrix& act, const Weights& weights, const Routing& routing, const Scores& scores,
          const Matrix& out);

// The result of route, up and down, by the fastest way for these sizes.
void experts(Context& context, const Matrix& hidden, const Weights& up_weights, const Weights& down_weights,
             const Choices& choices, const Scores& scores, const Gate& gate, const Matrix& out);

// The same, always by way of route, up and down, which fill routing, act and pre.
void experts_with_pre(Context& context, const Matrix& hidden, const Weights& up_weights, const Weights& down_weights,
                      const Choices& choices, const Scores& scores, const Gate& gate, const Routing& routing,
                      const Matrix& act, const Matrix& pre, const Matrix& out);

// The backward of down and of the gate. weights is the down-projection's transpose, without its bias. For each row,
// with g = weights[expert] @ grad_out[token] and act = gate(pre[row]):
//   grad_scores[slot] = dot(g, act), and 0 for a skipped slot
//   grad_pre[row]     = score * g, carried back through the gate
//   scaled_act[row]   = score * act
// Padding rows become zero.
void down_backward(Context& context, const Matrix& grad_out, const Weights& weights, const Matrix& pre,
                   const Routing& routing, const Scores& scores, const Gate& gate, const Matrix& grad_pre,
                   const Matrix& scaled_act, float* grad_scores);

// out[e] = the sum over expert e's rows of outer(by_row[row], by_token[token]), and zero if it has none. out is dense
// [experts, by_row.cols, by_token.cols], or with the last two axes swapped if token_side_first.
// Padding rows of by_row must be finite.
void weight_grad(Context& context, const Matrix& by_row, const Matrix& by_token, const Routing& routing,
                 bool token_side_first, void* out);

// The gradient of a low-rank factor: out[e] = the sum over expert e's rows of outer(score * low[row], wide[row]). With
// `gathers`, wide has one row a token. out is [experts, rank, wide.cols].
void factor_grad(Context& context, const Matrix& low, const Scores& scores, const Matrix& wide, bool gathers,
                 const Routing& routing, const Array& out);

// out[e][j][i] = in[e][i][j] for dense matrices of elements of 1, 2, 4 or 8 bytes, at any element alignment.
void transpose(Context& context, const void* in, void* out, int64_t experts, int64_t rows, int64_t cols,
               int64_t element_size);

}  // namespace hk::moe
