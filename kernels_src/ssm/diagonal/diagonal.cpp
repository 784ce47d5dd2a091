// The order of a diagonal scan's passes, on any device.
#include "diagonal.h"

#include "sum_parts.h"

namespace hk::ssm {
namespace {

// The pieces' last states follow the same recurrence, with one step a piece.
void find_carries(Context& context, const DiagonalPass& pass) {
  DiagonalPass ends = pass;
  ends.out = nullptr;
  ends.backward = {};
  diagonal_pass(context, ends);

  DiagonalScan joined = ends;
  joined.steps = pass.pieces;
  joined.reverse = false;
  joined.power = pass.power * pass.piece_steps;
  joined.drive = joined.out = pass.carries;
  joined.batch_stride = pass.pieces * pass.width;
  joined.step_stride = pass.width;
  joined.initial = nullptr;
  diagonal_scan(context, joined);
}

}  // namespace

void diagonal_scan(Context& context, const DiagonalScan& scan) {
  const int64_t piece_steps = diagonal_piece_steps(context, scan);
  DiagonalPass pass{scan, piece_steps, ceil_div(scan.steps, piece_steps), nullptr};
  if (pass.pieces == 1) return diagonal_pass(context, pass);

  const int64_t floats = scan.batch * scan.width * (scan.complex ? 2 : 1);
  pass.carries = context.scratch<float>(pass.pieces * floats);
  find_carries(context, pass);
  if (!scan.is_backward()) return diagonal_pass(context, pass);

  pass.backward.grad_a = context.scratch<float>(pass.pieces * floats);
  diagonal_pass(context, pass);
  sum_parts(context, {pass.backward.grad_a, pass.pieces, 1, floats, floats}, scan.backward.grad_a, Dtype::kFloat32);
}

}  // namespace hk::ssm
