// The scan's tasks. A head is one thread's work, and sums over heads or the batch run in the order of their index.
#include "memory.h"

namespace hk::ssm {
namespace {
using namespace mimo_cpu;
using ::hk::cpu::parallel_tasks;

struct Backward {
  const Scan& scan;
  const float* checkpoints;
  const Rows& grad_y;
  const float* grad_last;
  const ScanGrads& grads;
};

// What a thread needs for the backward pass of a block.
struct BackwardBlock : Block {
  Weights grads;
  RankRows grad_v;
  Matrix first_state;
  float *later_states, *grad_row, *turns;

  BackwardBlock(const Sizes& s, Arena& arena)
      : Block(s, arena),
        grads(s, arena),
        grad_v(block_length(s), s.rank, s.width, arena),
        first_state(s.width, s.states, arena),
        later_states(arena.take(ceil_div(block_length(s), chunk_tokens(s)) * first_state.size())),
        grad_row(arena.take(padded(s.width))),
        turns(arena.take(padded(s.angles))) {}

  // U before a chunk, or after the last.
  Matrix state(int64_t chunk) const {
    Matrix matrix = first_state;
    if (chunk > 0) matrix.data = later_states + (chunk - 1) * matrix.size();
    return matrix;
  }
};

// What outlasts a head's block: the gradient of U before it, and the head's share in the gradients of b and c.
struct Carry {
  Matrix grad;
  RankRows grad_b, grad_c;

  Carry(const Sizes& s, Arena& arena)
      : grad(s.width, s.states, arena),
        grad_b(block_length(s), s.rank, s.states, arena),
        grad_c(block_length(s), s.rank, s.states, arena) {}
};

#define HK_SIMD_SOURCE "cpu/mimo/backward_simd.h"
#include "common/cpu/for_each_simd.h"

int threads_for(const Sizes& s) {
  const int64_t heads = s.batch * s.heads;
  return std::min<int64_t>(heads, ::hk::cpu::threads_for(heads * s.length * s.rank * s.width * s.states / 8));
}

void sum_over_batch(const Sizes& s, const Pool<Weights>& totals, const PerHead<float>& grads, int64_t head) {
  const Weights total = totals[head];
  for (int64_t batch = 1; batch < s.batch; ++batch) {
    const float* other = totals[batch * s.heads + head].b_bias;
    for (int64_t i = 0; i < total.size; ++i) total.b_bias[i] += other[i];
  }
  const auto write = [head](float* to, const float* from, int64_t rows, int64_t count) {
    for (int64_t r = 0; to && r < rows; ++r)
      std::copy_n(from + r * padded(count), count, to + (head * rows + r) * count);
  };
  write(grads.b_bias, total.b_bias, s.rank, s.states);
  write(grads.c_bias, total.c_bias, s.rank, s.states);
  write(grads.w_x, total.w_x, s.rank, s.width);
  write(grads.w_z, total.w_z, s.rank, s.width);
  write(grads.w_o, total.w_o, s.rank, s.width);
  write(grads.skip, total.skip, 1, 1);
  write(grads.norm_w, total.norm_w, 1, s.width);
}

}  // namespace

void scan(Context& context, const Scan& scan, const float* first, void* y, float* last, float* checkpoints) {
  const Sizes& s = scan.sizes;
  const int threads = threads_for(s);
  const Pool<Block> blocks(context, s, threads);
  ::hk::cpu::prefer_huge_pages(y, s.batch * s.length * s.heads * s.width * size_of(scan.dtype));
  parallel_tasks(s.batch * s.heads, threads, [&](int64_t task, int thread) {
    [[maybe_unused]] const cpu::FlushToZero flush;
    HK_SIMD_CALL(scan_head(scan, blocks[thread], task / s.heads, task % s.heads, first, y, last, checkpoints));
  });
}

// The groups of all rows go in waves that are just large enough to occupy the threads, which bounds the carries.
void scan_backward(Context& context, const Scan& scan, const float* checkpoints, const Rows& grad_y,
                   const float* grad_last, const ScanGrads& grads) {
  constexpr int64_t kHeadsPerThread = 4, kTokensPerSum = 8;
  const Sizes& s = scan.sizes;
  const Backward pass{scan, checkpoints, grad_y, grad_last, grads};
  const int threads = threads_for(s);
  const int64_t interval = checkpoint_interval(s.rank), members = s.heads / s.groups, groups = s.batch * s.groups;
  const int64_t wave = std::min(groups, ceil_div(kHeadsPerThread * threads, members));
  const Pool<BackwardBlock> blocks(context, s, threads);
  const Pool<Carry> carries(context, s, wave * members);
  const Pool<Weights> totals(context, s, s.batch * s.heads);

  for (int64_t base = 0; base < groups; base += wave) {
    const int64_t present = std::min(wave, groups - base);
    for (int64_t begin = (s.length - 1) / interval * interval; begin >= 0; begin -= interval) {
      const int64_t count = std::min(interval, s.length - begin), parts = ceil_div(count, kTokensPerSum);
      parallel_tasks(present * members, threads, [&](int64_t slot, int thread) {
        [[maybe_unused]] const cpu::FlushToZero flush;
        const int64_t unit = base * members + slot;
        const Place place{unit / s.heads, unit % s.heads, begin, count};
        HK_SIMD_CALL(block_backward(pass, blocks[thread], carries[slot], totals[unit], place));
      });
      parallel_tasks(present * parts, threads, [&](int64_t task, int) {
        [[maybe_unused]] const cpu::FlushToZero flush;
        const int64_t group = base + task / parts, from = task % parts * kTokensPerSum;
        HK_SIMD_CALL(sum_heads(pass, carries, task / parts * members, group / s.groups, group % s.groups, begin, from,
                               std::min(count, from + kTokensPerSum)));
      });
    }
  }
  parallel_tasks(s.heads, threads, [&](int64_t head, int) {
    [[maybe_unused]] const cpu::FlushToZero flush;
    sum_over_batch(s, totals, grads.per_head, head);
  });
}

}  // namespace hk::ssm
