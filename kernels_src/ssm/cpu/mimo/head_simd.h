// What the scan and the step do for one head and token, before and after they visit the state.
#include "cpu/mimo/rows_simd.h"

// Calls body with the rank as a constant.
template <int kRank = 1, class Body>
HK_INLINE void with_rank(int64_t rank, const Body& body) {
  if constexpr (kRank == kMaxRank) {
    body(std::integral_constant<int, kRank>{});
  } else {
    rank == kRank ? body(std::integral_constant<int, kRank>{}) : with_rank<kRank + 1>(rank, body);
  }
}

// `views` is any struct with a View for each member of PerHead.
template <class Views>
void read_weights(const Weights& to, const Views& views, const Sizes& s, int64_t head) {
  const int64_t states = padded(s.states), width = padded(s.width);
  for (int64_t r = 0; r < s.rank; ++r) {
    read_row(to.b_bias + r * states, row_of(views.b_bias, 2, head, r), s.states);
    read_row(to.c_bias + r * states, row_of(views.c_bias, 2, head, r), s.states);
    read_row(to.w_x + r * width, row_of(views.w_x, 2, head, r), s.width, 1);
    read_row(to.w_z + r * width, row_of(views.w_z, 2, head, r), s.width, 1);
    read_row(to.w_o + r * width, row_of(views.w_o, 2, head, r), s.width, 1);
  }
  *to.skip = read_one(row_of(views.skip, 1, head));
  read_row(to.norm_w, row_of(views.norm_w, 1, head), s.width, 1);
}

// v_r = w_x_r * x
inline void project(float* v, const float* x, const Weights& weights, int64_t rank, int64_t width) {
  for (int64_t r = 0; r < rank; ++r) {
    for (int64_t p = 0; p < width; p += kLanes)
      store(v + r * width + p, load(weights.w_x + r * width + p) * load(x + p));
  }
}

// Takes the rows of b to k, and those of c to q, in place.
inline void bias_and_turn(const Block& block, int64_t token, int64_t rank, const Pairs& pairs) {
  add_row(block.k(token), block.weights.b_bias, block.k.token_stride);
  add_row(block.q(token), block.weights.c_bias, block.q.token_stride);
  for (int64_t r = 0; r < rank && pairs.angles > 0; ++r) {
    pairs.turn(block.k(token, r), block.cos(token), block.sin(token));
    pairs.turn(block.q(token, r), block.cos(token), block.sin(token));
  }
}

// What follows o. The norm is absent if norm_width is 0.
struct Output {
  int64_t rank, width, norm_width;
  bool gated;

  float norm_factor(const float* o) const {
    return norm_width ? 1 / std::sqrt(dot(o, o, width) / norm_width + kNormEpsilon) : 1;
  }

  void forward(float* y, const float* o, const float* z, const Weights& w) const {
    std::fill_n(y, width, 0.f);
    for (int64_t row = 0; row < rank * width; row += width) {
      const float factor = norm_factor(o + row);
      for (int64_t p = 0; p < width; p += kLanes) {
        Floats value = load(o + row + p) * factor * load(w.norm_w + p) * load(w.w_o + row + p);
        if (gated) {
          const Floats gate = load(w.w_z + row + p) * load(z + p);
          value *= gate * sigmoid(gate);
        }
        add_to(y + p, value);
      }
    }
  }

  // Replaces o by its gradient, sets grad_z, and adds to the gradients of the weights.
  void backward(float* o, float* grad_z, const Weights& grads, const float* grad_y, const float* z,
                const Weights& w) const {
    std::fill_n(grad_z, width, 0.f);
    for (int64_t row = 0; row < rank * width; row += width) {
      const float factor = norm_factor(o + row);
      const auto grad_of_normed = [&](int64_t p, Floats gate) {
        return load(grad_y + p) * load(w.w_o + row + p) * gate * load(w.norm_w + p);
      };
      Floats along = {};  // the part of the gradient that only stretches o, which the norm undoes
      for (int64_t p = 0; p < width; p += kLanes) {
        const Floats normed = load(o + row + p) * factor, scaled = normed * load(w.norm_w + p);
        const Floats incoming = load(grad_y + p), grad_gated = incoming * load(w.w_o + row + p);
        Floats gate = splat(1);
        if (gated) {
          const Floats input = load(w.w_z + row + p) * load(z + p), open = sigmoid(input);
          const Floats grad_input = grad_gated * scaled * open * (1 + input * (1 - open));
          gate = input * open;
          add_to(grad_z + p, grad_input * load(w.w_z + row + p));
          add_to(grads.w_z + row + p, grad_input * load(z + p));
        }
        add_to(grads.w_o + row + p, incoming * scaled * gate);
        if (norm_width) {
          add_to(grads.norm_w + p, grad_gated * gate * normed);
          along = fma(grad_of_normed(p, gate), normed, along);
        } else {
          store(o + row + p, grad_of_normed(p, gate));
        }
      }
      if (!norm_width) continue;
      const float stretch = sum(along) / norm_width * factor;
      for (int64_t p = 0; p < width; p += kLanes) {
        const Floats input = load(w.w_z + row + p) * load(z + p), gate = gated ? input * sigmoid(input) : splat(1);
        store(o + row + p, factor * (grad_of_normed(p, gate) - stretch * load(o + row + p)));
      }
    }
  }
};
