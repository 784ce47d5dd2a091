#include "rms_norm.cuh"

namespace hk::rowwise {
namespace {

// A second operand, the residual or the gate, takes half of the registers.
template <Form kForm>
constexpr int kPacks = kForm == Form::kPlain ? kHeldPacks : kHeldPacks / 2;

template <class Pack, Form kForm, class T = typename Pack::Element>
__global__ void __launch_bounds__(kMaxThreads, 1)
    rms_norm_kernel(RmsNorm norm, Teams teams, unsigned width, Residual residual, T* out) {
  Team team(teams);
  const int64_t row = norm.groups == 1 ? team.row : team.row / norm.groups;
  const int first = (team.row - row * norm.groups) * width;
  const T* x = row_of<T>(norm.x, row) + first;
  const T* other = row_of<T>(kForm == Form::kAdded ? residual.rows : norm.gate, row) + first;
  T* sum = static_cast<T*>(residual.sum) + team.row * width;
  Walk<Pack, kPacks<kForm>> walk(team, row < norm.rows.count ? width : 0);
  Pack held[kPacks<kForm>], others[kPacks<kForm>];
  out += team.row * width;
  if (blockIdx.x == 0 && norm.gains.weight) {  // a single token would wait for it after the row
    walk.for_each_pack([&](int, int column) {
      prefetch(static_cast<const char*>(norm.gains.weight) + column * (norm.gains.dtype == Dtype::kFloat32 ? 4 : 2));
    });
  }
  follow_previous_kernel();

  const auto value = [&](int k, int i) {
    return kForm == Form::kGatedBefore ? held[k][i] * opening(norm, others[k][i]).value : held[k][i];
  };
  float squares = 0;
  do {
    walk.load(held, x);
    if (kForm != Form::kPlain) walk.load(others, other);
    if (kForm == Form::kAdded) {
      walk.for_each_pack([&](int k, int column) {
        held[k] = Pack::of([&](int i) { return fmaf(held[k][i], residual.scale, others[k][i]); });
        held[k].put(at(sum, column));
      });
    }
    float batch = 0;
    walk.for_each_element([&](int k, int i) { batch = fmaf(value(k, i), value(k, i), batch); });
    squares += batch;
  } while (walk.forward());
  const float scale = rsqrtf(__fdividef(team.sum(squares), width) + norm.eps);

  while (true) {
    walk.for_each_pack([&](int k, int column) {
      const Widened<Pack> gains = gains_at<Pack>(norm.gains, first + column);
      Pack::store(at(out, column), [&](int i) {
        const float normed = value(k, i) * scale * gains[i];
        return kForm == Form::kGatedAfter ? normed * opening(norm, others[k][i]).value : normed;
      });
    });
    if (!walk.back()) break;
    walk.load(held, kForm == Form::kAdded ? sum : x);
    if (kForm == Form::kGatedBefore || kForm == Form::kGatedAfter) walk.load(others, other);
  }
}

}  // namespace

void rms_norm(Context& context, const RmsNorm& norm, const Residual& residual, void* out) {
  const Launcher launch(context);
  const Rows groups{norm.rows.dtype, norm.rows.count * norm.groups, norm.rows.width / norm.groups};
  const Form form = residual.sum ? Form::kAdded : form_of(norm);
  const bool aligned = are_aligned(groups.dtype, groups.width, {norm.x, norm.gate, residual.rows});
  with_pack(groups.dtype, aligned, [&]<class Pack>(Pack) {
    const auto kernel = form == Form::kPlain         ? rms_norm_kernel<Pack, Form::kPlain>
                        : form == Form::kAdded       ? rms_norm_kernel<Pack, Form::kAdded>
                        : form == Form::kGatedBefore ? rms_norm_kernel<Pack, Form::kGatedBefore>
                                                     : rms_norm_kernel<Pack, Form::kGatedAfter>;
    const int most = form == Form::kPlain ? kPacks<Form::kPlain> : kPacks<Form::kAdded>;
    const Teams teams(team_size(groups.width / Pack::kSize, most));
    launch(kernel, teams.one_for_each(groups), norm, teams, unsigned(groups.width), residual,
           static_cast<typename Pack::Element*>(out));
  });
}

}  // namespace hk::rowwise
