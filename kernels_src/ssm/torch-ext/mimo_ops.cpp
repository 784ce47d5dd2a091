#include "mimo/packed.h"
#include "mimo/step_sizes.h"
#include "mimo/trapezoid.h"
#include "mimo_operands.h"

namespace hk::ssm::mimo_ops {
namespace {

Pairing pairing_of(bool split_pairs) { return split_pairs ? Pairing::kSplit : Pairing::kAdjacent; }

Sizes phase_sizes(const Tensor& omega) {
  const auto shape = sizes_of(omega, "omega", 4);
  return {shape[0], shape[1], shape[2], 1, 1, 1, 2 * shape[3], shape[3]};
}

const uint8_t* restarts_of(Call& call, const MaybeTensor& restarts, int64_t batch, int64_t length) {
  if (!restarts) return nullptr;
  call.check(*restarts, "restarts", {batch, length}, ScalarType::Bool);
  return static_cast<const uint8_t*>(call.aligned(*restarts));
}

mimo::Trapezoid trapezoid_of(Call& call, const Tensor& dt, const Tensor& trap, const MaybeTensor& restarts) {
  const auto sizes = sizes_of(dt, "dt", 3);
  const Shape tokens = {sizes[0], sizes[1], sizes[2]};
  return {sizes[0],
          sizes[1],
          sizes[2],
          floats(call, dt, "dt", tokens),
          floats(call, trap, "trap", tokens),
          restarts_of(call, restarts, sizes[0], sizes[1])};
}

Scan scan_of(Call& call, HK_MIMO_SCAN) {
  const auto x_shape = sizes_of(x, "x", 4), b_shape = sizes_of(b, "b", 5);
  const int64_t batch = x_shape[0], length = x_shape[1], heads = x_shape[2], width = x_shape[3];
  const int64_t rank = b_shape[2], groups = b_shape[3], states = b_shape[4];
  const int64_t angles = phases ? sizes_of(*phases, "phases", 4)[3] : 0;
  Scan scan{{batch, length, heads, groups, rank, width, states, angles}, dtype_of(x, "x"), pairing_of(split_pairs)};
  check_sizes(scan.sizes, scan.pairing);
  HK_CHECK(z || !w_z, "expected z with w_z");
  HK_CHECK(0 < norm_width && norm_width <= width, "expected norm_width from 1 to ", width, ", got ", norm_width);
#ifdef CUDA_KERNEL
  HK_CHECK(width <= kCudaMaxWidth && width % 8 == 0,  //
           "expected a width of up to ", kCudaMaxWidth, " in multiples of 8, got ", width);
  HK_CHECK(states <= kCudaMaxStates && states % 16 == 0,  //
           "expected up to ", kCudaMaxStates, " states in multiples of 16, got ", states);
  HK_CHECK(angles % 8 == 0, "expected angles in multiples of 8, got ", angles);
#endif
  const ScalarType dtype = x.scalar_type();
  const Shape values = {batch, length, heads, width}, keys = {batch, length, rank, groups, states};
  const Shape tokens = {batch, length, heads}, biases = {heads, rank, states}, weights = {heads, rank, width};
  scan.x = rows(call, x, "x", values, dtype);
  scan.z = z ? rows(call, *z, "z", values, dtype) : Rows{};
  scan.b = rows(call, b, "b", keys, dtype);
  scan.c = rows(call, c, "c", keys, dtype);
  scan.per_token = {floats(call, log_decay, "log_decay", tokens), floats(call, now, "now", tokens),
                    floats(call, later, "later", tokens)};
  scan.per_head = {floats(call, b_bias, "b_bias", biases),
                   floats(call, c_bias, "c_bias", biases),
                   floats(call, w_x, "w_x", weights),
                   floats(call, w_z, "w_z", weights),
                   floats(call, w_o, "w_o", weights),
                   floats(call, skip, "skip", {heads}),
                   floats(call, norm_w, "norm_w", {heads, width})};
  scan.phases = floats(call, phases, "phases", {batch, length, heads, angles});
  scan.norm_width = norm_width;
  scan.allow_tf32 = allow_tf32;
  return scan;
}

#define HK_SCAN_OF(call)                                                                                             \
  scan_of(call, x, z, b, c, log_decay, now, later, b_bias, c_bias, w_x, w_z, w_o, skip, norm_w, phases, split_pairs, \
          norm_width, allow_tf32)

// The checkpoints are a flat tensor, since torch.compile would make a graph of its own for an axis of size 1.
int64_t checkpoint_floats(const Sizes& s) {
  return s.batch * s.heads * ceil_div(s.length, checkpoint_interval(s.rank)) * s.width * s.states;
}

float* in_place(const Call& call, const Tensor& tensor, const char* name, Shape shape) {
  call.check(tensor, name, shape, kFloat);
  HK_CHECK(tensor.is_contiguous(), "expected a contiguous ", name, ", which is updated in place");
  return tensor.numel() ? static_cast<float*>(tensor.data_ptr()) : nullptr;
}

// Allocates a forward pass's results, and calls run(first, y, last, checkpoints).
template <class Run>
std::tuple<Tensor, Tensor, Tensor> forward(Call& call, const Sizes& s, ScalarType dtype, const MaybeTensor& first,
                                           bool want_last, bool want_checkpoints, const Run& run) {
  const Shape state = {s.batch, s.heads, s.width, s.states};
  const float* before = floats(call, first, "first", state);
  void* y;
  float *last, *checkpoints;
  std::tuple results{result(call, y, {s.batch, s.length, s.heads, s.width}, dtype),
                     result(call, last, state, kFloat, want_last),
                     result(call, checkpoints, {checkpoint_floats(s)}, kFloat, want_checkpoints)};
  run(before, y, last, checkpoints);
  return results;
}

// Allocates the gradients, and calls run(checkpoints, grad_y, grad_last, grads).
template <class Run>
Gradients backward(Call& call, const Scan& scan, ScalarType dtype, const Tensor& checkpoints, const Tensor& grad_y,
                   const MaybeTensor& grad_last, bool want_first, const Run& run) {
  const Sizes& s = scan.sizes;
  const Shape values = {s.batch, s.length, s.heads, s.width}, keys = {s.batch, s.length, s.rank, s.groups, s.states};
  const Shape tokens = {s.batch, s.length, s.heads}, state = {s.batch, s.heads, s.width, s.states};
  const Shape biases = {s.heads, s.rank, s.states}, weights = {s.heads, s.rank, s.width};
  const float* saved = floats(call, checkpoints, "checkpoints", {checkpoint_floats(s)});
  const Rows grad_rows = rows(call, grad_y, "grad_y", values, dtype);
  const float* after = floats(call, grad_last, "grad_last", state);
  ScanGrads grads;
  Gradients results{result(call, grads.x, values, dtype),
                    result(call, grads.z, values, dtype, scan.z.data),
                    result(call, grads.b, keys, dtype),
                    result(call, grads.c, keys, dtype),
                    result(call, grads.per_token.log_decay, tokens, kFloat),
                    result(call, grads.per_token.now, tokens, kFloat),
                    result(call, grads.per_token.later, tokens, kFloat),
                    result(call, grads.per_head.b_bias, biases, kFloat, scan.per_head.b_bias),
                    result(call, grads.per_head.c_bias, biases, kFloat, scan.per_head.c_bias),
                    result(call, grads.per_head.w_x, weights, kFloat, scan.per_head.w_x),
                    result(call, grads.per_head.w_z, weights, kFloat, scan.per_head.w_z),
                    result(call, grads.per_head.w_o, weights, kFloat, scan.per_head.w_o),
                    result(call, grads.per_head.skip, {s.heads}, kFloat, scan.per_head.skip),
                    result(call, grads.per_head.norm_w, {s.heads, s.width}, kFloat, scan.per_head.norm_w),
                    result(call, grads.turns, {s.batch, s.length, s.heads, s.angles}, kFloat, scan.phases),
                    result(call, grads.first, state, kFloat, want_first)};
  run(saved, grad_rows, after, grads);
  return results;
}

int64_t fault_bytes(const Sizes& s) { return s.batch * s.length * s.heads * Faults::kCellBytes; }

// `memory` is a new tensor of fault_bytes().
Faults faults_in(Call& call, const Tensor& memory, const Sizes& s, const Tensor& boundaries) {
  HK_CHECK(std::max({s.batch * s.length, s.batch * s.heads, s.rank * s.heads, s.width, s.states}) <= 1 << 30,
           "expected at most 2^30 packed tokens, heads, columns and states, got ", s.batch, " rows of ", s.length,
           " tokens with ", s.heads, " heads of ", s.width, " x ", s.states, "; split the input");
  const int64_t count = sizes_of(boundaries, "boundaries", 2)[1];
  call.check(boundaries, "boundaries", {s.batch, count}, ScalarType::Long);
  Faults faults{int(s.batch), int(s.length), int(s.heads), {call.dense(boundaries), count, true}, data_of<int>(memory)};
  faults.alone = reinterpret_cast<uint8_t*>(faults.depths + s.batch * s.length * s.heads);
  return faults;
}

}  // namespace

std::tuple<Tensor, Tensor> trapezoid(const Tensor& dt, const Tensor& trap, const MaybeTensor& restarts) {
  Call call(dt);
  mimo::TrapezoidWeights pass{trapezoid_of(call, dt, trap, restarts)};
  const Shape tokens = {pass.batch, pass.length, pass.heads};
  std::tuple results{result(call, pass.now, tokens, kFloat), result(call, pass.later, tokens, kFloat)};
  mimo::trapezoid(call, pass);
  return results;
}

std::tuple<Tensor, Tensor> trapezoid_backward(const Tensor& dt, const Tensor& trap, const MaybeTensor& restarts,
                                              const Tensor& grad_now, const Tensor& grad_later) {
  Call call(dt);
  mimo::TrapezoidGrads pass{trapezoid_of(call, dt, trap, restarts)};
  const Shape tokens = {pass.batch, pass.length, pass.heads};
  pass.grad_now = floats(call, grad_now, "grad_now", tokens);
  pass.grad_later = floats(call, grad_later, "grad_later", tokens);
  std::tuple results{result(call, pass.grad_dt, tokens, kFloat), result(call, pass.grad_trap, tokens, kFloat)};
  mimo::trapezoid(call, pass);
  return results;
}

Tensor phases(const Tensor& omega, const Tensor& dt, const MaybeTensor& start, const MaybeTensor& restarts) {
  Call call(omega);
  const Sizes s = phase_sizes(omega);
  const Shape shape = {s.batch, s.length, s.heads, s.angles};
  const View rates = view(call, omega, "omega", shape);
  const float* steps = floats(call, dt, "dt", {s.batch, s.length, s.heads});
  const float* before = floats(call, start, "start", {s.batch, s.heads, s.angles});
  const uint8_t* flags = restarts_of(call, restarts, s.batch, s.length);
  float* data;
  Tensor phases = result(call, data, shape, kFloat);
  ssm::phases(call, s, rates, steps, before, flags, data);
  return phases;
}

std::tuple<Tensor, Tensor> phases_backward(const Tensor& omega, const Tensor& dt, const Tensor& grad_turns) {
  Call call(omega);
  const Sizes s = phase_sizes(omega);
  const Shape shape = {s.batch, s.length, s.heads, s.angles}, tokens = {s.batch, s.length, s.heads};
  const View rates = view(call, omega, "omega", shape);
  const float *steps = floats(call, dt, "dt", tokens), *turns = floats(call, grad_turns, "grad_turns", shape);
  void* grad_omega;
  float* grad_dt;
  std::tuple results{result(call, grad_omega, shape, omega.scalar_type()), result(call, grad_dt, tokens, kFloat)};
  ssm::phases_backward(call, s, rates, steps, turns, grad_omega, grad_dt);
  return results;
}

std::tuple<Tensor, Tensor, Tensor> scan(HK_MIMO_SCAN, const MaybeTensor& first, bool want_last, bool want_checkpoints) {
  Call call(x);
  const Scan scan = HK_SCAN_OF(call);
  return forward(call, scan.sizes, x.scalar_type(), first, want_last, want_checkpoints,
                 [&](auto... rest) { ssm::scan(call, scan, rest...); });
}

Gradients scan_backward(HK_MIMO_SCAN, const Tensor& checkpoints, const Tensor& grad_y, const MaybeTensor& grad_last,
                        bool want_first) {
  Call call(x);
  const Scan scan = HK_SCAN_OF(call);
  return backward(call, scan, x.scalar_type(), checkpoints, grad_y, grad_last, want_first,
                  [&](const auto&... rest) { ssm::scan_backward(call, scan, rest...); });
}

std::tuple<Tensor, Tensor, Tensor, Tensor> packed_scan(HK_MIMO_SCAN, const MaybeTensor& first, bool want_last,
                                                       bool want_checkpoints, const Tensor& boundaries,
                                                       const MaybeTensor& omega, const MaybeTensor& start) {
  Call call(x);
  const Scan scan = HK_SCAN_OF(call);
  const Sizes& s = scan.sizes;
  HK_CHECK(omega.has_value() == phases.has_value() && (omega || !start), "expected omega with phases and with start");
  const Turning turning{view(call, omega, "omega", {s.batch, s.length, s.heads, s.angles}),
                        floats(call, start, "start", {s.batch, s.heads, s.angles})};
  Tensor memory = call.empty({fault_bytes(s)}, ScalarType::Byte);
  torch::stable::zero_(memory);
  const Faults faults = faults_in(call, memory, s, boundaries);
  const auto run = [&](auto... rest) { ssm::packed_scan(call, scan, turning, faults, rest...); };
  return std::tuple_cat(forward(call, s, x.scalar_type(), first, want_last, want_checkpoints, run), std::tuple{memory});
}

Gradients packed_scan_backward(HK_MIMO_SCAN, const Tensor& checkpoints, const Tensor& grad_y,
                               const MaybeTensor& grad_last, bool want_first, const Tensor& boundaries,
                               const Tensor& faults) {
  Call call(x);
  const Scan scan = HK_SCAN_OF(call);
  call.check(faults, "faults", {fault_bytes(scan.sizes)}, ScalarType::Byte);
  const Tensor memory = call.dense_copy(faults);  // another backward pass may follow, with other gradients
  const Faults own = faults_in(call, memory, scan.sizes, boundaries);
  return backward(call, scan, x.scalar_type(), checkpoints, grad_y, grad_last, want_first,
                  [&](const auto&... rest) { ssm::packed_scan_backward(call, scan, own, rest...); });
}

Tensor step(const Tensor& x, const Tensor& b, const Tensor& c, const Tensor& dt, const Tensor& log_decay,
            const MaybeTensor& trap, const MaybeTensor& omega, const MaybeTensor& z, HK_MIMO_PER_HEAD,
            const MaybeTensor& phase, const Tensor& state, const MaybeTensor& k_prev, const MaybeTensor& x_prev,
            bool split_pairs) {
  Call call(x);
  const auto x_shape = sizes_of(x, "x", 3), b_shape = sizes_of(b, "b", 4);
  const int64_t batch = x_shape[0], heads = x_shape[1], width = x_shape[2];
  const int64_t rank = b_shape[1], groups = b_shape[2], states = b_shape[3];
  const int64_t angles = omega ? sizes_of(*omega, "omega", 3)[2] : 0;
  const Shape values = {batch, heads, width}, keys = {batch, rank, groups, states}, scalars = {batch, heads};
  const Shape biases = {heads, rank, states}, weights = {heads, rank, width};
  const Step step{{batch, 1, heads, groups, rank, width, states, angles},
                  pairing_of(split_pairs),
                  view(call, x, "x", values),
                  view(call, z, "z", values),
                  view(call, b, "b", keys),
                  view(call, c, "c", keys),
                  view(call, dt, "dt", scalars),
                  view(call, log_decay, "log_decay", scalars),
                  view(call, trap, "trap", scalars),
                  view(call, omega, "omega", {batch, heads, angles}),
                  view(call, b_bias, "b_bias", biases),
                  view(call, c_bias, "c_bias", biases),
                  view(call, w_x, "w_x", weights),
                  view(call, w_z, "w_z", weights),
                  view(call, w_o, "w_o", weights),
                  view(call, skip, "skip", {heads}),
                  view(call, norm_w, "norm_w", {heads, width})};
  check_sizes(step.sizes, step.pairing);
  HK_CHECK(z || !w_z, "expected z with w_z");
  HK_CHECK(phase || !omega, "expected a phase with omega");
  HK_CHECK(k_prev.has_value() == x_prev.has_value() && (k_prev || !trap), "expected both k_prev and x_prev");
#ifdef CUDA_KERNEL
  HK_CHECK(width <= kCudaMaxStepSize && states <= kCudaMaxStepSize,  //
           "expected a width and states of at most ", kCudaMaxStepSize, ", got ", width, " and ", states);
#endif
  const StepState carried{phase ? in_place(call, *phase, "phase", {batch, heads, angles}) : nullptr,
                          in_place(call, state, "state", {batch, heads, width, states}),
                          k_prev ? in_place(call, *k_prev, "k_prev", {batch, rank, heads, states}) : nullptr,
                          x_prev ? in_place(call, *x_prev, "x_prev", values) : nullptr};
  void* data;
  Tensor y = result(call, data, values, x.scalar_type());
  ssm::step(call, step, carried, data);
  return y;
}

std::tuple<Tensor, Tensor> step_sizes(const Tensor& delta, const Tensor& bias, const Tensor& a, int64_t rate,
                                      double least_rate) {
  Call call(delta);
  const auto sizes = sizes_of(delta, "delta", 2);
  const int64_t batch = sizes[0], heads = sizes[1];
  HK_CHECK(rate >= 0 && rate <= int(mimo::Rate::kHeavyTail), "expected a rate from step_sizes.py, got ", rate);
  const Tensor dt = call.empty({batch, heads}, kFloat), log_decay = call.empty({batch, heads}, kFloat);
  mimo::step_sizes(call, {batch, heads, view(call, delta, "delta", {batch, heads}), view(call, a, "a", {batch, heads}),
                          view(call, bias, "bias", {heads}), mimo::Rate(rate), float(least_rate), data_of<float>(dt),
                          data_of<float>(log_decay)});
  return {dt, log_decay};
}

}  // namespace hk::ssm::mimo_ops
