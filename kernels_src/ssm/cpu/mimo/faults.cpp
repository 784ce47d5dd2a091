#include "mimo/faults.h"

#include "common/cpu/memory.h"
#include "common/cpu/parallel.h"

namespace hk::ssm {

void screen(Context&, const Faults& faults, const Screenings& operands) {
  constexpr int64_t kLines = 64;  // of a task
  for (int i = 0; i < operands.count; ++i) {
    const Screening& operand = operands.all[i];
    const int64_t lines = int64_t{faults.batch} * operand.lines;
    const int64_t bytes = lines * operand.ranks * operand.owners * operand.count * operand.piece_bytes;
    if (operand.copy) cpu::prefer_huge_pages(operand.copy, bytes);
    cpu::parallel_tasks(ceil_div(lines, kLines), cpu::threads_for(bytes / sizeof(float)), [&](int64_t task, int) {
      for (int64_t n = task * kLines; n < lines && n < (task + 1) * kLines; ++n) {
        mimo_faults::screen_line<1, 1>(faults, operand, n / operand.lines, n % operand.lines, 0);
      }
    });
  }
}

void spoil(Context&, const Faults& faults, const Spoilings& results) {
  for (int row = 0; row < faults.batch; ++row) {
    for (int token = 0; token < faults.length; ++token) {
      const int begin = faults.begin_of(row, token);
      for (int head = 0; head < faults.heads; ++head)
        mimo_faults::spoil_token(faults, results, row, token, begin, head);
    }
  }
}

}  // namespace hk::ssm
