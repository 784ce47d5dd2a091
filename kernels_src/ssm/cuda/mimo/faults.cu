// The two passes of mimo/faults.h, in one launch each.
#include <algorithm>

#include "common/cuda/launch.cuh"
#include "common/cuda/threads.cuh"
#include "mimo/faults.h"

namespace hk::ssm {
namespace mimo_faults {
namespace {

constexpr int kWarps = 4, kThreads = kWarps * kWarpSize, kBatch = 4;

// A warp takes a line. The operands take turns by thread block, so that the small ones wait while the large ones copy.
__global__ void __launch_bounds__(kThreads, 8)
    screen_lines(const __grid_constant__ Faults faults, const __grid_constant__ Screenings operands) {
  const Screening& operand = operands.all[blockIdx.x % operands.count];
  const unsigned number = blockIdx.x / operands.count * kWarps + threadIdx.x / kWarpSize, row = number / operand.lines;
  follow_previous_kernel();
  if (row < faults.batch) screen_line<kWarpSize, kBatch>(faults, operand, row, number % operand.lines, own_lane());
}

// A thread takes one head of one token.
__global__ void __launch_bounds__(kThreads)
    spoil_tokens(const __grid_constant__ Faults faults, const __grid_constant__ Spoilings results) {
  const int64_t cell = int64_t{blockIdx.x} * kThreads + threadIdx.x, position = cell / faults.heads;
  const int row = position / faults.length, token = position - int64_t{row} * faults.length;
  follow_previous_kernel();
  if (row >= faults.batch) return;
  spoil_token(faults, results, row, token, faults.begin_of(row, token), cell - position * faults.heads);
}

}  // namespace
}  // namespace mimo_faults

void screen(Context& context, const Faults& faults, const Screenings& operands) {
  using namespace mimo_faults;
  const Launcher launch(context);
  const int64_t lines = int64_t{faults.batch} * std::max(faults.length, faults.heads);
  launch(screen_lines, {ceil_div(lines, kWarps) * operands.count, kThreads}, faults, operands);
}

void spoil(Context& context, const Faults& faults, const Spoilings& results) {
  using namespace mimo_faults;
  const Launcher launch(context);
  const int64_t cells = int64_t{faults.batch} * faults.length * faults.heads;
  launch(spoil_tokens, {ceil_div(cells, kThreads), kThreads}, faults, results);
}

}  // namespace hk::ssm
