#include "packed.h"

#include <initializer_list>

namespace hk::ssm {
namespace {

enum class Allowed { kFinite, kMinusInfinity, kInfinities };  // the second only in float32

FaultTest test_for(Dtype dtype, Allowed allowed) {
  const uint32_t ones = dtype == Dtype::kFloat32 ? 1 : 0x10001, signs = ones << (8 * size_of(dtype) - 1);
  const uint32_t infinity = ones * (dtype == Dtype::kFloat32    ? 0x7f800000
                                    : dtype == Dtype::kBFloat16 ? 0x7f80
                                                                : 0x7c00);
  const uint32_t least_fault = infinity + (allowed == Allowed::kInfinities ? ones : 0);
  return {signs, signs - least_fault, allowed == Allowed::kMinusInfinity ? signs | infinity : 0};
}

// Gathers the operands of one pass. Each method returns where the operand's copy will be, and passes over an absent
// one.
class Screener {
 public:
  Screener(Context& context, const Scan& scan) : context_(context), scan_(scan), s_(scan.sizes) {}

  // In a backward pass, every fault reaches its whole sequence.
  Scan inputs(bool backward) {
    const auto reach = [&](Reach forward) { return backward ? Reach::kSequence : forward; };
    Scan copy = scan_;
    copy.x = values(scan_.x, reach(Reach::kFromToken));
    copy.z = values(scan_.z, reach(Reach::kToken));
    copy.b = rows(scan_.b, s_.rank, s_.groups, s_.states, reach(Reach::kFromToken));
    copy.c = rows(scan_.c, s_.rank, s_.groups, s_.states, reach(Reach::kToken));
    copy.per_token = {scalars(scan_.per_token.log_decay, reach(Reach::kFromToken), Allowed::kMinusInfinity),
                      scalars(scan_.per_token.now, reach(Reach::kFromToken))};
    copy.per_token.later = scan_.per_token.later == scan_.per_token.now
                               ? copy.per_token.now
                               : scalars(scan_.per_token.later, reach(Reach::kAfterToken));
    return copy;
  }

  Rows values(const Rows& given, Reach reach) { return rows(given, 1, s_.heads, s_.width, reach); }

  const float* state(const float* given, Reach reach) {
    const int64_t size = s_.width * s_.states;
    const Operand operand{
        given, Dtype::kFloat32, {s_.heads, s_.width, 1, s_.states}, {s_.heads * size, size, s_.states, 0, 1}};
    return static_cast<const float*>(add(operand, reach, Allowed::kFinite, true));
  }

  // These need no copy. tanh takes an infinite rate to a finite one.
  void look_at(const Turning& turning) {
    const auto& [omega, dtype, steps] = turning.omega;
    const int64_t angles = s_.angles, owners = steps[2] ? s_.heads : 1;
    add({omega, dtype, {s_.length, 1, owners, angles}, {steps[0], steps[1], 0, steps[2], steps[3]}}, Reach::kFromToken,
        Allowed::kInfinities, false);
    add({turning.start, Dtype::kFloat32, {s_.heads, 1, 1, angles}, {s_.heads * angles, angles, 0, 0, 1}},
        Reach::kFirstSequence, Allowed::kFinite, false);
  }

  void run(const Faults& faults) const { screen(context_, faults, operands_); }

 private:
  // With the axes of a Screening, but in values. The sizes leave out the batch.
  struct Operand {
    const void* data;
    Dtype dtype;
    int64_t sizes[4], strides[5];
  };

  Rows rows(const Rows& given, int64_t ranks, int64_t owners, int64_t count, Reach reach) {
    const Operand operand{given.data,
                          scan_.dtype,
                          {s_.length, ranks, owners, count},
                          {given.batch_stride, given.token_stride, given.rank_stride, given.head_stride, 1}};
    const int64_t token = ranks * owners * count;
    const void* copy = add(operand, reach, Allowed::kFinite, true);
    return copy ? Rows{copy, s_.length * token, token, ranks > 1 ? owners * count : 0, count} : given;
  }

  const float* scalars(const float* given, Reach reach, Allowed allowed = Allowed::kFinite) {
    const Operand operand{
        given, Dtype::kFloat32, {s_.length, 1, s_.heads, 1}, {s_.length * s_.heads, s_.heads, 0, 1, 1}};
    return static_cast<const float*>(add(operand, reach, allowed, true));
  }

