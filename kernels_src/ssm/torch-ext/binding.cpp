#include "conv_ops.h"
#include "lti_ops.h"
#include "mimo_ops.h"

#define PER_HEAD "Tensor? b_bias, Tensor? c_bias, Tensor? w_x, Tensor? w_z, Tensor? w_o, Tensor? skip, Tensor? norm_w"
#define SCAN                                                                                       \
  "Tensor x, Tensor? z, Tensor b, Tensor c, Tensor log_decay, Tensor now, Tensor later, " PER_HEAD \
  ", Tensor? phases, bool split_pairs, SymInt norm_width, bool allow_tf32"
#define TRAPEZOID "Tensor dt, Tensor trap, Tensor? restarts"
#define FOUR "Tensor, Tensor, Tensor, Tensor"

#define LTI "Tensor u, Tensor a, Tensor b, Tensor c, Tensor d, Tensor? state"
#define CONV "Tensor x, Tensor weight, Tensor? bias, Tensor? boundaries, bool silu"

HK_LIBRARY(TORCH_EXTENSION_NAME, library) {
  library.def("causal_conv1d(" CONV ") -> Tensor");
  library.def("causal_conv1d_update(" CONV ", Tensor(a!) state) -> Tensor");
  library.def("causal_conv1d_backward(" CONV ", Tensor grad_y) -> (Tensor, Tensor, Tensor)");
  library.def("lti_scan(" LTI ") -> (Tensor, Tensor)");
  library.def("lti_scan_backward(" LTI
              ", Tensor grad_y, Tensor grad_last, bool want_parameters)"
              " -> (Tensor, Tensor, Tensor, Tensor, Tensor, Tensor)");
  library.def("diagonal_scan(Tensor a, Tensor drive, Tensor? state, bool reverse) -> Tensor");
  library.def(
      "diagonal_scan_backward(Tensor a, Tensor states, Tensor? state, Tensor grad_states, bool reverse)"
      " -> (Tensor, Tensor, Tensor)");
  library.def("step_sizes(Tensor delta, Tensor bias, Tensor a, int rate, float least_rate) -> (Tensor, Tensor)");
  library.def("mimo_trapezoid(" TRAPEZOID ") -> (Tensor, Tensor)");
  library.def("mimo_trapezoid_backward(" TRAPEZOID ", Tensor grad_now, Tensor grad_later) -> (Tensor, Tensor)");
  library.def("mimo_phases(Tensor omega, Tensor dt, Tensor? start, Tensor? restarts) -> Tensor");
  library.def("mimo_phases_backward(Tensor omega, Tensor dt, Tensor grad_turns) -> (Tensor, Tensor)");
  library.def("mimo_scan(" SCAN ", Tensor? first, bool want_last, bool want_checkpoints) -> (Tensor, Tensor, Tensor)");
  library.def("mimo_scan_backward(" SCAN
              ", Tensor checkpoints, Tensor grad_y, Tensor? grad_last, bool want_first) -> (" FOUR ", " FOUR ", " FOUR
              ", " FOUR ")");
  library.def("mimo_packed_scan(" SCAN
              ", Tensor? first, bool want_last, bool want_checkpoints, Tensor boundaries, Tensor? omega, Tensor? start)"
              " -> (" FOUR ")");
  library.def(
      "mimo_packed_scan_backward(" SCAN
      ", Tensor checkpoints, Tensor grad_y, Tensor? grad_last, bool want_first, Tensor boundaries, Tensor faults)"
      " -> (" FOUR ", " FOUR ", " FOUR ", " FOUR ")");
  library.def(
      "mimo_step(Tensor x, Tensor b, Tensor c, Tensor dt, Tensor log_decay, Tensor? trap, Tensor? omega, Tensor? "
      "z, " PER_HEAD
      ", Tensor(a!)? phase, Tensor(b!) state, Tensor(c!)? k_prev, Tensor(d!)? x_prev, bool split_pairs) -> Tensor");
}

HK_LIBRARY_IMPL(TORCH_EXTENSION_NAME, HK_DISPATCH_KEY, library) {
  namespace conv = hk::ssm::conv_ops;
  library.impl("causal_conv1d", TORCH_BOX(&conv::forward));
  library.impl("causal_conv1d_update", TORCH_BOX(&conv::update));
  library.impl("causal_conv1d_backward", TORCH_BOX(&conv::backward));
  namespace lti = hk::ssm::lti_ops;
  library.impl("lti_scan", TORCH_BOX(&lti::scan));
  library.impl("lti_scan_backward", TORCH_BOX(&lti::scan_backward));
  library.impl("diagonal_scan", TORCH_BOX(&lti::diagonal));
  library.impl("diagonal_scan_backward", TORCH_BOX(&lti::diagonal_backward));
  namespace mimo = hk::ssm::mimo_ops;
  library.impl("step_sizes", TORCH_BOX(&mimo::step_sizes));
  library.impl("mimo_trapezoid", TORCH_BOX(&mimo::trapezoid));
  library.impl("mimo_trapezoid_backward", TORCH_BOX(&mimo::trapezoid_backward));
  library.impl("mimo_phases", TORCH_BOX(&mimo::phases));
  library.impl("mimo_phases_backward", TORCH_BOX(&mimo::phases_backward));
  library.impl("mimo_scan", TORCH_BOX(&mimo::scan));
  library.impl("mimo_scan_backward", TORCH_BOX(&mimo::scan_backward));
  library.impl("mimo_packed_scan", TORCH_BOX(&mimo::packed_scan));
  library.impl("mimo_packed_scan_backward", TORCH_BOX(&mimo::packed_scan_backward));
  library.impl("mimo_step", TORCH_BOX(&mimo::step));
}
