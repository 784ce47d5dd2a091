// A task takes the query heads of one key head, so it widens each key and value once.
#include "decode.h"

#include <algorithm>
#include <cstring>
#include <numeric>
#include <vector>

#include "common/cpu/parallel.h"
#include "common/cpu/rows.h"

namespace hk::attention {

void decode(Context& context, const Decoding& call, void* out) {
  const int used = call.used_slots(*call.position), new_slot = call.new_slot(*call.position), group = call.group();
  const int64_t width = call.width, row_bytes = width * size_of(call.dtype),
                tasks = int64_t(call.batch) * call.key_heads;
  std::vector<float> sinks(call.heads, -INFINITY);
  if (call.sinks.data) cpu::load_row(sinks.data(), call.sinks.data, call.sinks.dtype, call.heads);
  const int threads = cpu::threads_for(tasks * used * width);
  const int64_t room = round_up((group + 1) * width + int64_t(group) * used, 16);
  float* buffers = context.scratch<float>(threads * room);

  cpu::parallel_tasks(tasks, threads, [&](int64_t task, int thread) {
    const int64_t row = task / call.key_heads, key_head = task % call.key_heads;
    const auto key = [&](int slot) { return call.keys.at(call.dtype, row, key_head, slot); };
    const auto value = [&](int slot) { return call.values.at(call.dtype, row, key_head, slot); };
    const auto for_each_seen = [&](auto body) {
      for (int slot = 0; slot < used; ++slot) {
        if (!call.mask || call.mask[row * call.capacity + slot]) body(slot);
      }
    };
    if (new_slot >= 0) {
      std::memmove(key(new_slot), call.k.at(call.dtype, row, key_head), row_bytes);
      std::memmove(value(new_slot), call.v.at(call.dtype, row, key_head), row_bytes);
    }

    float *wide = buffers + thread * room, *heads = wide + width, *scores = heads + group * width;
    for (int64_t h = 0; h < group; ++h) {
      cpu::load_row(heads + h * width, call.q.at(call.dtype, row, key_head * group + h), call.dtype, width);
    }
    for_each_seen([&](int slot) {
      cpu::load_row(wide, key(slot), call.dtype, width);
      for (int64_t h = 0; h < group; ++h) {
        scores[h * used + slot] = call.scale * std::transform_reduce(wide, wide + width, heads + h * width, 0.f);
      }
    });

    for (int64_t h = 0; h < group; ++h) {
      float *own = scores + h * used, peak = sinks[key_head * group + h];
      for_each_seen([&](int slot) { peak = std::max(peak, own[slot]); });
      double total = expf(sinks[key_head * group + h] - peak);
      for_each_seen([&](int slot) { total += own[slot] = expf(own[slot] - peak); });
      for_each_seen([&](int slot) { own[slot] /= total; });
    }

    std::fill_n(heads, group * width, 0.f);
    for_each_seen([&](int slot) {
      cpu::load_row(wide, value(slot), call.dtype, width);
      for (int64_t h = 0; h < group; ++h) {
        cpu::add_row(heads + h * width, wide, Dtype::kFloat32, width, scores[h * used + slot]);
      }
    });
    cpu::store_row(static_cast<char*>(out) + task * group * row_bytes, call.dtype, heads, group * width);
  });
}

}  // namespace hk::attention
