// The loss's terms and their derivatives, from tiles of logits that never leave the cache.
#include <cmath>
#include <vector>

#include "common/cpu/memory.h"
#include "common/cpu/parallel.h"
#include "common/cpu/rows.h"
#include "lines.h"
#include "rounding.h"
#include "tiles.h"

namespace hk::gemm {
namespace {

float bias_of(const Vector& bias, int64_t label) {
  float value = 0;
  if (bias.data) cpu::load_row(&value, cpu::element(bias.data, bias.dtype, label), bias.dtype, 1);
  return value;
}

float scale_of(const Terms& terms, int64_t row) { return terms.scale * (terms.row_scale ? terms.row_scale[row] : 1); }

void finish_one(float sum, const Line& line, const Epilogue& epilogue) {
  float sums[cpu::kCacheLineFloats] = {sum};
  finish(sums, line, epilogue);
}

// One tile of labels and rows. Its loss is added to loss[0] onwards.
void negatives_of_tile(const Logits& logits, const Terms& terms, int64_t first_label, int64_t labels, int64_t first_row,
                       int64_t rows, double* loss) {
  const Tile& tile =
      multiply(logits.weight.row_range(first_label, labels), logits.x.row_range(first_row, rows).transposed());
  float scales[Tile::kMaxCols] = {}, sums[Tile::kMaxCols] = {};
  for (int64_t i = 0; i < rows; ++i) scales[i] = scale_of(terms, first_row + i);
  for (int64_t i = 0; i < labels; ++i) {
    void* const grads = terms.grads.data ? terms.grads.at(first_label + i, first_row) : nullptr;
    negative_terms(tile.rows[i], bias_of(logits.bias, first_label + i), scales, rows, loss ? sums : nullptr, grads,
                   logits.x.dtype);
  }
  if (!loss) return;
  for (int64_t i = 0; i < rows; ++i) loss[i] += sums[i];
}

}  // namespace

// A task is a group of tiles of labels, for one block of rows. Each group has its own sums, which are added in order.
void negatives(Context& context, const Logits& logits, const Terms& terms) {
  constexpr int64_t kTasksWanted = 256;
  const Cut labels(logits.weight.rows, Tile::kMaxRows), rows(logits.x.rows, Tile::kMaxCols, Tile::kColStep);
  const Cut groups(labels.parts, ceil_div(labels.parts, ceil_div(kTasksWanted, rows.parts)));
  double* const partial = terms.loss ? context.scratch<double>(groups.parts * rows.total) : nullptr;
  if (partial) std::fill_n(partial, groups.parts * rows.total, 0.0);

  const int threads = threads_for_product(labels.total, rows.total, logits.x.cols);
  cpu::parallel_tasks(groups.parts * rows.parts, threads, [&](int64_t task, int) {
    const int64_t group = task / rows.parts, block = task % rows.parts;
    double* const loss = partial ? partial + group * rows.total + rows.first(block) : nullptr;
    for (int64_t tile = groups.first(group); tile < groups.first(group) + groups.count(group); ++tile) {
      negatives_of_tile(logits, terms, labels.first(tile), labels.count(tile), rows.first(block), rows.count(block),
                        loss);
    }
  });
  if (!partial) return;
  for (int64_t row = 0; row < rows.total; ++row) {
    double loss = terms.loss[row];
    for (int64_t group = 0; group < groups.parts; ++group) loss += partial[group * rows.total + row];
    terms.loss[row] = loss;
  }
}

void positives(Context&, const Logits& logits, const Positives& positives, const Terms& terms) {
  const int threads = threads_for_product(logits.x.rows, positives.most, logits.x.cols);
  std::vector<std::vector<int64_t>> found(threads);
  cpu::parallel_tasks(logits.x.rows, threads, [&](int64_t row, int thread) {
    std::vector<int64_t>& labels = found[thread];
    labels.clear();
    for (int64_t i = 0; i < positives.most; ++i) {
      const int64_t label = positives.ids[row * positives.most + i] - positives.first_label;
      if (label >= 0 && label < logits.weight.rows) labels.push_back(label);
    }
    std::sort(labels.begin(), labels.end());
    labels.erase(std::unique(labels.begin(), labels.end()), labels.end());

    for (const int64_t label : labels) {
      const float logit = dot(logits.weight.at(label, 0), logits.x.at(row, 0), logits.x.dtype, logits.x.cols) +
                          bias_of(logits.bias, label);
      if (terms.loss) terms.loss[row] -= logit;
      if (!terms.grads.data) continue;
      finish_one(-scale_of(terms, row) / (1 + std::exp(logit)),
                 {terms.grads.at(label, row), terms.grads.dtype, 0, 0, 1}, {});
    }
  });
}

void sum_rows(Context&, const Matrix& grads, const Vector& out, const Epilogue& epilogue) {
  const Cut labels(grads.rows, Tile::kMaxRows);
  cpu::parallel_tasks(labels.parts, cpu::threads_for(grads.rows * grads.cols), [&](int64_t part, int) {
    for (int64_t label = labels.first(part); label < labels.first(part) + labels.count(part); ++label) {
      const Line line{cpu::element(out.data, out.dtype, label), out.dtype, label, kBiasColumn, 1};
      finish_one(total(grads.at(label, 0), grads.dtype, grads.cols), line, epilogue);
    }
  });
}

// A run's weights and grads are each used three times, so together they should fit the last cache.
int64_t labels_at_once(Context&, int64_t rows, int64_t width, Dtype dtype) {
  constexpr int64_t kBytes = 16 << 20;
  return round_up(ceil_div(kBytes, (rows + width) * size_of(dtype)), Tile::kMaxRows);
}

}  // namespace hk::gemm
