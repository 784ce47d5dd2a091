// The scan of mimo.h as sequences of launches. Nothing here waits for the device.
#include <algorithm>

#include "fp32/scan.h"
#include "state.cuh"
#include "sum_parts.h"

namespace hk::ssm {
namespace mimo {
namespace {

constexpr int kBlocksPerMultiprocessor = 2;
constexpr int kMostPieces = 32;     // each piece reads the states of all earlier ones
constexpr int kWindowBlocks = 256;  // which fill the GPU

// The backward pass keeps 45 KiB for each chunk and head of a window, so its pieces are short. But to start and end one
// takes as long as two or three chunks. So a scan of many windows has pieces of two spans, unless its heads alone make
// the windows large.
int piece_chunks_for(const Problem& problem) {
  const int64_t heads = problem.all_heads(), spans = heads * ceil_div(problem.chunks, kSpan);
  return heads <= kWindowBlocks && spans >= 8 * kWindowBlocks ? 2 * kSpan : kSpan;
}

Model model_of(const Scan& scan) {
  const Sizes& s = scan.sizes;
  const PerHead<const float>& given = scan.per_head;
  if (s.width != kWidth || s.states != kStates || given.norm_w) return Model::kAny;
  const bool is_mamba3 = s.angles == 32 && scan.z.data && given.b_bias && given.c_bias;
  if (is_mamba3 && s.rank == 4 && scan.pairing == Pairing::kSplit && given.w_x) return Model::kMimo;
  if (s.rank != 1 || given.w_x || given.w_z || given.w_o) return Model::kAny;
  if (is_mamba3 && scan.pairing == Pairing::kAdjacent) return Model::kSiso;
  return s.angles || scan.z.data || given.b_bias || given.c_bias ? Model::kAny : Model::kMamba2;
}

// What tells the maps of a scan's operands apart.
struct Extent {
  int cols = kWidth, ranks = 1, heads;
  int first_token = 0;
  int64_t tokens;
};

MappedRows mapped(const Launcher& launch, const Problem& p, const Rows& rows, const Extent& extent) {
  MappedRows result{rows, extent.first_token};
  if (!is_mapped(launch, p.model) || !rows.data) return result;
  const uint16_t* first = static_cast<const uint16_t*>(rows.data) + extent.first_token * rows.token_stride;
  result.map = sm90::tensor_map(first, {{extent.cols, 1, kSwizzleWidth},
                                        {extent.ranks, extent.ranks > 1 ? rows.rank_stride : extent.cols, extent.ranks},
                                        {extent.tokens, rows.token_stride, p.chunk_tokens()},
                                        {extent.heads, rows.head_stride},
                                        {p.batch, rows.batch_stride}});
  return result;
}

// For [batch, length, heads, width].
MappedRows mapped_values(const Launcher& launch, const Problem& p, const Rows& rows) {
  return mapped(launch, p, rows, {.heads = p.heads, .tokens = p.length});
}

MappedRows dense_values(const Launcher& launch, const Problem& p, void* data) {
  const int64_t token_stride = int64_t(p.heads) * p.width;
  return mapped_values(launch, p, {data, p.length * token_stride, token_stride, 0, p.width});
}

Problem problem_of(const Launcher& launch, const Scan& scan) {
  const Sizes& s = scan.sizes;
  const int rank_shift = s.rank == 1 ? 0 : s.rank == 2 ? 1 : s.rank <= 4 ? 2 : 3;
  const int64_t most_tokens = (INT_MAX - kRows * kSpan) >> rank_shift;
  HK_CHECK(s.length <= most_tokens, "expected at most ", most_tokens, " tokens, got ", s.length,
           "; scan them in parts");
  HK_CHECK(s.batch * s.heads <= INT_MAX / kMostPieces / kStates, "expected at most ", INT_MAX / kMostPieces / kStates,
           " heads in the whole batch, got ", s.batch * s.heads, "; split the batch");
  Problem problem{int(s.batch),
                  int(s.length),
                  int(s.heads),
                  int(s.groups),
                  int(s.rank),
                  int(s.width),
                  int(s.states),
                  int(s.angles),
                  rank_shift,
                  int(ceil_div(s.length << rank_shift, kRows)),
                  scan.pairing == Pairing::kAdjacent && s.angles > 0,
                  1.0f / scan.norm_width,
                  scan.per_token,
                  scan.per_head,
                  scan.phases,
                  model_of(scan)};
  const Extent vectors{.cols = kStates, .ranks = problem.rank, .heads = problem.groups, .tokens = s.length};
  problem.b = mapped(launch, problem, scan.b, vectors), problem.c = mapped(launch, problem, scan.c, vectors);
  problem.x = mapped_values(launch, problem, scan.x), problem.z = mapped_values(launch, problem, scan.z);
  return problem;
}

// Hands out the arrays of a call from one allocation, because each allocation takes microseconds.
class Arrays {
 public:
  // Calls plan(arrays) twice: to add up the sizes, and to place the arrays.
  template <class Plan>
  static void place(Context& context, Plan plan) {
    Arrays arrays;
    plan(arrays);
    if (arrays.next_ == 0) return;
    arrays.next_ = reinterpret_cast<uintptr_t>(context.scratch_bytes(arrays.next_));
    plan(arrays);
  }

