// The SIMD source of decode.cpp.

#include "common/cpu/float16.h"
#include "common/cpu/vector_math.h"

// Turns scores into the weights of a softmax that has one more score, the sink. A hidden slot has the score -inf.
inline void weigh(float* scores, int64_t count, float sink) {
  const float peak = std::max(sink, *std::max_element(scores, scores + count));
  Floats sums = {};
  for (int64_t i = 0; i < count; i += kLanes) {
    const Floats given = load(scores + i, count - i);
    const Floats weights = first_lanes(given == -INFINITY ? Floats{} : exp_of_negative(given - peak), count - i);
    store(scores + i, weights, count - i);
    sums += weights;
  }
  const float total = sum(sums) + (sink == -INFINITY ? 0 : expf(sink - peak));
  if (total != 0) std::for_each(scores, scores + count, [&](float& weight) { weight /= total; });
}

// q and sums are [heads, round_up(width, kLanes)], and scores is [heads, used].
inline void attend(const Decoding& call, const Task& task, float* q, float* sums, float* scores, void* out) {
  with_type(call.dtype, [&]<class T>(T) HK_LAMBDA {
    const int64_t width = call.width, pitch = round_up(width, kLanes), used = task.used;
    const auto row_of = [&](const Heads& heads, int64_t head, int64_t slot) {
      return reinterpret_cast<const T*>(heads.at(call.dtype, task.row, head, slot));
    };
    const auto is_seen = [&](int64_t slot) { return !call.mask || call.mask[task.row * call.capacity + slot]; };
    Floats wide[kMostWidth / kLanes];
    const auto widen = [&](const T* from) HK_LAMBDA {
      for (int64_t i = 0; i < width; i += kLanes) wide[i / kLanes] = load(from + i, width - i);
    };

    for (int64_t h = 0; h < task.heads; ++h) {
      widen(row_of(call.q, task.first_head + h, 0));
      for (int64_t i = 0; i < width; i += kLanes) store(q + h * pitch + i, wide[i / kLanes]);
    }
    std::fill_n(scores, task.heads * used, -INFINITY);
    for (int64_t slot = 0; slot < used; ++slot) {
      if (!is_seen(slot)) continue;
      widen(row_of(call.keys, task.key_head, slot));
      for (int64_t h = 0; h < task.heads; ++h) {
        Floats products = {};
        for (int64_t i = 0; i < width; i += kLanes) products = fma(wide[i / kLanes], load(q + h * pitch + i), products);
        scores[h * used + slot] = call.scale * sum(products);
      }
    }
    for (int64_t h = 0; h < task.heads && used > 0; ++h) weigh(scores + h * used, used, task.sinks[h]);

    std::fill_n(sums, task.heads * pitch, 0.f);
    for (int64_t slot = 0; slot < used; ++slot) {
      if (!is_seen(slot)) continue;
      widen(row_of(call.values, task.key_head, slot));
      for (int64_t h = 0; h < task.heads; ++h) {
        const Floats weight = splat(scores[h * used + slot]);
        float* own = sums + h * pitch;
        for (int64_t i = 0; i < width; i += kLanes) store(own + i, fma(weight, wide[i / kLanes], load(own + i)));
      }
    }
    T* results = static_cast<T*>(out) + (task.row * call.heads + task.first_head) * width;
    for (int64_t h = 0; h < task.heads; ++h) convert(results + h * width, sums + h * pitch, width);
  });
}
