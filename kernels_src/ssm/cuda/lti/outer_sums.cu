// The sums behind the parameters' gradients.
//
// They run over rows, so the state is held transposed here: a warp has 16 states by 8 rows. That makes it the left
// operand of a product whose depth is the rows.
#include "operands.cuh"

namespace hk::ssm {
namespace lti {
namespace {

constexpr int kStates = 16, kRows = 8, kWarpsPerMultiprocessor = 32;

template <class T, int kSlices>
__global__ void __launch_bounds__(kWarpSize)
    outer_sums_kernel(LtiSweep sweep, LtiSweep other, LtiSums sums, int tiles) {
  constexpr int kSteps = ceil_div(kSlicesAtOnce / 2, kSlices);
  const int64_t part_and_head = blockIdx.x / tiles, part = part_and_head / sweep.heads;
  const int64_t head = part_and_head - part * sweep.heads;
  const int first_state = blockIdx.x % tiles * kStates, n[2] = {first_state + own_row(), first_state + own_row() + 8};
  // The lane's values of the extended b or c, for its upper (0) or lower (1) state.
  const auto map_values = [&](const float* map, int half, int slice) {
    return own_values(map + sweep.map_index(head, first_state, 0) + (half * kSlices + slice) * kBlockSize);
  };
  follow_previous_kernel();

  const float a[2] = {sweep.a[head * sweep.padded_states + n[0]], sweep.a[head * sweep.padded_states + n[1]]};
  Operand<T, 4> into[kSlices];
#pragma unroll
  for (int slice = 0; slice < kSlices; ++slice) {
    into[slice] = left_operand<T>(map_values(sweep.into, 0, slice), map_values(sweep.into, 1, slice));
  }
  float products[kSlices][4] = {}, slope_products[kSlices][4] = {}, grad_a[2] = {};

  for (int64_t first_row = part * kRows; first_row < sweep.rows(); first_row += sums.parts * kRows) {
    const LtiRow rows[2] = {sweep.row(first_row + own_pair()), sweep.row(first_row + own_pair() + 1)};
    const RowReader<T> input(sweep, sweep.input, head, sweep.row(first_row + own_row()));
    const RowReader<T> even(sweep, other.input, head, rows[0]), odd(sweep, other.input, head, rows[1]);
    const int longest = __reduce_max_sync(kAllLanes, max(rows[0].steps, rows[1].steps));
    float state[4], slope[4] = {};
#pragma unroll
    for (int i = 0; i < 4; ++i) state[i] = state_at(sweep.start_of(head, rows[i % 2]), n[i / 2], sweep);

    for (int first = 0; first < longest; first += kSteps) {
      float2 inputs[kSteps][kSlices], partners[kSteps][kSlices];
#pragma unroll
      for (int i = 0; i < kSteps * kSlices; ++i) {
        const int step = i / kSlices, slice = i % kSlices, channel = slice * kLtiBlock + own_row();
        inputs[step][slice] = input.own_values(first + step, slice);
        partners[step][slice] = {even(first + step, channel), odd(first + step, channel)};
      }
#pragma unroll
      for (int step = 0; step < kSteps; ++step) {
        float drive[4] = {};
#pragma unroll
        for (int slice = 0; slice < kSlices; ++slice) {
          add_product(drive, into[slice], right_operand<T>(inputs[step][slice]));
        }
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          const bool live = first + step < rows[i % 2].steps;
          const float decay = step == 0 && first == 0 && sweep.reverse ? 1 : a[i / 2];
          slope[i] = live ? fmaf(decay, slope[i], state[i]) : slope[i];
          state[i] = live ? fmaf(decay, state[i], drive[i]) : state[i];
        }
        // A reverse sweep has no use for the slopes, but a branch would cost as much.
        const Operand<T, 4> states = left_operand<T>(state), slopes = left_operand<T>(slope);
#pragma unroll
        for (int slice = 0; slice < kSlices; ++slice) {
          const Operand<T, 2> partner = right_operand<T>(partners[step][slice]);
          add_product<true>(products[slice], states, partner);
          add_product<true>(slope_products[slice], slopes, partner);
        }
      }
    }

    if (!sums.grad_a) continue;
#pragma unroll
    for (int col = 0; col < 2; ++col) {
      const float* carry = other.start_of(head, other.row(first_row + own_pair() + col));
      grad_a[0] = fmaf(slope[col], state_at(carry, n[0], sweep), grad_a[0]);
      grad_a[1] = fmaf(slope[2 + col], state_at(carry, n[1], sweep), grad_a[1]);
    }
  }

#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const int64_t line = part_and_head * sweep.padded_states + n[half];
#pragma unroll
    for (int slice = 0; slice < kSlices; ++slice) {
      const float2 c = map_values(sweep.out_of, half, slice);
      grad_a[half] += c.x * slope_products[slice][2 * half] + c.y * slope_products[slice][2 * half + 1];
#pragma unroll
      for (int col = 0; col < 2; ++col) {
        const int channel = slice * kLtiBlock + own_pair() + col;
        if (channel < sweep.channels) sums.products[line * sweep.channels + channel] = products[slice][2 * half + col];
      }
    }
    const float total = warp_sum<4>(grad_a[half]);
    if (sums.grad_a && own_pair() == 0) sums.grad_a[line] = total;
  }
}

}  // namespace
}  // namespace lti

LtiSums lti_outer_sums(Context& context, const LtiSweep& sweep, const LtiSweep& other) {
  const Launcher launch(context);
  const int tiles = ceil_div(sweep.reverse ? sweep.first_copy : sweep.used_states, lti::kStates);
  const int64_t warps = launch.multiprocessors * lti::kWarpsPerMultiprocessor,
                groups = ceil_div(sweep.rows(), lti::kRows);
  const int64_t groups_each = ceil_div(groups, ceil_div(warps, sweep.heads * tiles));
  const LtiSums sums = LtiSums::allocate(context, sweep, ceil_div(groups, groups_each));
  lti::with_signal_type(sweep, [&]<class T, int kSlices>(T, std::integral_constant<int, kSlices>) {
    launch(lti::outer_sums_kernel<T, kSlices>, {sums.parts * sweep.heads * tiles, kWarpSize}, sweep, other, sums,
           tiles);
  });
  return sums;
}

}  // namespace hk::ssm