  // Null for a count of 0.
  template <class T>
  void operator()(T*& array, int64_t count) {
    array = count ? reinterpret_cast<T*>(next_) : nullptr;
    next_ += round_up(count * sizeof(T), 256);
  }

 private:
  uintptr_t next_ = 0;
};

void plan_pieces(Arrays& arrays, const Problem& problem, Sweep& sweep, int pieces) {
  arrays(sweep.piece_states, (pieces - 1) * problem.all_heads() * problem.state_size());
  arrays(sweep.piece_decays, (pieces - 1) * problem.all_heads());
}

Sweep first_pass(Sweep sweep) {
  sweep.first_pass = true;
  sweep.chunk_states = nullptr;
  return sweep;
}

template <class T>
void scan_as(const Launcher& launch, const Problem& problem, const float* first, void* y, float* last,
             float* checkpoints) {
  // A first pass costs half of the sweep, so two pieces are not worth it.
  int pieces = std::min<int64_t>(
      {kBlocksPerMultiprocessor * launch.multiprocessors / problem.all_heads(), problem.chunks / 4, kMostPieces});
  if (pieces < 3) pieces = 1;
  Sweep sweep{.window = {0, problem.chunks},
              .piece_chunks = ceil_div(problem.chunks, pieces),
              .origin = first,
              .origin_head_stride = problem.state_size(),
              .end = last,
              .checkpoints = checkpoints};
  sweep.pieces = ceil_div(problem.chunks, sweep.piece_chunks);
  Arrays::place(launch.context, [&](Arrays& arrays) { plan_pieces(arrays, problem, sweep, sweep.pieces); });
  if (sweep.pieces > 1) Sweeps<T>::states(launch, problem, first_pass(sweep));
  Sweeps<T>::outputs(launch, problem, sweep, dense_values(launch, problem, y));
}

// Goes through windows of time from the last to the first, so that only one window's states are ever stored.
template <class T>
class Backward {
 public:
  Backward(const Launcher& launch, const Problem& problem, const Rows& grad_y, const ScanGrads& grads)
      : launch_(launch),
        problem_(problem),
        grads_(grads),
        piece_chunks_(piece_chunks_for(problem)),
        pieces_(ceil_div(problem.chunks, piece_chunks_)),
        window_pieces_(std::clamp<int64_t>(kWindowBlocks / problem.all_heads(), 1, std::min(pieces_, kMostPieces))),
        gated_(problem.z.data || problem.per_head.w_o || problem.per_head.norm_w) {
    gate_ = {.grad_y = mapped_values(launch, problem, grad_y), .z = dense_values(launch, problem, grads.z)};
    values_ = {.x = dense_values(launch, problem, grads.x)};
    const int64_t chunks = int64_t(problem.batch) * problem.groups * window_chunks();
    pairs_.splits = std::clamp<int64_t>(launch.multiprocessors / chunks, 1, problem.heads / problem.groups);
    Arrays::place(launch.context, [this](Arrays& arrays) { plan(arrays); });
  }

