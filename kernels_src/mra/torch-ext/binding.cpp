#include "ops.h"

#define QKV "Tensor q, Tensor k, Tensor v"
#define SUMMARY "Tensor means, Tensor tokens"
#define BUDGET "SymInt budget, SymInt first_n, SymInt diagonal_n"
#define OPTIONS "float scale, bool full, bool allow_tf32"
#define ATTENTION QKV ", " SUMMARY ", Tensor selection, " OPTIONS

HK_LIBRARY(TORCH_EXTENSION_NAME, library) {
  library.def("summarize(" QKV ", Tensor? mask) -> (Tensor, Tensor)");
  library.def("select(" SUMMARY ", float scale, " BUDGET ") -> Tensor");
  library.def("attend(" ATTENTION ") -> (Tensor, Tensor, Tensor)");
  library.def("attend_backward(Tensor grad_out, Tensor out, Tensor log_sums, Tensor peaks, " ATTENTION
              ") -> (Tensor, Tensor, Tensor)");
  library.def("attention(" QKV ", Tensor? mask, " BUDGET ", " OPTIONS ") -> Tensor");
  library.def("index_max(Tensor values, Tensor indices, SymInt query_blocks, SymInt key_blocks) -> (Tensor, Tensor)");
  library.def("mm_to_sparse(Tensor queries, Tensor keys, Tensor indices) -> Tensor");
  library.def("sparse_dense_mm(Tensor sparse, Tensor indices, Tensor dense, SymInt query_blocks) -> Tensor");
  library.def("reduce_sum(Tensor sparse, Tensor indices, SymInt query_blocks, SymInt key_blocks) -> Tensor");
  library.def("scatter(Tensor dense, Tensor indices, SymInt key_blocks) -> Tensor");
}

HK_LIBRARY_IMPL(TORCH_EXTENSION_NAME, HK_DISPATCH_KEY, library) {
  namespace ops = hk::mra::ops;
  library.impl("summarize", TORCH_BOX(&ops::summarize));
  library.impl("select", TORCH_BOX(&ops::select));
  library.impl("attend", TORCH_BOX(&ops::attend));
  library.impl("attend_backward", TORCH_BOX(&ops::attend_backward));
  library.impl("attention", TORCH_BOX(&ops::attention));
  library.impl("index_max", TORCH_BOX(&ops::index_max));
  library.impl("mm_to_sparse", TORCH_BOX(&ops::mm_to_sparse));
  library.impl("sparse_dense_mm", TORCH_BOX(&ops::sparse_dense_mm));
  library.impl("reduce_sum", TORCH_BOX(&ops::reduce_sum));
  library.impl("scatter", TORCH_BOX(&ops::scatter));
}
