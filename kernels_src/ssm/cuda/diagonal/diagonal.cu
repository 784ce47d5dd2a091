// The diagonal scan. A block walks through time in tiles: adjacent columns by a few segments, a thread for each pair.
//
// A thread folds its segment in registers, learns its start from the segments before it, and runs it again from there.
// So the drive is read once, unless there are too few columns to fill the GPU and time is cut into pieces.
#include "common/cuda/launch.cuh"
#include "diagonal/diagonal.h"

namespace hk::ssm {
namespace {

constexpr int kThreads = 256;
constexpr int kSegmentBytes = 128;  // what a thread has in flight
constexpr int kLeastRowBytes = 64;  // of a tile; memory serves narrower rows no faster
constexpr int kLeastTilesToCut = 4;

__device__ __forceinline__ float multiply_add(float a, float x, float y) { return fmaf(a, x, y); }
__device__ __forceinline__ float2 multiply_add(float2 a, float2 x, float2 y) {
  return {fmaf(a.x, x.x, fmaf(-a.y, x.y, y.x)), fmaf(a.x, x.y, fmaf(a.y, x.x, y.y))};
}

__device__ __forceinline__ float add(float x, float y) { return x + y; }
__device__ __forceinline__ float2 add(float2 x, float2 y) { return {x.x + y.x, x.y + y.y}; }

__device__ __forceinline__ float conjugate(float x) { return x; }
__device__ __forceinline__ float2 conjugate(float2 x) { return {x.x, -x.y}; }

__device__ __forceinline__ float raised(float x, int64_t exponent) { return power_of({x, 0}, exponent).real; }
__device__ __forceinline__ float2 raised(float2 x, int64_t exponent) {
  const Power power = power_of({x.x, x.y}, exponent);
  return {float(power.real), float(power.imag)};
}

template <class Value>
__device__ __forceinline__ Value* as(const float* data) {
  return reinterpret_cast<Value*>(const_cast<float*>(data));
}

template <class Value, bool kBackward>
__global__ void __launch_bounds__(kThreads, 2) diagonal_kernel(DiagonalPass pass, int segments) {
  constexpr int kSteps = kSegmentBytes / sizeof(Value);
  __shared__ Value folded[kThreads];
  const int tile_width = kThreads / segments, segment = threadIdx.x / tile_width, place = threadIdx.x % tile_width;
  const int64_t columns = pass.batch * pass.width, strips = ceil_div(columns, tile_width), piece = blockIdx.x / strips;
  const int64_t wanted = (blockIdx.x - piece * strips) * tile_width + place;
  const bool exists = wanted < columns;
  const int64_t column = exists ? wanted : 0, sequence = column / pass.width, n = column - sequence * pass.width;
  const int64_t begin = piece * pass.piece_steps, end = min(begin + pass.piece_steps, pass.steps);
  const int64_t drive_stride = pass.reverse ? -pass.step_stride : pass.step_stride;
  const int64_t out_stride = pass.reverse ? -pass.width : pass.width;
  follow_previous_kernel();

  Value base = as<Value>(pass.a)[sequence / pass.a_repeat * pass.width + n], carry{}, grad_a{};
  if (pass.conjugate) base = conjugate(base);
  const Value a = raised(base, pass.power), across_segment = raised(base, pass.power * kSteps);
  if (piece == 0 && pass.initial) carry = as<Value>(pass.initial)[column];
  if (piece > 0 && pass.out) carry = as<Value>(pass.carries)[pass.carry_index(sequence, piece - 1) + n];

  for (int64_t tile = begin; tile < end; tile += segments * kSteps) {
    const int64_t first = tile + segment * kSteps, time = pass.time_of(first);
    const int left = exists ? int(min(end - first, int64_t(kSteps))) : 0;  // may be negative
    const int64_t out_index = (sequence * pass.steps + time) * pass.width + n;
    const Value* drive = as<Value>(pass.drive) + sequence * pass.batch_stride + time * pass.step_stride + n;
    Value values[kSteps], earlier[kSteps];  // the latter: the forward scan's states, one of its steps before
#pragma unroll
    for (int i = 0; i < kSteps; ++i, drive += drive_stride) values[i] = i < left ? *drive : Value{};
    // Which of this thread's steps is the scan's last, if any.
    const int last = kBackward && first + left == pass.steps ? left - 1 : kSteps;
    if constexpr (kBackward) {
      const Value* states = as<Value>(pass.backward.states) + out_index + out_stride;
#pragma unroll
      for (int i = 0; i < kSteps; ++i, states += out_stride) earlier[i] = i < min(left, last) ? *states : Value{};
    }

    Value state{};
#pragma unroll
    for (int i = 0; i < kSteps; ++i) state = multiply_add(a, state, values[i]);
    folded[threadIdx.x] = state;
    __syncthreads();
#pragma unroll 4
    for (int other = 0; other < segments; ++other) {
      if (other == segment) state = carry;
      carry = multiply_add(across_segment, carry, folded[other * tile_width + place]);
    }
    __syncthreads();
    if (!pass.out) continue;

    Value* out = as<Value>(pass.out) + out_index;
#pragma unroll
    for (int i = 0; i < kSteps; ++i, out += out_stride) {
      if (i >= left) continue;
      *out = state = multiply_add(a, state, values[i]);
      if constexpr (kBackward) grad_a = multiply_add(conjugate(earlier[i]), state, grad_a);
    }
    if (kBackward && left > 0 && last < kSteps) {
      as<Value>(pass.backward.grad_initial)[column] = multiply_add(a, state, Value{});
      if (pass.backward.initial) {
        grad_a = multiply_add(conjugate(as<Value>(pass.backward.initial)[column]), state, grad_a);
      }
    }
  }

  // Only the last piece can end within a tile, and nothing starts from its carry.
  if (!pass.out && exists && segment == 0) as<Value>(pass.carries)[pass.carry_index(sequence, piece) + n] = carry;
  if constexpr (kBackward) {
    folded[threadIdx.x] = grad_a;
    __syncthreads();
    if (!exists || segment > 0) return;
    for (int other = 1; other < segments; ++other) grad_a = add(grad_a, folded[other * tile_width + place]);
    as<Value>(pass.backward.grad_a)[piece * columns + column] = grad_a;
  }
}

// Tiles are as wide as leaves enough blocks.
struct Tiling {
  int segments = 1, segment_steps;
  int64_t columns;

