// The ops on tensors: each checks its operands, allocates its results and calls the kernel of the same name.
//
// q, k, v, out and grad_out come in as [batch, heads, length, dim]. Results of that kind are returned as dense
// [batch, length, heads, dim].
#pragma once

#include <tuple>

#include "common/torch/glue.h"

namespace hk::mra::ops {

// means, tokens
std::tuple<Tensor, Tensor> summarize(const Tensor& q, const Tensor& k, const Tensor& v, const MaybeTensor& mask);

Tensor select(const Tensor& means, const Tensor& tokens, double scale, int64_t budget, int64_t first_n,
              int64_t diagonal_n);

// out, log_sums, peaks
std::tuple<Tensor, Tensor, Tensor> attend(const Tensor& q, const Tensor& k, const Tensor& v, const Tensor& means,
                                          const Tensor& tokens, const Tensor& selection, double scale, bool full,
                                          bool allow_tf32);

// The gradients of q, k and v.
std::tuple<Tensor, Tensor, Tensor> attend_backward(const Tensor& grad_out, const Tensor& out, const Tensor& log_sums,
                                                   const Tensor& peaks, const Tensor& q, const Tensor& k,
                                                   const Tensor& v, const Tensor& means, const Tensor& tokens,
                                                   const Tensor& selection, double scale, bool full, bool allow_tf32);

// summarize, select and attend in one call, which keeps nothing for a backward pass.
Tensor attention(const Tensor& q, const Tensor& k, const Tensor& v, const MaybeTensor& mask, int64_t budget,
                 int64_t first_n, int64_t diagonal_n, double scale, bool full, bool allow_tf32);

std::tuple<Tensor, Tensor> index_max(const Tensor& values, const Tensor& indices, int64_t query_blocks,
                                     int64_t key_blocks);

Tensor mm_to_sparse(const Tensor& queries, const Tensor& keys, const Tensor& indices);

Tensor sparse_dense_mm(const Tensor& sparse, const Tensor& indices, const Tensor& dense, int64_t query_blocks);

Tensor reduce_sum(const Tensor& sparse, const Tensor& indices, int64_t query_blocks, int64_t key_blocks);

Tensor scatter(const Tensor& dense, const Tensor& indices, int64_t key_blocks);

}  // namespace hk::mra::ops
