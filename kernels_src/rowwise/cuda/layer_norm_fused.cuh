// All gradients of a layer norm in one read of x and grad_out.
//
// Each thread keeps the same columns for many rows, and sums their weight and bias gradients in registers. A row that
// is too wide for a block is cut into strips, one for each block of a cluster.
#pragma once

#include <optional>
#include <tuple>

#include "cluster_sum.cuh"
#include "team.cuh"

namespace hk::rowwise {

// With grad = grad_out * weight, grad_x = scale * (grad - mean(grad) - normal * mean(grad * normal)).
struct InputGrad {
  float scale, mean, slope;

  // The sums over the row are of grad and of grad * normal.
  __device__ __forceinline__ InputGrad(const Moments& moments, float2 sums, float per_column)
      : scale(moments.scale), mean(sums.x * per_column), slope(sums.y * per_column) {}

  __device__ __forceinline__ float operator()(float grad, float normal) const {
    return scale * fmaf(-normal, slope, grad - mean);
  }
};

namespace fused {

constexpr int kThreads = 512, kColumns = 16;  // columns a thread
constexpr int kStripWidth = kThreads * kColumns;

// Each thread copies its own packs of the next rows here, so it waits for no other. 64 KiB are on their way at a time.
template <class T>
struct Ring {
  static constexpr int kPacks = kColumns / Vector<T>::kSize, kStages = 4 / kPacks;

