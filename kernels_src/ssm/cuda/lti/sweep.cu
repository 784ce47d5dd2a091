// The extended system, and the sweep through time.
//
// A warp runs 16 rows. It holds a few steps of their inputs and outputs in registers, and takes eight states at a time
// through those steps. In between, the states wait in shared memory, so their number is free.
#include "operands.cuh"

namespace hk::ssm {
namespace lti {
namespace {

constexpr int kRows = 16, kWarpsPerMultiprocessor = 8, kExtendThreads = 256;

__device__ __forceinline__ float element(const LtiMatrices& matrices, int64_t index) {
  switch (matrices.dtype) {
    case Dtype::kBFloat16: return float(static_cast<const nv_bfloat16*>(matrices.data)[index]);
    case Dtype::kFloat16: return float(static_cast<const half*>(matrices.data)[index]);
    default: return static_cast<const float*>(matrices.data)[index];
  }
}

__global__ void __launch_bounds__(kExtendThreads) extend_kernel(LtiInputs inputs, LtiLayout layout, LtiSystem system) {
  const int64_t index = int64_t(blockIdx.x) * kExtendThreads + threadIdx.x, line = index / layout.padded_channels;
  const int64_t head = line / layout.padded_states;
  const int n = line - head * layout.padded_states, channel = index - line * layout.padded_channels;
  follow_previous_kernel();
  if (head >= layout.heads) return;

  const int copied = n - layout.first_copy;
  float a = 0, b = 0, c = 0;
  if (channel < layout.channels && n < layout.states) {
    const int64_t state = head * layout.states + n;
    a = inputs.a[state];
    b = element(inputs.b, state * layout.channels + channel);
    c = element(inputs.c, state * layout.channels + channel);
  } else if (channel < layout.channels && copied >= 0 && copied < layout.channels) {
    b = copied == channel;
    c = element(inputs.d, (head * layout.channels + copied) * layout.channels + channel);
  }
  if (layout.dtype != Dtype::kFloat32) b = nearest_tf32(b), c = nearest_tf32(c);
  if (channel == 0) system.a[line] = a;
  system.b[layout.map_index(head, n, channel)] = b;
  system.c[layout.map_index(head, n, channel)] = c;
}

// Writes a step's channels `channel` and the next, where they exist.
template <class T>
__device__ __forceinline__ void store_pair(T* step, int channel, int channels, float first, float second) {
  if (channel >= channels) return;
  if (channels % 2) {
    step[channel] = T(first);
    if (channel + 1 < channels) step[channel + 1] = T(second);
  } else if constexpr (std::is_same_v<T, float>) {
    *reinterpret_cast<float2*>(step + channel) = {first, second};
  } else {
    *reinterpret_cast<uint32_t*>(step + channel) = pack<T>(first, second);
  }
}

template <class T, int kSlices>
__global__ void __launch_bounds__(kWarpSize) sweep_kernel(LtiSweep sweep, T* out, float* ends) {
  constexpr int kSteps = kSlicesAtOnce / kSlices;
  extern __shared__ float4 waiting[];  // [tile of eight states, lane]; no lane reads another's
  const int64_t groups = ceil_div(sweep.rows(), kRows), head = blockIdx.x / groups;
  const int64_t upper_row = (blockIdx.x - head * groups) * kRows + own_row();
  const LtiRow rows[2] = {sweep.row(upper_row), sweep.row(upper_row + 8)};
  const RowReader<T> upper(sweep, sweep.input, head, rows[0]), lower(sweep, sweep.input, head, rows[1]);
  const int tiles = (out ? sweep.used_states : sweep.first_copy) / kLtiBlock;
  const int longest = __reduce_max_sync(kAllLanes, max(rows[0].steps, rows[1].steps));
  const float2* decays = reinterpret_cast<const float2*>(sweep.a + head * sweep.padded_states + own_pair());
  const float* into = sweep.into + sweep.map_index(head, 0, 0);
  const float* out_of = sweep.out_of + sweep.map_index(head, own_pair(), own_row());
  follow_previous_kernel();

  upper.template announce<kSteps>(0), lower.template announce<kSteps>(0);
  const float* starts[2] = {sweep.start_of(head, rows[0]), sweep.start_of(head, rows[1])};
#pragma unroll 4
  for (int tile = 0; tile < tiles; ++tile) {
    const int n = tile * kLtiBlock + own_pair();
    waiting[tile * kWarpSize + threadIdx.x] = {state_at(starts[0], n, sweep), state_at(starts[0], n + 1, sweep),
                                               state_at(starts[1], n, sweep), state_at(starts[1], n + 1, sweep)};
  }

  for (int first = 0; first < longest; first += kSteps) {
    Operand<T, 4> inputs[kSteps][kSlices];
    float outputs[kSteps][kSlices][4] = {};
#pragma unroll
    for (int i = 0; i < kSlicesAtOnce; ++i) {
      const int step = i / kSlices, slice = i % kSlices;
      inputs[step][slice] =
          left_operand<T>(upper.own_values(first + step, slice), lower.own_values(first + step, slice));
    }

    upper.template announce<kSteps>(first + kSteps), lower.template announce<kSteps>(first + kSteps);

#pragma unroll(kSlices == 1 ? 3 : 1)
    for (int tile = 0; tile < tiles; ++tile) {
      const float2 a = decays[tile * kLtiBlock / 2];
      const float4 before = waiting[tile * kWarpSize + threadIdx.x];
      float state[4] = {before.x, before.y, before.z, before.w}, states[kSteps][4] = {};
      float2 out_columns[kSlices];
#pragma unroll
      for (int slice = 0; slice < kSlices; ++slice) {
        const int block = (tile * kSlices + slice) * kBlockSize;
        const Operand<T, 2> right = right_operand<T>(own_values(into + block));
        out_columns[slice] = {out_of[block], out_of[block + kLtiBlock]};
#pragma unroll
        for (int step = 0; step < kSteps; ++step) add_product(states[step], inputs[step][slice], right);
      }
#pragma unroll
      for (int step = 0; step < kSteps; ++step) {
        const float2 decay = step == 0 && first == 0 && sweep.reverse ? float2{1, 1} : a;
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          if (first + step < rows[i / 2].steps) state[i] = fmaf(i % 2 ? decay.y : decay.x, state[i], states[step][i]);
          states[step][i] = state[i];
        }
      }
      waiting[tile * kWarpSize + threadIdx.x] = {state[0], state[1], state[2], state[3]};
      if (!out) continue;
#pragma unroll
      for (int step = 0; step < kSteps; ++step) {
        const Operand<T, 4> left = left_operand<T>(states[step]);
#pragma unroll
        for (int slice = 0; slice < kSlices; ++slice) {
          add_product(outputs[step][slice], left, right_operand<T>(out_columns[slice]));
        }
      }
    }

    if (!out) continue;
    const LtiSignal signal = sweep.dense(out);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      T* row = out + sweep.offset(signal, head, rows[half]);
#pragma unroll
      for (int i = 0; i < kSlicesAtOnce; ++i) {
        const int step = i / kSlices, slice = i % kSlices;
        if (first + step >= rows[half].steps) continue;
        store_pair(row + (first + step) * sweep.stride(signal), slice * kLtiBlock + own_pair(), int(sweep.channels),
                   outputs[step][slice][2 * half], outputs[step][slice][2 * half + 1]);
      }
    }
  }

