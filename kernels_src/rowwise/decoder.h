// The kernels of a decoder's layers and of its loss, over pointers and sizes. Each backend defines all of them.
//
// No operand is empty. Results are dense, and on CUDA every dense operand starts at a multiple of 16 bytes. Strides
// count elements. All arithmetic is in fp32, and a result is rounded once.
#pragma once

#include "common/cross_entropy.h"
#include "common/gate.h"
#include "rowwise.h"

namespace hk::rowwise {

// Rows that lie `stride` elements apart, at any alignment.
struct Strided {
  const void* data;
  int64_t stride;
};

// What a norm multiplies by: offset + weight[column], or 1 without a weight.
struct Gains {
  const void* weight;  // dense, or null
  Dtype dtype;         // that of the rows, or fp32
  float offset;
};

// Numbered as in the Python package's norms.py.
enum class NormGate {
  kNone,
  kSiluBefore,  // norm(x * silu(gate))
  kSigmoidBefore,
  kSiluAfter,  // norm(x) * silu(gate)
  kSigmoidAfter,
};

// x / sqrt(mean(x^2) + eps) * gains, with the mean over each of a row's equal groups.
struct RmsNorm {
  Rows rows;
  int64_t groups;
  Strided x;
  Gains gains;
  float eps;
  NormGate gating = NormGate::kNone;
  Strided gate{};

  HK_HOST_DEVICE bool gated_before() const {
    return gating == NormGate::kSiluBefore || gating == NormGate::kSigmoidBefore;
  }
  HK_HOST_DEVICE bool by_silu() const { return gating == NormGate::kSiluBefore || gating == NormGate::kSiluAfter; }
};

// With a residual, sum = residual + scale * x is rounded and written, and the norm is that of the sum. There is no
// gate.
struct Residual {
  Strided rows{};
  float scale = 1;
  void* sum = nullptr;
};

struct RmsNormGrads {
  void* x;  // may be grad_out itself
  void* gate;
  void* weight;  // in the dtype of the weight, or null if it isn't wanted
};

void rms_norm(Context& context, const RmsNorm& norm, const Residual& residual, void* out);

// `grad_sum` is added to the gradient of x. Its data is null if there is none, as it must be with a gate.
void rms_norm_backward(Context& context, const RmsNorm& norm, Strided grad_out, Strided grad_sum,
                       const RmsNormGrads& grads);

// A residual stream in fp32 between layers of 16 bits, which is the dtype of the rows. All operands are dense.
struct WideResidual {
  static constexpr int64_t kMostWidth = 8192;  // The width is a multiple of 8 too.

  Rows rows;
  const float* residual;
  const void *branch, *weight;  // One of them may be null, and then its result is too.
  float eps;
  float* sum;    // residual + branch
  void* normed;  // the norm of that sum
};

void wide_residual(Context& context, const WideResidual& step);

// Queries or keys. The features of a head are adjacent.
struct Heads {
  const void* data;
  int64_t count;  // 0 for absent keys
  int64_t batch_stride, token_stride, head_stride;
  Gains gains;  // [head_dim], for a norm
  void* out;    // [batch, tokens, count, head_dim]

  // For norm_rope_backward.
  const void* norm_input;  // lies like `out`
  void* grad_weight;       // or null
};

// On CUDA, heads and their turned parts of a multiple of this size take the fast path. Their addresses and strides must
// then be multiples of 16 bytes. Only that path has a norm, for heads of at most kMostNormedFeatures.
constexpr int64_t kRopeAlign = 16, kMostNormedFeatures = 256;

// Each pair (a, b) of a head's first `rotary_dim` features becomes (a * cos - b * sin, b * cos + a * sin). A split pair
// lies at i and i + rotary_dim / 2, and any other at 2 * i and 2 * i + 1. Both sizes are even.
struct Rope {
  Dtype dtype;
  int64_t batch, tokens, head_dim, rotary_dim;
  bool split_input, split_output;
  Heads q, k;

  // Dense [batch or 1, tokens, table_width], with an entry for each pair or for each turned feature of the output.
  const void *cos, *sin;
  Dtype table_dtype;  // that of the heads, or fp32
  int64_t table_batch_stride, table_width;

  bool transposed;  // for the gradient: the heads are laid out as outputs, and the results as inputs
  bool normalize;   // whether an RMS norm of each head comes first
  float eps;

  bool is_aligned() const { return head_dim % kRopeAlign == 0 && rotary_dim % kRopeAlign == 0; }
};

void rope(Context& context, const Rope& rope);

// A transposed `rope`, whose results go on back through the norm.
void norm_rope_backward(Context& context, const Rope& rope);

// out = activation(gate) * up. The formula's `gating` is not read.
struct GatedActivation {
  Rows rows;
  Gate formula;
  Strided gate, up;
};

void gated_activation(Context& context, const GatedActivation& gated, void* out);

// The rows of both gradients lie `stride` elements apart: the width, or twice that if they share a tensor.
void gated_activation_backward(Context& context, const GatedActivation& gated, Strided grad_out, void* grad_gate,
                               void* grad_up, int64_t stride);

constexpr int64_t kMostExperts = 2048, kMostChoices = 32, kMostExpertGroups = 32;
constexpr float kRoutingEps = 1e-20f;

// How a token's logits turn into its scores.
enum class Score { kSoftmax, kSigmoid, kSqrtSoftplus };

// A token's weights are scale * the chosen scores, over their sum + kRoutingEps if they are normalised.
struct Router {
  Rows rows;  // [tokens, experts]
  const void* logits;
  int64_t top_k;
  Score score;
  bool normalize;
  float scale;
};

// Experts are chosen by score + bias, best first. NaN is the best of all, and of equals the lowest id. With several
// groups, only the experts of the `top_groups` best ones compete. A group counts as the sum of its `group_top` best.
struct Choice {
  const void* bias;  // [experts], or null
  Dtype bias_dtype;
  int64_t groups, top_groups, group_top;  // the last is 1 or 2

  // If not, the logits give the same order, and have fewer ties.
  HK_HOST_DEVICE bool by_score() const { return bias || top_groups < groups; }
};

// Both results are [tokens, top_k].
void route(Context& context, const Router& router, const Choice& choice, int64_t* ids, void* weights, Dtype dtype);

// An id that is no expert's is skipped.
void route_backward(Context& context, const Router& router, const int64_t* ids, const void* grad_weights, Dtype dtype,
                    void* grad_logits);

// An ignored token's logits are not read, and its loss and gradient are zero. A label outside the classes makes both
// NaN; on the CPU it is refused.
struct Logits {
  Rows rows;
  const void* data;
  const int64_t* labels;
  CrossEntropy loss;
  Normalizer* normalizers;  // [count]: the forward pass writes them, and the backward pass reads them
};

void cross_entropy(Context& context, const Logits& logits, float* losses);
void cross_entropy_backward(Context& context, const Logits& logits, const float* grad_losses, void* grad_logits);

}  // namespace hk::rowwise