  struct Stage {
    Vector<T> x[kPacks][kThreads], grad_out[kPacks][kThreads];
    Moments moments[kThreads];
  } stages[kStages];
};

struct Plan {
  Teams teams;
  int strips;  // blocks a cluster. If there are several, each is one team
  int parts;   // clusters, each of which gives one partial sum
};

// Adds up the sums of a block's teams, through shared memory, and writes the block's strip of part[2, width].
template <int kPacks, int kSize>
__device__ __forceinline__ void write_part(const float (&sums)[2][kPacks][kSize], const Team& team, int teams,
                                           float* shared, int strip_start, int width, float* part) {
  const int strip_width = team.threads * kColumns;
  __syncthreads();
  repeat<2 * kColumns / 4>([&](int quad) {
    const int which = quad * 4 / kColumns, k = quad * 4 % kColumns / kSize, i = quad * 4 % kSize;
    const float* four = &sums[which][k][i];
    float* to = shared + (team.index * 2 + which) * strip_width + (k * team.threads + team.lane) * kSize + i;
    *reinterpret_cast<float4*>(to) = {four[0], four[1], four[2], four[3]};
  });
  __syncthreads();
  for (int slot = threadIdx.x; slot < 2 * strip_width; slot += blockDim.x) {
    float sum = 0;
    for (int other = 0; other < teams; ++other) sum += shared[other * 2 * strip_width + slot];
    const int which = slot >= strip_width, column = strip_start + slot - which * strip_width;
    if (column < width) part[which * width + column] = sum;
  }
}

template <class T>
__global__ void __launch_bounds__(kThreads, 1)
    kernel(LayerNorm norm, Plan plan, const T* grad_out, T* grad_x, float* parts) {
  constexpr int kPacks = Ring<T>::kPacks, kStages = Ring<T>::kStages, kSize = Vector<T>::kSize;
  static_assert(sizeof(Ring<T>) >= 2 * kStripWidth * sizeof(float), "write_part reuses the ring");
  extern __shared__ uint4 dynamic_shared[];
  __shared__ ClusterSum<kThreads / kWarpSize> cluster_sum;
  Ring<T>& ring = *reinterpret_cast<Ring<T>*>(dynamic_shared);

  Team team(plan.teams);
  const int width = norm.rows.width, part = blockIdx.x / plan.strips, step = plan.parts * plan.teams.count;
  const int strip_start = blockIdx.x % plan.strips * team.threads * kColumns;
  const auto for_each_pack = [&](int64_t row, auto function) {
    repeat<kPacks>([&](int k) {
      const int column = strip_start + (k * team.threads + team.lane) * kSize;
      if (row < norm.rows.count && column < width) function(k, row * width + column);
    });
  };
  const auto fetch = [&](typename Ring<T>::Stage& stage, int64_t row) {
    for_each_pack(row, [&](int k, int64_t offset) {
      copy_async(shared_address(&stage.x[k][threadIdx.x]), static_cast<const T*>(norm.x) + offset, true);
      copy_async(shared_address(&stage.grad_out[k][threadIdx.x]), grad_out + offset, true);
    });
    if (row < norm.rows.count) copy_8_bytes_async(shared_address(&stage.moments[threadIdx.x]), norm.moments + row);
    end_copy_group();
  };
  if (plan.strips > 1) cluster_sum.open();
  follow_previous_kernel();

  int64_t row = part * plan.teams.count + team.index;
  repeat<kStages>([&](int stage) { fetch(ring.stages[stage], row + stage * step); });
  Vector<T> weight[kPacks];
  for_each_pack(
      0, [&](int k, int64_t offset) { weight[k] = Vector<T>::once(static_cast<const T*>(norm.weight) + offset); });
  const float per_column = __fdividef(1, width);
  float column_sums[2][kPacks][kSize] = {};  // for the weight and for the bias

  // All teams go on while the first has a row, because they share the block's barrier.
  for (unsigned round = 0; norm.rows.count > row - team.index; ++round, row += step) {
    auto& stage = ring.stages[round % kStages];
    wait_for_copy_groups<kStages - 1>();
    const Moments moments = stage.moments[threadIdx.x];
    float normal[kPacks][kSize], grad[kPacks][kSize];
    float2 sums = {};
    for_each_pack(row, [&](int k, int64_t) {
      const Vector<T> x = stage.x[k][threadIdx.x], given = stage.grad_out[k][threadIdx.x];
      repeat<kSize>([&](int i) {
        normal[k][i] = (x[i] - moments.mean) * moments.scale;
        grad[k][i] = given[i] * weight[k][i];
        column_sums[0][k][i] = fmaf(given[i], normal[k][i], column_sums[0][k][i]);
        column_sums[1][k][i] += given[i];
        sums = {sums.x + grad[k][i], fmaf(grad[k][i], normal[k][i], sums.y)};
      });
    });
    fetch(stage, row + kStages * step);
    sums = plan.strips > 1 ? cluster_sum(sums, plan.strips, round) : team.sum(sums);
    const InputGrad input_grad(moments, sums, per_column);
    for_each_pack(row, [&](int k, int64_t offset) {
      Vector<T>::store(grad_x + offset, [&](int i) { return input_grad(grad[k][i], normal[k][i]); });
    });
  }
  write_part(column_sums, team, plan.teams.count, reinterpret_cast<float*>(dynamic_shared), strip_start, width,
             parts + int64_t(part) * 2 * width);
  if (plan.strips > 1) cluster_sum.close();
}

template <class T>
Grid grid_of(const Plan& plan) {
  return {plan.parts * plan.strips, plan.teams.block_threads(), sizeof(Ring<T>), plan.strips};
}

// How many clusters run at once. It depends on how the GPU's multiprocessors are grouped.
template <class T>
int resident_clusters(const Launcher& launch, const Grid& grid) {
  return ask_once(std::tuple(launch.context.device, grid.cluster, grid.threads), [&] {
    launch.reserve_shared_memory(reinterpret_cast<const void*>(kernel<T>), grid.shared_bytes);
    cudaLaunchAttribute cluster = {};
    cluster.id = cudaLaunchAttributeClusterDimension;
    cluster.val.clusterDim = {unsigned(grid.cluster), 1, 1};
    const cudaLaunchConfig_t config{dim3(grid.blocks), dim3(grid.threads), size_t(grid.shared_bytes),
                                    launch.stream,     &cluster,           1};
    int count;
    check_cuda(cudaOccupancyMaxActiveClusters(&count, kernel<T>, &config), "sizing a launch");
    return count;
  });
}

// Nothing if this kernel can't take the rows.
template <class T>
std::optional<Plan> plan_for(const Launcher& launch, const Rows& rows) {
  const int most_strips = launch.features_of(kernel<T>).clusters ? kMaxCluster : 1;
  if (rows.width % Vector<T>::kSize || rows.width > kStripWidth * most_strips) return {};
  const int strips = std::bit_ceil(unsigned(ceil_div(rows.width, kStripWidth)));
  const int threads = team_size(ceil_div(rows.width / Vector<T>::kSize, strips), Ring<T>::kPacks);
  Plan plan{Teams(threads, strips > 1 ? 1 : kThreads / threads), strips, launch.multiprocessors};
  if (strips > 1) plan.parts = resident_clusters<T>(launch, grid_of<T>(plan));
  plan.parts = std::min<int64_t>(plan.parts, ceil_div(rows.count, plan.teams.count));
  return plan.parts > 0 ? std::optional(plan) : std::nullopt;
}

}  // namespace fused
}  // namespace hk::rowwise
