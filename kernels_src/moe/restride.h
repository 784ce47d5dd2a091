// How restride walks two arrays: in tiles of the axis along which it writes and the one along which it reads.
#pragma once

#include <initializer_list>

#include "moe.h"

namespace hk::moe {

// Both arrays with their axes in a new order. `to` is densest along the last, and `from` along one of the last two.
struct Restriding {
  Array from, to;
  bool turns;  // whether `from` is densest along the middle one

  Restriding(const Array& source, const Array& target) : from(source), to(target) {
    const int last = densest(target), read = densest(source), middle = read == last ? (last + 2) % 3 : read;
    const int order[] = {3 - middle - last, middle, last};
    for (int i = 0; i < 3; ++i) {
      from.sizes[i] = source.sizes[order[i]], from.strides[i] = source.strides[order[i]];
      to.sizes[i] = target.sizes[order[i]], to.strides[i] = target.strides[order[i]];
    }
    turns = read != last;
  }

 private:
  static int densest(const Array& array) {
    int best = 2;
    for (int i : {1, 0}) {
      if (array.sizes[i] > 1 && (array.sizes[best] == 1 || array.strides[i] < array.strides[best])) best = i;
    }
    return best;
  }
};

}  // namespace hk::moe
