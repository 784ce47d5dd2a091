#include "common/cpu/cross_entropy.h"

#include "decoder.h"
#include "tasks.h"

namespace hk::rowwise {
namespace {

// Calls body(token, row). Ignored tokens cost little and come in runs, so a task is one token.
template <class Body>
void for_each_token(const Logits& logits, const Body& body) {
  const Rows& rows = logits.rows;
  cpu::check_labels(logits.loss, logits.labels, rows.count, rows.width);
  cpu::parallel_tasks(rows.count, threads_for(rows), [&](int64_t token, int) {
    const void* data = cpu::element(logits.data, rows.dtype, token * rows.width);
    body(token, cpu::LossRow{data, rows.dtype, rows.width, logits.labels[token]});
  });
}

}  // namespace

void cross_entropy(Context&, const Logits& logits, float* losses) {
  for_each_token(logits, [&](int64_t token, const cpu::LossRow& row) {
    const TokenLoss result = row.label == logits.loss.ignore_index ? TokenLoss{} : cpu::row_loss(logits.loss, row);
    losses[token] = result.loss, logits.normalizers[token] = result.normalizer;
  });
}

void cross_entropy_backward(Context&, const Logits& logits, const float* grad_losses, void* grad_logits) {
  const int64_t row_bytes = logits.rows.width * size_of(logits.rows.dtype);
  cpu::prefer_huge_pages(grad_logits, logits.rows.count * row_bytes);
  for_each_token(logits, [&](int64_t token, const cpu::LossRow& row) {
    char* grads = static_cast<char*>(grad_logits) + token * row_bytes;
    if (row.label == logits.loss.ignore_index) return void(std::memset(grads, 0, row_bytes));
    cpu::row_gradient(logits.loss, row, logits.normalizers[token], grad_losses[token] * logits.loss.scale, grads);
  });
}

}  // namespace hk::rowwise
