// A task takes a run of a packed weight's rows.
#include "packed.h"

#include "common/cpu/memory.h"
#include "common/cpu/rows.h"
#include "tiles.h"

namespace hk::gemm {

void packed_linear(Context&, const PackedLinear& linear) {
  const PackedWeights& weight = linear.weight;
  const int threads = threads_for_product(linear.rows, weight.rows, weight.cols);
  // A stream takes microseconds to reach its speed, so there are as few as possible.
  const int64_t share = ceil_div(weight.rows, threads * (linear.rows <= cpu::kFewRows ? 1 : cpu::kTasksPerThread));
  const Cut outputs(weight.rows, std::min<int64_t>(share, Tile::kMaxCols), Tile::kColStep);
  cpu::parallel_tasks(outputs.parts, threads, [&](int64_t part, int) {
    const int first = outputs.first(part), count = outputs.count(part);
    const cpu::Factor right{nullptr, 0, false, nullptr, {&weight, 0, first, 0}};
    const cpu::Product product{{linear.x, weight.cols}, right, linear.rows, count, weight.cols, linear.dtype};
    Tile& tile = cpu::thread_tile();
    product.rows <= cpu::kFewRows ? cpu::multiply_few(product, tile) : cpu::multiply(product, tile);
    for (int64_t row = 0; row < product.rows; ++row) {
      if (linear.bias)
        cpu::add_row(tile.rows[row], cpu::element(linear.bias, linear.dtype, first), linear.dtype, count);
      cpu::store_row(cpu::element(linear.out, linear.dtype, row * outputs.total + first), linear.dtype, tile.rows[row],
                     count);
    }
  });
}

void unpack(Context&, const PackedWeights& weights, int64_t matrices, Dtype dtype, void* out) {
  constexpr int64_t kTaskWeights = 1 << 17;
  const int64_t size = matrices * weights.rows * weights.cols;
  cpu::prefer_huge_pages(out, size * size_of(dtype));
  const Cut rows(weights.rows, ceil_div(kTaskWeights, weights.cols));
  cpu::parallel_tasks(matrices * rows.parts, cpu::threads_for(size), [&](int64_t task, int) {
    const int64_t matrix = task / rows.parts, part = task % rows.parts;
    const int first = rows.first(part);
    cpu::unpack_rows({&weights, matrix, first, 0}, rows.count(part), dtype,
                     cpu::element(out, dtype, (matrix * weights.rows + first) * weights.cols));
  });
}

}  // namespace hk::gemm