  void run(Dtype dtype, const float* checkpoints, const float* grad_last) {
    const float* carried = grad_last;
    for (int number = ceil_div(pieces_, window_pieces_) - 1; number >= 0; --number) {
      const int first = number * window_pieces_ * piece_chunks_;
      pairs_.window = {first, std::min(window_chunks(), problem_.chunks - first)};
      pairs_.grad_o = reverse_.grad_o = gated_ ? window_grad_o() : gate_.grad_y;
      replay(checkpoints);
      float* before = number == 0 ? grads_.first : carries_[number % 2];
      reverse(carried, before);
      carried = before;
      pair_grads(launch_, problem_, dtype, pairs_);
      finish_window(launch_, problem_, dtype, pairs_, grads_);
    }
    const PerHead<float>& out = grads_.per_head;
    const int64_t all = problem_.heads * problem_.rank * problem_.width;
    add_shares(values_.w_x, out.w_x, all);
    add_shares(gate_.w_z, out.w_z, all);
    add_shares(gate_.w_o, out.w_o, all);
    add_shares(gate_.norm_w, out.norm_w, problem_.heads * problem_.width);
    if (out.skip) add_parts(values_.skip, skip_size(), out.skip, problem_.heads);
  }

 private:
  int window_chunks() const { return std::min(window_pieces_ * piece_chunks_, problem_.chunks); }
  int64_t window_tokens() const { return window_chunks() * problem_.chunk_tokens(); }
  int64_t shares_size() const { return problem_.all_heads() * pieces_ * problem_.rank * problem_.width; }
  int64_t skip_size() const { return problem_.all_heads() * pieces_ * kWarps; }

  void plan(Arrays& arrays) {
    const Problem& p = problem_;
    const int64_t all_tokens = p.all_heads() * window_tokens();
    arrays(states_, p.all_heads() * window_chunks());
    arrays(reverse_.chunk_states, p.all_heads() * window_chunks());
    pairs_.states = states_, pairs_.grad_states = reverse_.chunk_states;
    plan_pieces(arrays, p, reverse_, window_pieces_);
    for (float*& carry : carries_) arrays(carry, pieces_ > window_pieces_ ? p.all_heads() * p.state_size() : 0);
    arrays(grad_o_, gated_ ? p.all_heads() * window_chunks() * kRows * kWidth : 0);
    arrays(pairs_.chunks, p.all_heads() * window_chunks());
    values_.chunks = pairs_.chunks;
    for (const auto& [side, bias] :
         {std::pair{&pairs_.queries, p.per_head.c_bias}, {&pairs_.keys, p.per_head.b_bias}}) {
      arrays(side->vectors, p.batch * window_tokens() * pairs_.splits * p.rank * p.groups * p.states);
      arrays(side->bias, bias ? p.all_heads() * window_chunks() * p.rank * p.states : 0);
      arrays(side->phases, all_tokens * p.angles);
    }
    // The axes that a parameter lacks come first, where they count as more parts.
    const Shares by_rank{.rank_stride = p.width, .head_stride = p.rank * p.width};
    values_.w_x = gate_.w_z = gate_.w_o = by_rank;
    gate_.norm_w = {.rank_stride = p.heads * p.width, .head_stride = p.width};
    arrays(values_.w_x.data, p.per_head.w_x ? shares_size() : 0);
    arrays(values_.skip, p.per_head.skip ? skip_size() : 0);
    arrays(gate_.w_z.data, p.per_head.w_z ? shares_size() : 0);
    arrays(gate_.w_o.data, p.per_head.w_o ? shares_size() : 0);
    arrays(gate_.norm_w.data, p.per_head.norm_w ? shares_size() : 0);
  }

