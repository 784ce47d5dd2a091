// The diagonal scan. A task takes a strip of columns through one piece of one sequence.
#include "diagonal/diagonal.h"

#include "common/cpu/flush_to_zero.h"
#include "common/cpu/memory.h"
#include "common/cpu/parallel.h"
#include "common/cpu/simd.h"

namespace hk::ssm {
namespace {

constexpr int64_t kStripFloats = 512;
// Cutting time reads the drive twice. It goes by the shape alone, so that results don't depend on the threads.
constexpr int64_t kEnoughTasks = 8, kFewestSteps = 2048;

int64_t row_floats(const DiagonalScan& scan) { return scan.width * (scan.complex ? 2 : 1); }
int64_t strips_of(const DiagonalScan& scan) { return ceil_div(row_floats(scan), kStripFloats); }

#define HK_SIMD_SOURCE "cpu/diagonal/diagonal_simd.h"
#include "common/cpu/for_each_simd.h"

}  // namespace

int64_t diagonal_piece_steps(Context&, const DiagonalScan& scan) {
  const int64_t tasks = scan.batch * strips_of(scan);
  if (tasks >= kEnoughTasks) return scan.steps;
  return std::max(ceil_div(scan.steps, 4 * kEnoughTasks / tasks), kFewestSteps);
}

void diagonal_pass(Context&, const DiagonalPass& pass) {
  const int64_t strips = strips_of(pass), floats = pass.batch * pass.steps * row_floats(pass);
  if (pass.out) hk::cpu::prefer_huge_pages(pass.out, floats * sizeof(float));
  hk::cpu::parallel_tasks(pass.batch * pass.pieces * strips, hk::cpu::threads_for(floats), [&](int64_t task, int) {
    [[maybe_unused]] const cpu::FlushToZero flush;
    const int64_t first = task % strips * kStripFloats, piece = task / strips % pass.pieces;
    const int64_t sequence = task / strips / pass.pieces;
    if (pass.complex) {
      HK_SIMD_CALL(scan_strip<true>(pass, sequence, piece, first));
    } else {
      HK_SIMD_CALL(scan_strip<false>(pass, sequence, piece, first));
    }
  });
}

}  // namespace hk::ssm
