#include "team.cuh"

namespace hk::rowwise {
namespace {

// Cuts a row into a body of aligned vectors and the elements before and after it, which threads take one each.
template <class T>
struct Cut {
  static constexpr int kSize = Vector<T>::kSize;

  int64_t body;  // its offset in the tensor
  int body_width;
  int edge;  // relative to the body
  bool has_edge;

  __device__ __forceinline__ Cut(const Rows& rows, const Team& team) {
    const int64_t start = team.row * unsigned(rows.width);
    const int width = team.row < rows.count ? rows.width : 0, lane = team.lane;
    const int head = min(int(-start & (kSize - 1)), width);
    body = start + head;
    body_width = (width - head) & -kSize;
    edge = lane - head + (lane < head ? 0 : body_width);
    has_edge = lane < width - body_width;
  }

  static Teams teams(const Rows& rows, int per_thread) {
    return Teams(std::max(team_size(rows.width / kSize, per_thread), rows.width % kSize ? 2 * kSize : 1));
  }
};

// Subtracting first keeps the difference exact for large logits, and finite for masks of the lowest float.
__device__ __forceinline__ float exp_below(float x, float peak) { return fast_exp2((x - peak) * kLog2E); }

// A thread sums against its own running peak, which starts finite so that -inf weighs nothing. A row of only -inf
// comes to 0 * inf, and NaN or +inf make the sum NaN: all three give NaN throughout, as in torch.
template <class T>
__global__ void __launch_bounds__(kMaxThreads) softmax_kernel(Rows rows, Teams teams, const T* x, T* out) {
  Team team(teams);
  const Cut<T> cut(rows, team);
  Walk<Vector<T>, kHeldPacks> walk(team, cut.body_width);
  Vector<T> held[kHeldPacks];
  x += cut.body, out += cut.body;
  follow_previous_kernel();

  const T edge = cut.has_edge ? x[cut.edge] : T(-INFINITY);
  float own_peak = -FLT_MAX, sum = 0;
  do {
    walk.load(held, x);
    float peak = own_peak, batch_sum = 0;
    walk.for_each_element([&](int k, int i) { peak = fmaxf(peak, held[k][i]); });
    walk.for_each_element([&](int k, int i) { batch_sum += exp_below(held[k][i], peak); });
    sum = fmaf(sum, exp_below(own_peak, peak), batch_sum);
    own_peak = peak;
  } while (walk.forward());

  const float peak = team.max(fmaxf(own_peak, float(edge))), edge_weight = exp_below(float(edge), peak);
  const float scale = __fdividef(1, team.sum(fmaf(sum, exp_below(own_peak, peak), edge_weight)));
  if (cut.has_edge) out[cut.edge] = T(edge_weight * scale);
  while (true) {
    walk.for_each_pack([&](int k, int column) {
      Vector<T>::store(at(out, column), [&](int i) { return exp_below(held[k][i], peak) * scale; });
    });
    if (!walk.back()) break;
    walk.load(held, x);
  }
}

// So many vectors fit a thread's registers in fp32, with this many small blocks on a multiprocessor.
constexpr int kShortPacks = 6, kShortBlocks = 7;

// The same for aligned rows of one such batch. It keeps the exponentials instead of computing them twice.
template <class T>
__global__ void __launch_bounds__(kSmallBlock, kShortBlocks)
    short_softmax_kernel(Rows rows, Teams teams, const T* x, T* out) {
  Team team(teams);
  const Walk<Vector<T>, kShortPacks> walk(team, team.row < rows.count ? rows.width : 0);
  const int64_t start = team.row * unsigned(rows.width);
  Vector<T> held[kShortPacks];
  follow_previous_kernel();

  walk.load(held, x + start);
  float weights[kShortPacks][Vector<T>::kSize], peak = -FLT_MAX, sum = 0;
  walk.for_each_element([&](int k, int i) { peak = fmaxf(peak, weights[k][i] = held[k][i]); });
  peak = team.max(peak);
  walk.for_each_element([&](int k, int i) { sum += weights[k][i] = exp_below(weights[k][i], peak); });
  const float scale = __fdividef(1, team.sum(sum));
  walk.for_each_pack([&](int k, int column) {
    Vector<T>::store(at(out + start, column), [&](int i) { return weights[k][i] * scale; });
  });
}

// grad_x = out * (grad_out - sum(grad_out * out))
template <class T>
__global__ void __launch_bounds__(kMaxThreads)
    softmax_backward_kernel(Rows rows, Teams teams, const T* grad_out, const T* out, T* grad_x) {
  Team team(teams);
  const Cut<T> cut(rows, team);
  Walk<Vector<T>, kHeldPacks / 2> walk(team, cut.body_width);
  Vector<T> grads[kHeldPacks / 2], weights[kHeldPacks / 2];
  grad_out += cut.body, out += cut.body, grad_x += cut.body;
  follow_previous_kernel();

  const T edge_grad = cut.has_edge ? grad_out[cut.edge] : T(0.f), edge_weight = cut.has_edge ? out[cut.edge] : T(0.f);
  float sum = 0;
  do {
    walk.load(grads, grad_out);
    walk.load(weights, out);
    float batch_sum = 0;
    walk.for_each_element([&](int k, int i) { batch_sum = fmaf(grads[k][i], weights[k][i], batch_sum); });
    sum += batch_sum;
  } while (walk.forward());

  const float mean = team.sum(fmaf(float(edge_grad), float(edge_weight), sum));
  if (cut.has_edge) grad_x[cut.edge] = T(float(edge_weight) * (float(edge_grad) - mean));
  while (true) {
    walk.for_each_pack([&](int k, int column) {
      Vector<T>::store(at(grad_x, column), [&](int i) { return weights[k][i] * (grads[k][i] - mean); });
    });
    if (!walk.back()) break;
    walk.load(grads, grad_out);
    walk.load(weights, out);
  }
}

}  // namespace

void softmax(Context& context, const Rows& rows, const void* x, void* out) {
  const Launcher launch(context);
  with_type(rows.dtype, [&]<class T>(T) {
    const Teams teams = Cut<T>::teams(rows, kHeldPacks);
    const bool is_short = rows.width % Vector<T>::kSize == 0 && teams.threads <= kSmallBlock &&
                          rows.width <= teams.threads * kShortPacks * Vector<T>::kSize;
    launch(is_short ? short_softmax_kernel<T> : softmax_kernel<T>, teams.one_for_each(rows), rows, teams,
           static_cast<const T*>(x), static_cast<T*>(out));
  });
}

void softmax_backward(Context& context, const Rows& rows, const void* grad_out, const void* out, void* grad_x) {
  const Launcher launch(context);
  with_type(rows.dtype, [&]<class T>(T) {
    const Teams teams = Cut<T>::teams(rows, kHeldPacks / 2);
    launch(softmax_backward_kernel<T>, teams.one_for_each(rows), rows, teams, static_cast<const T*>(grad_out),
           static_cast<const T*>(out), static_cast<T*>(grad_x));
  });
}

}  // namespace hk::rowwise