  const void* add(const Operand& operand, Reach reach, Allowed allowed, bool copied) {
    if (!operand.data) return nullptr;
    constexpr int64_t kWide = sizeof(mimo_faults::WidePiece);
    const auto [lines, ranks, owners, count] = operand.sizes;
    const int64_t bytes = size_of(operand.dtype);
    Screening& added = operands_.all[operands_.count++];
    added = {static_cast<const char*>(operand.data),
             {},
             nullptr,
             int(lines),
             int(ranks),
             int(owners),
             int(count),
             int(bytes),
             test_for(operand.dtype, allowed),
             reach};
    for (int axis = 0; axis < 5; ++axis) added.strides[axis] = operand.strides[axis] * bytes;
    uintptr_t offsets = reinterpret_cast<uintptr_t>(operand.data) | count * bytes;
    for (int axis = 0; axis < 4; ++axis) offsets |= added.strides[axis];
    if (operand.strides[4] == 1 && offsets % kWide == 0) {
      added.count = count * bytes / kWide;
      added.piece_bytes = added.strides[4] = kWide;
    }
    if (copied) added.copy = context_.scratch<char>(s_.batch * lines * ranks * owners * count * bytes);
    return added.copy;
  }

  Context& context_;
  const Scan& scan_;
  const Sizes& s_;
  Screenings operands_{};
};

// Passes over a result that is absent.
void add(Spoilings& results, void* data, Spoiling::Kind kind, int64_t bytes, int64_t ranks = 1, int64_t owners = 1) {
  if (data) results.all[results.count++] = {static_cast<char*>(data), kind, bytes, int(ranks), int(owners)};
}

constexpr int64_t kFloat = sizeof(float);

}  // namespace

void packed_scan(Context& context, const Scan& scan, const Turning& turning, const Faults& faults, const float* first,
                 void* y, float* last, float* checkpoints) {
  const Sizes& s = scan.sizes;
  Screener screener(context, scan);
  const Scan clean = screener.inputs(false);
  const float* clean_first = screener.state(first, Reach::kFirstSequence);
  screener.look_at(turning);
  screener.run(faults);

  ssm::scan(context, clean, clean_first, y, last, checkpoints);

  Spoilings results{.gradients = false};
  add(results, y, Spoiling::kTokens, s.width * size_of(scan.dtype), 1, s.heads);
  add(results, last, Spoiling::kLastState, s.width * s.states * kFloat);
  spoil(context, faults, results);
}

void packed_scan_backward(Context& context, const Scan& scan, const Faults& faults, const float* checkpoints,
                          const Rows& grad_y, const float* grad_last, const ScanGrads& grads) {
  const Sizes& s = scan.sizes;
  Screener screener(context, scan);
  const Scan clean = screener.inputs(true);
  const Rows clean_grad_y = screener.values(grad_y, Reach::kSequence);
  const float* clean_grad_last = screener.state(grad_last, Reach::kLastSequence);
  screener.run(faults);

  scan_backward(context, clean, checkpoints, clean_grad_y, clean_grad_last, grads);

  Spoilings results{.gradients = true};
  const int64_t bytes = size_of(scan.dtype);
  const auto& [log_decay, now, later] = grads.per_token;
  const auto& [b_bias, c_bias, w_x, w_z, w_o, skip, norm_w] = grads.per_head;
  for (void* grad : {grads.x, grads.z}) add(results, grad, Spoiling::kTokens, s.width * bytes, 1, s.heads);
  for (void* grad : {grads.b, grads.c}) add(results, grad, Spoiling::kTokens, s.states * bytes, s.rank, s.groups);
  for (float* grad : {log_decay, now, later}) add(results, grad, Spoiling::kTokens, kFloat, 1, s.heads);
  add(results, grads.turns, Spoiling::kTokens, s.angles * kFloat, 1, s.heads);
  add(results, grads.first, Spoiling::kFirstState, s.width * s.states * kFloat);
  for (float* grad : {b_bias, c_bias}) add(results, grad, Spoiling::kParameter, s.rank * s.states * kFloat);
  for (float* grad : {w_x, w_z, w_o}) add(results, grad, Spoiling::kParameter, s.rank * s.width * kFloat);
  add(results, skip, Spoiling::kParameter, kFloat);
  add(results, norm_w, Spoiling::kParameter, s.width * kFloat);
  spoil(context, faults, results);
}

}  // namespace hk::ssm
