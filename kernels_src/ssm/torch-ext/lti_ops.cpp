#include "lti_ops.h"

#include "diagonal/diagonal.h"
#include "lti/lti.h"

namespace hk::ssm::lti_ops {
namespace {

constexpr ScalarType kFloat = ScalarType::Float;

// An op's first operand has four axes, whose sizes the others are checked against.
auto leading_sizes(const Call& call, const Tensor& tensor, const char* name) {
  call.check(tensor, name, {kAny, kAny, kAny, kAny}, tensor.scalar_type());
  check_not_empty(tensor, name);
  return tensor.sizes();
}

// The kernels read `parts` floats at once.
const float* dense_floats(Call& call, const Tensor& tensor, const char* name, Shape shape, int64_t parts = 1) {
  call.check(tensor, name, shape, kFloat);
  return static_cast<const float*>(call.aligned(tensor, parts * sizeof(float)));
}

LtiSignal signal_of(const Tensor& tensor) {
  const auto strides = tensor.strides();
  return {tensor.data_ptr(), strides[0], strides[1], strides[2], strides[3]};
}

LtiInputs lti_inputs(Call& call, HK_LTI_INPUTS) {
  const auto sizes = leading_sizes(call, u, "u");
  const int64_t heads = sizes[1], batch = sizes[2], channels = sizes[3];
  const float* decays = dense_floats(call, a, "a", {heads, kAny});
  const int64_t states = a.size(1);
  HK_CHECK(states >= 1 && states <= kLtiMaxStates && channels <= kLtiMaxChannels, "expected 1 to ", kLtiMaxStates,
           " states and at most ", kLtiMaxChannels, " channels, got ", states, " and ", channels);
  const auto matrices = [&](const Tensor& tensor, const char* name, int64_t rows) {
    call.check(tensor, name, {heads, rows, channels}, tensor.scalar_type());
    return LtiMatrices{call.dense(tensor), dtype_of(tensor, name)};
  };
  return {{sizes[0], heads, batch, states, channels, dtype_of(u, "u")},
          signal_of(u),
          decays,
          matrices(b, "b", states),
          matrices(c, "c", states),
          matrices(d, "d", channels),
          state ? dense_floats(call, *state, "state", {heads, batch, states}) : nullptr};
}

// All but the result.
DiagonalScan diagonal_inputs(Call& call, const Tensor& a, const Tensor& drive, const MaybeTensor& state, bool reverse) {
  const auto sizes = leading_sizes(call, drive, "drive");
  const int64_t batch = sizes[0], steps = sizes[1], width = sizes[2], parts = sizes[3];
  call.check(drive, "drive", {batch, steps, width, parts == 2 ? 2 : 1}, kFloat);
  const bool shared = a.dim() > 0 && a.size(0) == 1;
  DiagonalScan scan{batch, steps, width, parts == 2, reverse};
  scan.a = dense_floats(call, a, "a", {shared ? 1 : batch, width, parts}, parts);
  scan.a_repeat = shared ? batch : 1;
  if (state) scan.initial = dense_floats(call, *state, "state", {batch, width, parts}, parts);

  const auto strides = drive.strides();
  const bool adjacent = (width == 1 || strides[2] == parts) && (parts == 1 || strides[3] == 1);
  if (adjacent && strides[0] % parts == 0 && strides[1] % parts == 0 &&
      is_aligned(drive.data_ptr(), parts * sizeof(float))) {
    scan.drive = data_of<float>(drive), scan.batch_stride = strides[0] / parts, scan.step_stride = strides[1] / parts;
  } else {
    scan.drive = dense_floats(call, drive, "drive", {batch, steps, width, parts}, parts);
    scan.batch_stride = steps * width, scan.step_stride = width;
  }
  return scan;
}

}  // namespace

std::tuple<Tensor, Tensor> scan(HK_LTI_INPUTS) {
  Call call(u);
  const LtiInputs inputs = lti_inputs(call, u, a, b, c, d, state);
  const auto [steps, heads, batch, states, channels, dtype] = inputs.shape;
  Tensor y = call.empty({steps, heads, batch, channels}, u.scalar_type());
  Tensor last = call.empty({heads, batch, states}, kFloat);
  lti_scan(call, inputs, y.data_ptr(), data_of<float>(last));
  return {y, last};
}

std::tuple<Tensor, Tensor, Tensor, Tensor, Tensor, Tensor> scan_backward(HK_LTI_INPUTS, const Tensor& grad_y,
                                                                         const Tensor& grad_last,
                                                                         bool want_parameters) {
  Call call(u);
  const LtiInputs inputs = lti_inputs(call, u, a, b, c, d, state);
  const auto [steps, heads, batch, states, channels, dtype] = inputs.shape;
  call.check(grad_y, "grad_y", {steps, heads, batch, channels}, u.scalar_type());
  const float* from_last = dense_floats(call, grad_last, "grad_last", {heads, batch, states});
  const int64_t wanted = want_parameters ? heads : 0;
  Tensor grad_u = call.empty({steps, heads, batch, channels}, u.scalar_type());
  Tensor grad_a = call.empty({wanted, states}, kFloat);
  Tensor grad_b = call.empty({wanted, states, channels}, b.scalar_type());
  Tensor grad_c = call.empty({wanted, states, channels}, c.scalar_type());
  Tensor grad_d = call.empty({wanted, channels, channels}, d.scalar_type());
  Tensor grad_state = call.empty({heads, batch, states}, kFloat);
  lti_scan_backward(call, inputs, signal_of(grad_y), from_last,
                    {grad_u.data_ptr(), data_of<float>(grad_state), want_parameters ? data_of<float>(grad_a) : nullptr,
                     grad_b.data_ptr(), grad_c.data_ptr(), grad_d.data_ptr()});
  return {grad_u, grad_a, grad_b, grad_c, grad_d, grad_state};
}

Tensor diagonal(const Tensor& a, const Tensor& drive, const MaybeTensor& state, bool reverse) {
  Call call(drive);
  DiagonalScan scan = diagonal_inputs(call, a, drive, state, reverse);
  Tensor states = call.empty({scan.batch, scan.steps, scan.width, drive.size(3)}, kFloat);
  scan.out = data_of<float>(states);
  diagonal_scan(call, scan);
  return states;
}

std::tuple<Tensor, Tensor, Tensor> diagonal_backward(const Tensor& a, const Tensor& states, const MaybeTensor& state,
                                                     const Tensor& grad_states, bool reverse) {
  Call call(grad_states);
  DiagonalScan scan = diagonal_inputs(call, a, grad_states, state, !reverse);
  const int64_t parts = grad_states.size(3);
  const Shape every_step = {scan.batch, scan.steps, scan.width, parts}, one_step = {scan.batch, scan.width, parts};
  Tensor grad_a = call.empty(one_step, kFloat), grad_state = call.empty(one_step, kFloat);
  Tensor grad_drive = call.empty(every_step, kFloat);
  scan.backward = {dense_floats(call, states, "states", every_step, parts), scan.initial, data_of<float>(grad_a),
                   data_of<float>(grad_state)};
  scan.initial = nullptr;
  scan.conjugate = true;
  scan.out = data_of<float>(grad_drive);
  diagonal_scan(call, scan);
  return {grad_a, grad_drive, grad_state};
}

}  // namespace hk::ssm::lti_ops
