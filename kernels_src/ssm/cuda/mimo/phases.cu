// The running sum of the rotation, and its gradient.
#include "common/cuda/launch.cuh"
#include "views.cuh"

namespace hk::ssm {
namespace mimo {
namespace {

constexpr int kWarps = 16, kRun = 16;  // a warp sums kRun tokens at a time

// A thread block takes one head, and kAngles of its angles. Fewer angles give a small batch more thread blocks, and
// each warp then takes several runs of tokens.
template <int kAngles, class Rate>
__global__ void __launch_bounds__(kWarps* kWarpSize, 2)
    sum_turns(const Sizes sizes, const View omega, const float* dt, const float* start, const uint8_t* restarts,
              float* phases) {
  constexpr int kRuns = kWarps * kWarpSize / kAngles;
  __shared__ uint32_t run_sums[2][kRuns][kAngles];
  __shared__ bool run_restarts[2][kRuns];
  const int parts = ceil_div(int(sizes.angles), kAngles), run = threadIdx.x / kAngles, lane = threadIdx.x % kAngles;
  const int head = blockIdx.x / parts % sizes.heads, sample = blockIdx.x / parts / sizes.heads;
  const int angle = min(blockIdx.x % parts * kAngles + lane, int(sizes.angles) - 1);
  const int64_t first = sample * sizes.length * sizes.heads + head, out_stride = sizes.heads * sizes.angles;
  const Rate* rates = static_cast<const Rate*>(omega.data) + sample * omega.strides[0] + head * omega.strides[2] +
                      angle * omega.strides[3];
  follow_previous_kernel();

  const float origin = start ? start[(sample * sizes.heads + head) * sizes.angles + angle] : 0;
  uint32_t carried = to_fixed(origin / kPi);
  float lost = lost_in_fixed(origin);
  for (int64_t base = 0, buffer = 0; base < sizes.length; base += kRuns * kRun, buffer ^= 1) {
    const int64_t token = base + run * kRun;
    const int count = min(sizes.length - token, int64_t(kRun));
    float rate[kRun], step[kRun];
    uint32_t restart_bits = 0;
#pragma unroll
    for (int i = 0; i < kRun; ++i) {
      rate[i] = i < count ? float(rates[(token + i) * omega.strides[1]]) : 0;
      step[i] = i < count ? dt[first + (token + i) * sizes.heads] : 0;
      if (restarts && i < count) restart_bits |= (restarts[sample * sizes.length + token + i] != 0) << i;
    }
    uint32_t sums[kRun], sum = 0;
#pragma unroll
    for (int i = 0; i < kRun; ++i) {
      const float half_turns = tanhf(rate[i]) * step[i];
      sums[i] = sum = (restart_bits >> i & 1 ? 0 : sum) + to_fixed(half_turns);
      lost += lost_in_fixed(half_turns);
    }
    run_sums[buffer][run][lane] = sum;
    if (lane == 0) run_restarts[buffer][run] = restart_bits;
    __syncthreads();

    uint32_t before;
#pragma unroll 16
    for (int other = 0; other < kRuns; ++other) {
      if (other == run) before = carried;
      carried = (restarts && run_restarts[buffer][other] ? 0 : carried) + run_sums[buffer][other][lane];
    }
    float* out = phases + first * sizes.angles + angle + token * out_stride;
#pragma unroll
    for (int i = 0; i < kRun; ++i) {
      if (restart_bits >> i & 1) before = 0;
      if (i < count) out[i * out_stride] = to_radians(before + sums[i]);
    }
  }

  // If the sums have lost a NaN, a thread for each angle goes through the tokens again to put it back.
  if (restarts || !__syncthreads_or(lost != 0) || run > 0) return;
  lost = start ? lost_in_fixed(start[(sample * sizes.heads + head) * sizes.angles + angle]) : 0;
#pragma unroll 1
  for (int64_t token = 0; token < sizes.length; ++token) {
    if (lost == 0)
      lost = lost_in_fixed(tanhf(float(rates[token * omega.strides[1]])) * dt[first + token * sizes.heads]);
    if (lost != 0) phases[first * sizes.angles + angle + token * out_stride] = lost;
  }
}

constexpr int kLanesPerToken = 8, kGradThreads = 256;

// Eight lanes take one head of one token.
template <class Rate>
__global__ void __launch_bounds__(kGradThreads) turn_grads(const Sizes sizes, const View omega, const float* dt,
                                                           const float* grad_turns, Rate* grad_omega, float* grad_dt) {
  constexpr int kBatch = 4;
  follow_previous_kernel();
  const int64_t index = (int64_t(blockIdx.x) * kGradThreads + threadIdx.x) / kLanesPerToken,
                token = index / sizes.heads;
  const int64_t sample = token / sizes.length;
  const bool exists = sample < sizes.batch;
  const Rate* rates = static_cast<const Rate*>(omega.data) + sample * omega.strides[0] +
                      (token - sample * sizes.length) * omega.strides[1] +
                      (index - token * sizes.heads) * omega.strides[2];
  const float step = exists ? dt[index] : 0;
  float sum = 0;
  for (int first = threadIdx.x % kLanesPerToken; exists && first < sizes.angles; first += kBatch * kLanesPerToken) {
    float rate[kBatch], grad[kBatch];
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      const int angle = min(first + i * kLanesPerToken, int(sizes.angles) - 1);
      rate[i] = float(rates[angle * omega.strides[3]]), grad[i] = grad_turns[index * sizes.angles + angle];
    }
#pragma unroll
    for (int i = 0, angle = first; i < kBatch; ++i, angle += kLanesPerToken) {
      if (angle >= sizes.angles) break;
      const float tanh = tanhf(rate[i]);
      grad_omega[index * sizes.angles + angle] = Rate(step == 0 ? 0.0f : kPi * grad[i] * step * (1 - tanh * tanh));
      sum = fmaf(grad[i], tanh, sum);
    }
  }
  sum = warp_sum<kLanesPerToken>(sum);
  if (exists && threadIdx.x % kLanesPerToken == 0) grad_dt[index] = kPi * sum;
}

}  // namespace
}  // namespace mimo

void phases(Context& context, const Sizes& sizes, const View& omega, const float* dt, const float* start,
            const uint8_t* restarts, float* phases) {
  const Launcher launch(context);
  const int64_t all_heads = sizes.batch * sizes.heads;
  const int angles = sizes.angles <= 8 || 2 * all_heads <= launch.multiprocessors ? 8 : 32;
  with_type(omega.dtype, [&](auto type) {
    using Rate = decltype(type);
    launch(angles == 8 ? mimo::sum_turns<8, Rate> : mimo::sum_turns<32, Rate>,
           {all_heads * ceil_div(sizes.angles, angles), mimo::kWarps * kWarpSize}, sizes, omega, dt, start, restarts,
           phases);
  });
}

void phases_backward(Context& context, const Sizes& sizes, const View& omega, const float* dt, const float* grad_turns,
                     void* grad_omega, float* grad_dt) {
  const Launcher launch(context);
  const int64_t threads = sizes.batch * sizes.length * sizes.heads * mimo::kLanesPerToken;
  with_type(omega.dtype, [&](auto type) {
    using Rate = decltype(type);
    launch(mimo::turn_grads<Rate>, {ceil_div(threads, mimo::kGradThreads), mimo::kGradThreads}, sizes, omega, dt,
           grad_turns, static_cast<Rate*>(grad_omega), grad_dt);
  });
}

}  // namespace hk::ssm
