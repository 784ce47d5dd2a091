// How both backends prepare the low-rank term of a projection. Each implements the three functions declared first.
#pragma once

#include "moe.h"

namespace hk::moe {

// Copies, and converts. Where `to` is larger, it gets zeros.
void restride(Context& context, const Array& from, const Array& to);

// low[row] = scale * a[expert] @ input[row or its token], and zeros in the padding. `a` is not transposed.
void shrink(Context& context, const Matrix& input, bool gathers, const Weights& a, float scale, const Routing& routing,
            const Matrix& low);

// factor_grad for a dense `out`.
void dense_factor_grad(Context& context, const Matrix& low, const Scores& scores, const Matrix& wide, bool gathers,
                       const Routing& routing, const Array& out);

// The second step of a low-rank term, which makes the weight's product deeper.
struct Expansion {
  Matrix low;  // has no columns if there is no such term
  Weights b;   // [experts, out, rank], transposed if the weight is
};

// Fills the low rows.
Expansion expansion_of(Context& context, const Matrix& input, bool gathers, const Weights& weights,
                       const Routing& routing);

}  // namespace hk::moe