  float* targets[2] = {sweep.end_of(head, rows[0], ends, !out), sweep.end_of(head, rows[1], ends, !out)};
#pragma unroll 2
  for (int tile = 0; tile < sweep.first_copy / kLtiBlock; ++tile) {
    const float2 a = sweep.reverse ? decays[tile * kLtiBlock / 2] : float2{1, 1};
    const float4 last = waiting[tile * kWarpSize + threadIdx.x];
    const int n = tile * kLtiBlock + own_pair();
    if (targets[0]) store_pair(targets[0], n, int(sweep.states), a.x * last.x, a.y * last.y);
    if (targets[1]) store_pair(targets[1], n, int(sweep.states), a.x * last.z, a.y * last.w);
  }
}

}  // namespace
}  // namespace lti

int64_t lti_rows_wanted(Context& context) {
  return Launcher(context).multiprocessors * lti::kWarpsPerMultiprocessor * lti::kRows;
}

void lti_extend(Context& context, const LtiInputs& inputs, const LtiLayout& layout, const LtiSystem& system) {
  const Launcher launch(context);
  const int64_t values = layout.heads * layout.padded_states * layout.padded_channels;
  launch(lti::extend_kernel, {ceil_div(values, lti::kExtendThreads), lti::kExtendThreads}, inputs, layout, system);
}

void lti_sweep(Context& context, const LtiSweep& sweep, void* out, float* ends) {
  const Launcher launch(context);
  const int shared_bytes = sweep.used_states * lti::kRows * sizeof(float);
  const Grid grid{sweep.heads * ceil_div(sweep.rows(), lti::kRows), kWarpSize, shared_bytes};
  lti::with_signal_type(sweep, [&]<class T, int kSlices>(T, std::integral_constant<int, kSlices>) {
    launch(lti::sweep_kernel<T, kSlices>, grid, sweep, static_cast<T*>(out), ends);
  });
}

}  // namespace hk::ssm
