#include "sinks.h"

#include <algorithm>
#include <numeric>
#include <vector>

#include "common/cpu/parallel.h"
#include "common/cpu/rows.h"

namespace hk::attention {
namespace {

constexpr int64_t kTaskTokens = 16;

std::vector<float> widened(const Sinks& sinks, int64_t heads) {
  std::vector<float> values(heads, -INFINITY);
  if (sinks.data) cpu::load_row(values.data(), sinks.data, sinks.dtype, heads);
  return values;
}

// Calls body(task, token, head, buffer) for each row. The buffer has room for two rows of floats.
template <class Body>
void for_each_row(Context& context, const Rows& rows, const Body& body) {
  const int threads = cpu::threads_for(rows.tokens() * rows.heads * rows.width);
  const int64_t room = round_up(2 * rows.width, 16);
  float* buffers = context.scratch<float>(threads * room);
  cpu::parallel_tasks(ceil_div(rows.tokens(), kTaskTokens), threads, [&](int64_t task, int thread) {
    for (int64_t token = task * kTaskTokens; token < std::min((task + 1) * kTaskTokens, rows.tokens()); ++token) {
      for (int64_t head = 0; head < rows.heads; ++head) body(task, token, head, buffers + thread * room);
    }
  });
}

}  // namespace

void add_sinks(Context& context, const Rows& rows, const Strided& out, const float* lse, const Sinks& sinks,
               void* new_out, float* new_lse) {
  const std::vector<float> sink = widened(sinks, rows.heads);
  const int64_t bytes = size_of(rows.dtype);
  for_each_row(context, rows, [&](int64_t, int64_t token, int64_t head, float* row) {
    const int64_t at = rows.lse_index(token, head);
    const Share share = share_with_sink(lse[at], sink[head]);
    new_lse[at] = share.lse;
    std::fill_n(row, rows.width, 0.f);
    const char* from = static_cast<const char*>(out.data) + out.offset(rows, token, head) * bytes;
    cpu::add_row(row, from, rows.dtype, rows.width, share.of_keys);
    char* to = static_cast<char*>(new_out) + (token * rows.heads + head) * rows.width * bytes;
    cpu::store_row(to, rows.dtype, row, rows.width);
  });
}

void sinks_grad(Context& context, const Rows& rows, const void* grad_out, const void* out, const float* lse,
                const Sinks& sinks, void* grad_sinks) {
  const std::vector<float> sink = widened(sinks, rows.heads);
  const int64_t tasks = ceil_div(rows.tokens(), kTaskTokens);
  std::vector<float> parts(tasks * rows.heads), sums(rows.heads);
  for_each_row(context, rows, [&](int64_t task, int64_t token, int64_t head, float* row) {
    const int64_t start = (token * rows.heads + head) * rows.width * size_of(rows.dtype);
    float* grad_row = row + rows.width;
    cpu::load_row(row, static_cast<const char*>(out) + start, rows.dtype, rows.width);
    cpu::load_row(grad_row, static_cast<const char*>(grad_out) + start, rows.dtype, rows.width);
    const float dot = std::transform_reduce(row, grad_row, grad_row, 0.f);
    parts[task * rows.heads + head] -= expf(sink[head] - lse[rows.lse_index(token, head)]) * dot;
  });
  for (int64_t task = 0; task < tasks; ++task) {
    cpu::add_row(sums.data(), &parts[task * rows.heads], Dtype::kFloat32, rows.heads);
  }
  cpu::store_row(grad_sinks, sinks.dtype, sums.data(), rows.heads);
}

}  // namespace hk::attention
