// A task makes a run of one layer's outputs, so all layers share one turn of the thread pool.
#include "few_rows.h"

#include "common/cpu/rows.h"
#include "tiles.h"

namespace hk::gemm {

static_assert(kFewRows <= cpu::kFewRows);

void linears(Context&, const Linears& call) {
  int64_t outputs = 0, tasks = 0;
  for (const Linear& layer : call.layers) outputs += layer.outputs;
  const int threads = cpu::threads_for(outputs * call.depth);
  const int64_t run =
      std::min<int64_t>(round_up(ceil_div(outputs, cpu::kTasksPerThread * threads), 16), Tile::kMaxCols);
  for (const Linear& layer : call.layers) tasks += ceil_div(layer.outputs, run);

  cpu::parallel_tasks(tasks, threads, [&](int64_t task, int) {
    const Linear* layer = call.layers;
    int64_t first = task * run;
    for (; first >= layer->outputs; ++layer) first -= round_up(layer->outputs, run);
    const int64_t count = std::min(run, layer->outputs - first), bytes = size_of(call.dtype);
    const cpu::Factor weight{static_cast<const char*>(layer->weight) + first * call.depth * bytes, call.depth};
    Tile& tile = cpu::thread_tile();
    cpu::multiply_few({{call.x, call.depth}, weight, call.rows, count, call.depth, call.dtype}, tile);
    for (int64_t row = 0; row < call.rows; ++row) {
      if (layer->bias)
        cpu::add_row(tile.rows[row], static_cast<const char*>(layer->bias) + first * bytes, call.dtype, count);
      char* out = static_cast<char*>(layer->out) + (row * layer->outputs + first) * bytes;
      cpu::store_row(out, call.dtype, tile.rows[row], count);
    }
  });
}

}  // namespace hk::gemm
