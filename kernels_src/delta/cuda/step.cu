// One token, where reading and writing the state is all the work. A block holds 32 columns of a head's state in
// registers, and needs one round of sums: y = q^T (decayed state) + (q . k) * update.
#include "chunks.cuh"
#include "common/cuda/any_dtype.cuh"

namespace hk::delta {
namespace {

constexpr int kWarps = 4, kThreads = kWarps * kWarpSize;
constexpr int kLanesPerRow = 8, kCols = 4 * kLanesPerRow, kRowsAtOnce = kThreads / kLanesPerRow;

struct alignas(16) Channel {
  float q, k, decay;
};

template <int kKeys>
__global__ void __launch_bounds__(kThreads, 1024 / kKeys)
    step_kernel(const __grid_constant__ Rule rule, float* states, void* y) {
  constexpr int kRows = kKeys / kRowsAtOnce;
  __shared__ Channel channels[kKeys];
  __shared__ float3 products[kWarps];      // q . q, k . k and q . k
  __shared__ float2 reads[kWarps][kCols];  // of q and of k with the decayed state
  __shared__ alignas(16) float updates[kCols];
  const int tiles = ceil_div(rule.value_width, kCols), own_head = blockIdx.x / tiles, warp = threadIdx.x / kWarpSize;
  const int sequence = own_head / rule.heads, head = own_head % rule.heads, key_head = head / rule.group();
  const int first_col = blockIdx.x % tiles * kCols, place = threadIdx.x % kLanesPerRow;
  const auto row = [&](int i) { return int(threadIdx.x / kLanesPerRow + i * kRowsAtOnce); };
  const int rows = first_col + 4 * place < rule.value_width ? rule.key_width : 0;
  float* first = states + rule.state_index(sequence, head) + first_col + 4 * place;
  const auto address = [&](int i) { return reinterpret_cast<float4*>(first + row(i) * rule.value_width); };
  follow_previous_kernel();

  // The small loads go first, so that their part is done when the state arrives.
  Channel own[kKeys / kThreads];
  repeat<kKeys / kThreads>([&](int i) {
    const int channel = min(int(i * kThreads + threadIdx.x), rule.key_width - 1);
    own[i] = {load_value(rule.q.data, rule.dtype, rule.q.index(sequence, 0, key_head) + channel),
              load_value(rule.k.data, rule.dtype, rule.k.index(sequence, 0, key_head) + channel),
              rule.g[rule.channel_decay ? int64_t(own_head) * rule.key_width + channel : own_head]};
  });
  const int col = min(first_col + int(own_lane()), rule.value_width - 1);
  const float v = load_value(rule.v.data, rule.dtype, rule.v.index(sequence, 0, head) + col),
              beta = rule.beta[own_head];
  alignas(16) float state[kRows][4];
  repeat<kRows>([&](int i) { reinterpret_cast<float4&>(state[i]) = row(i) < rows ? __ldcs(address(i)) : float4{}; });

  float3 sums{};
  repeat<kKeys / kThreads>([&](int i) {
    const int channel = i * kThreads + threadIdx.x;
    const auto [q, k, decay] = channels[channel] =
        channel < rule.key_width ? Channel{own[i].q, own[i].k, expf(own[i].decay)} : Channel{};
    sums.x += q * q, sums.y += k * k, sums.z += q * k;
  });
  sums = {warp_sum(sums.x), warp_sum(sums.y), warp_sum(sums.z)};
  if (own_lane() == 0) products[warp] = sums;
  __syncthreads();

  float by_q[4] = {}, by_k[4] = {};
  repeat<kRows>([&](int i) {
    const Channel channel = channels[row(i)];
    repeat<4>([&](int c) {
      state[i][c] *= channel.decay;
      by_q[c] += channel.q * state[i][c], by_k[c] += channel.k * state[i][c];
    });
  });
  reads[warp][4 * place + own_lane() / kLanesPerRow] = {scattered_sum<kLanesPerRow>(by_q),
                                                        scattered_sum<kLanesPerRow>(by_k)};
  __syncthreads();

  if (warp == 0) {
    float2 read{};
    sums = {};
    repeat<kWarps>([&](int w) {
      read.x += reads[w][own_lane()].x, read.y += reads[w][own_lane()].y;
      sums.x += products[w].x, sums.y += products[w].y, sums.z += products[w].z;
    });
    const float k_norm = norm_factor(rule, sums.y), update = k_norm * beta * (v - k_norm * read.y);
    const float output = rule.scale * norm_factor(rule, sums.x) * (read.x + sums.z * update);
    updates[own_lane()] = update;
    if (col == first_col + own_lane()) store_value(y, rule.dtype, int64_t(own_head) * rule.value_width + col, output);
  }
  __syncthreads();
  repeat<kRows>([&](int i) {
    repeat<4>([&](int c) { state[i][c] += channels[row(i)].k * updates[4 * place + c]; });
    if (row(i) < rows) __stcs(address(i), reinterpret_cast<float4&>(state[i]));
  });
}

}  // namespace

void step(Context& context, const Rule& rule, float* state, void* y) {
  const Launcher launch(context);
  launch(rule.key_width > kMostWidth / 2 ? step_kernel<kMostWidth> : step_kernel<kMostWidth / 2>,
         {int64_t(rule.batch) * rule.heads * ceil_div(rule.value_width, kCols), kThreads}, rule, state, y);
}

}  // namespace hk::delta
