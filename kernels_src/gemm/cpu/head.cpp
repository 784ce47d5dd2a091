#include "head.h"

#include <algorithm>
#include <cstring>
#include <vector>

#include "common/cpu/cross_entropy.h"
#include "common/cpu/memory.h"
#include "common/cpu/parallel.h"
#include "common/cpu/rows.h"
#include "reused_scratch.h"

namespace hk::gemm {
namespace {

Matrix scratch_matrix(Context& context, int64_t rows, int64_t cols, Dtype dtype) {
  void* data = context.scratch_bytes(rows * cols * size_of(dtype));
  cpu::prefer_huge_pages(data, rows * cols * size_of(dtype));
  return {data, rows, cols, cols, 1, dtype};
}

void clear(void* data, int64_t count, Dtype dtype = Dtype::kFloat32) {
  if (data) std::memset(data, 0, count * size_of(dtype));
}

// The losses of these tokens, whose logits then turn into their gradients if any are wanted.
void find_losses(const Head& head, const int64_t* tokens, const Matrix& logits, float* losses, bool want_grads) {
  cpu::parallel_tasks(logits.rows, cpu::threads_for(logits.rows * logits.cols), [&](int64_t i, int) {
    const cpu::LossRow row{logits.at(i, 0), logits.dtype, logits.cols, head.labels[tokens[i]]};
    const TokenLoss result = cpu::row_loss(head.loss, row);
    losses[tokens[i]] = result.loss;
    const float factor = lift_of(logits.dtype) * (head.token_scale ? head.token_scale[tokens[i]] : 1);
    if (want_grads) cpu::row_gradient(head.loss, row, result.normalizer, factor, logits.at(i, 0));
  });
}

}  // namespace

void head_loss(Context& context, const Head& head, float* losses, const HeadGrads& grads) {
  const int64_t width = head.x.cols, classes = head.weight.rows;
  const Dtype dtype = head.x.dtype;
  cpu::check_labels(head.loss, head.labels, head.x.rows, classes);
  std::vector<int64_t> order;
  for (int64_t token = 0; token < head.x.rows; ++token) {
    if (head.labels[token] != head.loss.ignore_index) order.push_back(token);
  }
  clear(losses, head.x.rows), clear(grads.x, head.x.rows * width), clear(grads.bias, classes);
  if (order.empty()) return clear(grads.weight.data, classes * width, grads.weight.dtype);

  const int64_t count = order.size(), most = cpu::even_size(count, head.chunk);
  const Matrix all_x = scratch_matrix(context, most, width, dtype),
               all_logits = scratch_matrix(context, most, classes, dtype);
  const Matrix all_grad_x = scratch_matrix(context, grads.x ? most : 0, width, Dtype::kFloat32);
  const Scalar alpha{head.loss.scale / lift_of(dtype)};
  ReusedScratch scratch(context);
  for (int64_t first = 0; first < count; first += most, scratch.rewind()) {
    const int64_t rows = std::min(most, count - first), *tokens = order.data() + first;
    const Matrix x = all_x.row_range(0, rows), logits = all_logits.row_range(0, rows);
    for (int64_t i = 0; i < rows; ++i) {
      std::memcpy(x.at(i, 0), head.x.at(tokens[i], 0), width * size_of(dtype));
      if (head.bias) std::memcpy(logits.at(i, 0), head.bias, classes * size_of(dtype));
    }
    product(scratch, x, head.weight.transposed(), logits, {{1}, {head.bias ? 1.f : 0.f}});
    find_losses(head, tokens, logits, losses, grads.any());
    if (grads.x) product(scratch, logits, head.weight, all_grad_x.row_range(0, rows), {alpha});
    if (grads.weight.data) product(scratch, logits.transposed(), x, grads.weight, {alpha, {first ? 1.f : 0.f}});
    for (int64_t i = 0; i < rows; ++i) {
      if (grads.x) std::memcpy(grads.x + tokens[i] * width, all_grad_x.at(i, 0), width * sizeof(float));
      if (grads.bias) cpu::add_row(grads.bias, logits.at(i, 0), dtype, classes, alpha.value);
    }
  }
}

void rescale(Context&, const Vector& values, int64_t count, const float* factor) {
  constexpr int64_t kRun = 4096;
  if (*factor == 1) return;
  cpu::parallel_tasks(ceil_div(count, kRun), cpu::threads_for(count), [&](int64_t task, int) {
    float run[kRun] = {};
    void* place = cpu::element(values.data, values.dtype, task * kRun);
    cpu::add_row(run, place, values.dtype, std::min(kRun, count - task * kRun), *factor);
    cpu::store_row(place, values.dtype, run, std::min(kRun, count - task * kRun));
  });
}

}  // namespace hk::gemm
