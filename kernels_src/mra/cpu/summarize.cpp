#include "levels.h"

namespace hk::mra {

void summarize(Context&, const Sizes& sizes, Dtype dtype, const Qkv& inputs, const uint8_t* mask,
               const Summary& summary) {
  using namespace cpu;
  const int64_t blocks = sizes.blocks(), dim = sizes.dim;
  for (int64_t row = 0; row < sizes.batch * blocks; ++row) {
    const int64_t first = row % blocks * kBlock, count = std::min<int64_t>(kBlock, sizes.length - first);
    uint32_t tokens = mask ? 0 : first_bits(count);
    for (int i = 0; mask && i < count; ++i) tokens |= uint32_t{mask[row / blocks * sizes.length + first + i] != 0} << i;
    summary.tokens[row] = tokens;
  }

  // Heads come innermost, as they do in the memory of a model's projections.
  const Means means(sizes, summary.means);
  const int threads = hk::cpu::threads_for(3 * sizes.all_heads() * sizes.length * dim);
  const int64_t heads_a_task = std::min<int64_t>(sizes.heads, 16), groups = ceil_div(sizes.heads, heads_a_task);
  hk::cpu::parallel_tasks(sizes.batch * blocks * groups, threads, [&](int64_t task, int) {
    const int64_t first = task % groups * heads_a_task, block = task / groups % blocks, sample = task / groups / blocks;
    Rows rows;
    for (const auto& [input, out] : {std::pair{inputs.q, means.q}, {inputs.k, means.k}, {inputs.v, means.v}}) {
      for (int64_t head = first; head < std::min(first + heads_a_task, sizes.heads); ++head) {
        const Fine fine(sizes, dtype, summary, nullptr, sample * sizes.heads + head);
        float* mean = Coarse(fine).row(out, block);
        load(rows, fine.block(input, block));
        sum_rows(mean, rows, dim);
        const bool spoilt = out != means.v && !std::all_of(mean, mean + dim, [](float x) { return std::isfinite(x); });
        const float divisor = spoilt ? NAN : mean_divisor(fine.present(block));
        for (int64_t d = 0; d < dim; ++d) mean[d] /= divisor;
      }
    }
  });
}

}  // namespace hk::mra
