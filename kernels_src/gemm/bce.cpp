// The loop over runs of labels. With G = sigmoid(logits) - targets, of shape [labels, rows]:
//   grad_x = G^T @ weight,  grad_weight = G @ x,  grad_bias = the sums of G's rows.
#include "bce.h"

#include <algorithm>

#include "reused_scratch.h"

namespace hk::gemm {
namespace {

Vector from(const Vector& vector, int64_t first) {
  return {vector.data ? static_cast<char*>(vector.data) + first * size_of(vector.dtype) : nullptr, vector.dtype};
}

void find_terms(Context& context, const Classifier& classifier, int64_t first, int64_t count, const Terms& terms) {
  const Logits& all = classifier.logits;
  const Logits logits{all.x, all.weight.row_range(first, count), from(all.bias, first)};
  Positives ids = classifier.positives;
  ids.first_label += first;
  negatives(context, logits, terms);
  if (ids.most > 0) positives(context, logits, ids, terms);
}

// A result with null data is skipped. grad_x comes first, since a step overwrites the weights next.
void multiply(Context& context, const GradProducts& p) {
  if (p.grad_x.data && p.out.data && in_one_pass(context, p)) return;
  if (p.grad_x.data) product(context, p.grads.transposed(), p.weight, p.grad_x, p.x_epilogue);
  if (p.out.data) product(context, p.grads, p.x, p.out, p.epilogue);
}

// out.x = x_factor * grad_x; out.weight = factor * grad_weight + weight_keep * out.weight; and the bias likewise.
struct Sweep {
  float* loss;
  const float* row_scale;
  Gradients out;
  Scalar x_factor, factor, weight_keep{0}, bias_keep{0};
  const int64_t* seed = nullptr;
};

void run(Context& context, const Classifier& classifier, const Sweep& sweep) {
  const Matrix &x = classifier.logits.x, &weight = classifier.logits.weight;
  const int64_t labels = weight.rows, stride = round_up(x.rows, kGradsAlign);
  const int64_t chunk =
      std::min(labels, classifier.chunk ? classifier.chunk : labels_at_once(context, x.rows, x.cols, x.dtype));
  void* const memory = context.scratch_bytes(chunk * stride * size_of(x.dtype));
  const float lift = lift_of(x.dtype);
  const auto lowered = [&](Scalar factor) { return Scalar{factor.value / lift, factor.times}; };
  const Gradients& out = sweep.out;

  ReusedScratch reused(context);
  for (int64_t first = 0; first < labels; first += chunk, reused.rewind()) {
    const int64_t count = std::min(chunk, labels - first);
    const Matrix grads{memory, count, x.rows, stride, 1, x.dtype};
    find_terms(reused, classifier, first, count, {sweep.loss, grads, lift, sweep.row_scale});

    const Rounding rounding{sweep.seed, classifier.positives.first_label + first};
    multiply(reused, {.grads = grads,
                      .x = x,
                      .weight = weight.row_range(first, count),
                      .grad_x = out.x,
                      .out = out.weight.data ? out.weight.row_range(first, count) : out.weight,
                      .x_epilogue = {lowered(sweep.x_factor), {first == 0 ? 0.f : 1.f}},
                      .epilogue = {lowered(sweep.factor), sweep.weight_keep, false, rounding}});
    if (out.bias.data) {
      sum_rows(reused, grads, from(out.bias, first), {lowered(sweep.factor), sweep.bias_keep, false, rounding});
    }
  }
}

}  // namespace

void bce_forward(Context& context, const Classifier& classifier, float* loss) {
  const Logits& logits = classifier.logits;
  const Matrix no_grads{nullptr, logits.weight.rows, logits.x.rows, round_up(logits.x.rows, kGradsAlign),
                        1,       logits.x.dtype};
  find_terms(context, classifier, 0, logits.weight.rows, {loss, no_grads, 1, nullptr});
}

void bce_backward(Context& context, const Classifier& classifier, const float* factor, const float* row_scale,
                  const Gradients& gradients) {
  run(context, classifier,
      {.loss = nullptr, .row_scale = row_scale, .out = gradients, .x_factor = {1, factor}, .factor = {1, factor}});
}

void bce_step(Context& context, const Classifier& classifier, const float* factor, const Update& update, float* loss,
              const Matrix& grad_x) {
  run(context, classifier,
      {.loss = loss,
       .row_scale = nullptr,
       .out = {grad_x, classifier.logits.weight, classifier.logits.bias},
       .x_factor = {1, factor},
       .factor = {-1, update.rate},
       .weight_keep = {1, update.keep},
       .bias_keep = {1},
       .seed = update.seed});
}

}  // namespace hk::gemm