  Tiling(const DiagonalScan& scan, int multiprocessors) : columns(scan.batch * scan.width) {
    const int value_bytes = scan.complex ? sizeof(float2) : sizeof(float);
    segment_steps = kSegmentBytes / value_bytes;
    while (steps() < scan.steps && strips() < 3 * multiprocessors / 2 && width() * value_bytes > kLeastRowBytes) {
      segments *= 2;
    }
  }

  int width() const { return kThreads / segments; }
  int64_t steps() const { return segments * segment_steps; }
  int64_t strips() const { return ceil_div(columns, width()); }
};

}  // namespace

int64_t diagonal_piece_steps(Context& context, const DiagonalScan& scan) {
  const int multiprocessors = Launcher(context).multiprocessors;
  const Tiling tiling(scan, multiprocessors);
  const int64_t tiles = ceil_div(scan.steps, tiling.steps());
  if (2 * tiling.strips() > multiprocessors || tiles < kLeastTilesToCut) return scan.steps;
  return ceil_div(tiles, 2 * multiprocessors / tiling.strips()) * tiling.steps();
}

void diagonal_pass(Context& context, const DiagonalPass& pass) {
  const Launcher launch(context);
  const Tiling tiling(pass, launch.multiprocessors);
  const auto real = pass.is_backward() ? diagonal_kernel<float, true> : diagonal_kernel<float, false>;
  const auto complex = pass.is_backward() ? diagonal_kernel<float2, true> : diagonal_kernel<float2, false>;
  launch(pass.complex ? complex : real, {pass.pieces * tiling.strips(), kThreads}, pass, tiling.segments);
}

}  // namespace hk::ssm