  // [all heads, window.count, kRows, kWidth], indexed by the tokens' numbers in the whole sequence.
  MappedRows window_grad_o() const {
    const int64_t chunk_stride = kRows * kWidth, head_stride = pairs_.window.count * chunk_stride;
    const int64_t skipped = pairs_.window.first * chunk_stride * sizeof(T);
    const Rows rows{reinterpret_cast<const void*>(reinterpret_cast<uintptr_t>(grad_o_) - skipped),
                    problem_.heads * head_stride, kWidth << problem_.rank_shift, kWidth, head_stride};
    const int first = pairs_.window.first * problem_.chunk_tokens();
    const int tokens = std::min(pairs_.window.count * problem_.chunk_tokens(), problem_.length - first);
    return mapped(launch_, problem_, rows,
                  {.ranks = problem_.rank, .heads = problem_.heads, .first_token = first, .tokens = tokens});
  }

  Sweep over_window(Sweep sweep) const {
    sweep.window = pairs_.window, sweep.grad_o = reverse_.grad_o;
    sweep.piece_chunks = piece_chunks_, sweep.pieces = ceil_div(pairs_.window.count, piece_chunks_);
    return sweep;
  }

  void replay(const float* checkpoints) const {
    const int64_t size = problem_.state_size();
    const Sweep sweep = over_window({.origin = checkpoints + pairs_.window.first / kSpan * size,
                                     .origin_head_stride = ceil_div(problem_.chunks, kSpan) * size,
                                     .origin_piece_stride = piece_chunks_ / kSpan * size,
                                     .chunk_states = states_});
    gated_ ? Sweeps<T>::gate_grads(launch_, problem_, sweep, gate_) : Sweeps<T>::states(launch_, problem_, sweep);
  }

  void reverse(const float* after, float* before) const {
    Sweep sweep = over_window(reverse_);
    sweep.origin = after, sweep.origin_head_stride = problem_.state_size(), sweep.end = before;
    if (sweep.pieces > 1) Sweeps<T>::grad_states(launch_, problem_, first_pass(sweep));
    Sweeps<T>::value_grads(launch_, problem_, sweep, values_);
  }

  void add_shares(const Shares& shares, float* out, int64_t size) const {
    if (out) add_parts(shares.data, shares_size(), out, size);
  }

  void add_parts(const float* parts, int64_t parts_size, float* out, int64_t size) const {
    sum_parts(launch_.context, {parts, parts_size / size, 1, size, size}, out, Dtype::kFloat32);
  }

  const Launcher& launch_;
  const Problem& problem_;
  const ScanGrads& grads_;
  const int piece_chunks_, pieces_, window_pieces_;
  const bool gated_;  // otherwise o's gradient is y's
  Sweep reverse_{};
  GateGrads gate_;
  ValueGrads values_;
  PairGrads pairs_{};
  RoundedState* states_;
  T* grad_o_;
  float* carries_[2];  // U's gradient between windows, which take turns
};

}  // namespace
}  // namespace mimo

static_assert(checkpoint_interval(1) == mimo::kSpan * mimo::kRows);

void scan(Context& context, const Scan& scan, const float* first, void* y, float* last, float* checkpoints) {
  if (scan.dtype == Dtype::kFloat32) return fp32::scan(context, scan, first, static_cast<float*>(y), last, checkpoints);
  const Launcher launch(context);
  with_half_type(scan.dtype, [&](auto type) {
    mimo::scan_as<decltype(type)>(launch, mimo::problem_of(launch, scan), first, y, last, checkpoints);
  });
}

void scan_backward(Context& context, const Scan& scan, const float* checkpoints, const Rows& grad_y,
                   const float* grad_last, const ScanGrads& grads) {
  if (scan.dtype == Dtype::kFloat32) return fp32::scan_backward(context, scan, checkpoints, grad_y, grad_last, grads);
  const Launcher launch(context);
  const mimo::Problem problem = mimo::problem_of(launch, scan);
  with_half_type(scan.dtype, [&](auto type) {
    mimo::Backward<decltype(type)>(launch, problem, grad_y, grads).run(scan.dtype, checkpoints, grad_last);
  });
}

}  // namespace hk::ssm
