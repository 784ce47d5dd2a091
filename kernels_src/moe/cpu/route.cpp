// A counting sort of the slots by expert. It is tiny beside the products, so one thread does it.
#include <algorithm>

#include "moe.h"

namespace hk::moe {

void route(Context&, const Choices& choices, const Routing& routing) {
  const int64_t slots = routing.slots(), experts = routing.experts;
  int32_t* const counts = routing.offsets + 1;
  std::fill_n(routing.offsets, experts + 1, 0);
  for (int64_t slot = 0; slot < slots; ++slot) {
    const int64_t id = choices.ids[slot];
    routing.slot_row[slot] = id >= 0 && id < experts ? counts[id]++ : -1;  // for now, its rank within the expert
  }
  for (int64_t expert = 0; expert < experts; ++expert) routing.offsets[expert + 1] += routing.offsets[expert];

  std::fill(routing.row_slot + routing.offsets[experts], routing.row_slot + routing.rows(), -1);
  for (int64_t slot = 0; slot < slots; ++slot) {
    int32_t& row = routing.slot_row[slot];
    if (row < 0) continue;
    row += routing.offsets[choices.ids[slot]];
    routing.row_slot[row] = slot;
  }
}

}  // namespace hk::moe
