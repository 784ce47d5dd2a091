// Part of lti_simd.h: moves between memory, where a row's values are adjacent, and vectors, where a row is a lane.

#include "common/cpu/float16.h"

constexpr int kChunk = 8;  // steps at a time
using Chunk = Floats[kChunk];

// The first `count` of a vector's worth of elements.
HK_INLINE Floats load_as(Dtype dtype, const void* data, int64_t index, int64_t count) {
  switch (dtype) {
    case Dtype::kBFloat16: return load(static_cast<const BFloat16*>(data) + index, count);
    case Dtype::kFloat16: return load(static_cast<const Float16*>(data) + index, count);
    default: return load(static_cast<const float*>(data) + index, count);
  }
}

// A vector's worth of one head's rows.
struct RowLanes {
  const LtiSweep& sweep;
  int64_t head;
  LtiRow rows[kLanes];
  Floats steps{};
  int longest = 0;

  RowLanes(const LtiSweep& sweep, int64_t head, int64_t first) : sweep(sweep), head(head) {
    for (int lane = 0; lane < kLanes; ++lane) {
      rows[lane] = sweep.row(first + lane);
      steps[lane] = rows[lane].steps;
      longest = std::max(longest, rows[lane].steps);
    }
  }

  void read_starts(Floats* states, int count) const {
    for (int n = 0; n < count; ++n) states[n] = Floats{};
    for (int lane = 0; lane < kLanes; ++lane) {
      const float* start = sweep.start_of(head, rows[lane]);
      for (int n = 0; start && n < sweep.states; ++n) states[n][lane] = start[n];
    }
  }

  // chunks[channel] = a chunk of the signal from step `first` on, and zero where a row has ended.
  void read(Chunk* chunks, const LtiSignal& signal, int first) const {
    with_type(sweep.dtype, [&]<class T>(T) { read_as<T>(chunks, signal, first); });
  }

  void write(void* out, const Chunk* chunks, int first) const {
    with_type(sweep.dtype, [&]<class T>(T) { write_as(static_cast<T*>(out), chunks, first); });
  }

 private:
  // Calls body(step, lane, index) where a row has that step of the chunk, whose channels start at that index.
  template <class Body>
  HK_INLINE void for_each_step(const LtiSignal& signal, int first, const Body& body) const {
    for (int lane = 0; lane < kLanes; ++lane) {
      const int64_t stride = sweep.stride(signal), index = sweep.offset(signal, head, rows[lane]) + first * stride;
      const int count = std::min(rows[lane].steps - first, kChunk);
      for (int step = 0; step < count; ++step) body(step, lane, index + step * stride);
    }
  }

  template <class T>
  void read_as(Chunk* chunks, const LtiSignal& signal, int first) const {
    const int64_t channels = sweep.channels, stride = signal.channel_stride;
    T staged[kLtiMaxChannels][kChunk][kLanes];
    std::memset(staged, 0, channels * sizeof staged[0]);
    for_each_step(signal, first, [&](int step, int lane, int64_t index) {
      const T* values = static_cast<const T*>(signal.data) + index;
      for (int64_t i = 0; i < channels; ++i) staged[i][step][lane] = values[i * stride];
    });
    for (int64_t i = 0; i < channels; ++i) {
      for (int step = 0; step < kChunk; ++step) chunks[i][step] = load(staged[i][step]);
    }
  }

  template <class T>
  void write_as(T* out, const Chunk* chunks, int first) const {
    const int64_t channels = sweep.channels;
    T staged[kLtiMaxChannels][kChunk][kLanes];
    for (int64_t i = 0; i < channels; ++i) {
      for (int step = 0; step < kChunk; ++step) store(staged[i][step], chunks[i][step]);
    }
    for_each_step(sweep.dense(out), first, [&](int step, int lane, int64_t index) {
      for (int64_t i = 0; i < channels; ++i) out[index + i] = staged[i][step][lane];
    });
  }
};
