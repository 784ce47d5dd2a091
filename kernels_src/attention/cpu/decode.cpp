// A task takes query heads of one key head, so it widens each key and value once for all of them.
#include "decode.h"

#include <vector>

#include "common/cpu/parallel.h"
#include "common/cpu/rows.h"
#include "common/cpu/simd.h"

namespace hk::attention {
namespace {

struct Task {
  int64_t row, key_head, first_head, heads, used;
  const float* sinks;  // of its heads
};

#define HK_SIMD_SOURCE "cpu/decode_simd.h"
#include "common/cpu/for_each_simd.h"

void store_token(const Decoding& call, int slot) {
  for (int64_t row = 0; row < call.batch; ++row) {
    for (int64_t head = 0; head < call.key_heads; ++head) {
      const int64_t bytes = call.width * size_of(call.dtype);
      std::memmove(call.keys.at(call.dtype, row, head, slot), call.k.at(call.dtype, row, head), bytes);
      std::memmove(call.values.at(call.dtype, row, head, slot), call.v.at(call.dtype, row, head), bytes);
    }
  }
}

}  // namespace

void decode(Context& context, const Decoding& call, void* out) {
  if (const int slot = call.new_slot(*call.position); slot >= 0) store_token(call, slot);
  std::vector<float> sinks(call.heads, -INFINITY);
  if (call.sinks.data) cpu::load_row(sinks.data(), call.sinks.data, call.sinks.dtype, call.heads);

  const int64_t used = call.used_slots(*call.position), group = call.group(),
                groups = int64_t(call.batch) * call.key_heads;
  const int threads = cpu::threads_for(groups * group * used * call.width);
  const int64_t heads = ceil_div(group, ceil_div(int64_t(threads), groups)), parts = ceil_div(group, heads);
  const int64_t room = 2 * heads * kMostWidth + round_up(heads * used, 16);
  float* buffers = context.scratch<float>(threads * room);
  cpu::parallel_tasks(groups * parts, threads, [&](int64_t index, int thread) {
    const int64_t key_head = index / parts % call.key_heads, first = index % parts * heads;
    const int64_t first_head = key_head * group + first;
    const Task task{index / parts / call.key_heads, key_head, first_head,
                    std::min(heads, group - first), used,     &sinks[first_head]};
    float *q = buffers + thread * room, *sums = q + heads * kMostWidth;
    HK_SIMD_CALL(attend(call, task, q, sums, sums + heads * kMostWidth, out));
  });
}

}  // namespace hk::attention
