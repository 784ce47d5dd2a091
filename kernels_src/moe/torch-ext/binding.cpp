#include "ops.h"

#define ROUTING "Tensor offsets, Tensor row_slot, Tensor slot_row"
#define LAYER                                                                                                       \
  "Tensor hidden, Tensor up_proj, Tensor down_proj, Tensor top_k_index, Tensor scores, Tensor? up_bias, "           \
  "Tensor? down_bias, Tensor? up_a, Tensor? up_b, Tensor? down_a, Tensor? down_b, Tensor? up_scales, Tensor? "      \
  "up_global_scale, Tensor? down_scales, Tensor? down_global_scale, int[]? up_packing, int[]? down_packing, float " \
  "up_scale, float down_scale"
#define WEIGHT "Tensor weight, " HK_PACKING("")
#define LOW_RANK "Tensor? a, Tensor? b, float scale"
#define GATE "int activation, int gating, float alpha, float limit, float up_offset"

HK_LIBRARY(TORCH_EXTENSION_NAME, library) {
  library.def("route(Tensor top_k_index, int experts) -> (Tensor, Tensor, Tensor)");
  library.def("up(Tensor hidden, " WEIGHT ", Tensor? bias, " LOW_RANK ", " ROUTING ") -> (Tensor, Tensor?)");
  library.def("down(Tensor act, " WEIGHT ", Tensor? bias, " LOW_RANK ", Tensor? scores, " ROUTING
              ") -> (Tensor, Tensor?)");
  library.def("experts(" LAYER ", " GATE ") -> Tensor");
  library.def("experts_with_pre(" LAYER ", " GATE ") -> (Tensor, Tensor, Tensor?, Tensor?, Tensor, Tensor, Tensor)");
  library.def("down_backward(Tensor grad_out, " WEIGHT ", " LOW_RANK ", Tensor pre, Tensor scores, " ROUTING ", " GATE
              ") -> (Tensor, Tensor, Tensor, Tensor?)");
  library.def("weight_grad(Tensor by_row, Tensor by_token, " ROUTING ", bool token_side_first) -> Tensor");
  library.def("factor_grad(Tensor factor, Tensor low, Tensor? scores, Tensor wide, " ROUTING
              ", bool gathers, bool experts_last) -> Tensor");
  library.def("transpose(Tensor weight) -> Tensor");
}

HK_LIBRARY_IMPL(TORCH_EXTENSION_NAME, HK_DISPATCH_KEY, library) {
  namespace ops = hk::moe::ops;
  library.impl("route", TORCH_BOX(&ops::route));
  library.impl("up", TORCH_BOX(&ops::up));
  library.impl("down", TORCH_BOX(&ops::down));
  library.impl("experts", TORCH_BOX(&ops::experts));
  library.impl("experts_with_pre", TORCH_BOX(&ops::experts_with_pre));
  library.impl("down_backward", TORCH_BOX(&ops::down_backward));
  library.impl("weight_grad", TORCH_BOX(&ops::weight_grad));
  library.impl("factor_grad", TORCH_BOX(&ops::factor_grad));
  library.impl("transpose", TORCH_BOX(&ops::transpose));
}
