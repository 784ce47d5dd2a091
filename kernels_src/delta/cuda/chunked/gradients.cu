// The gradients of q, k, g and beta, from the sweeps' traces. A block takes one chunk of one key head, and goes through
// its value heads' tiles. One team makes q's gradient and the other k's, mostly in the same way: a query reads the
// state for y, and a key reads it for the residual.
//
// g's gradient at a token is the sum of all terms whose decay spans that token. Terms that don't decay are never added
// and taken off again, since they would drown the others where the decay is strong.
#include "operands.cuh"

namespace hk::delta::chunked {
namespace {

constexpr int kTeams = 2, kMostStages = 2;

struct Stage {
  Tile<kKeys> states[kTeams];        // the state at the chunk's start, and its gradient at the end
  Tile<kValues> grad_reads[kTeams];  // the gradients of y, and of beta * residuals
  Tile<kValues> residuals;
  Factors factors;
};

// A head's terms for g, by the token at which their decay ends or starts.
struct DecayTerms {
  float ending[kTeams][kChunkLength], starting[kTeams][kWarps][kChunkLength];
  float lasting[kChunkLength];  // from a token to the chunk's end
  float whole[kWarps];          // from its start to its end
};

// The stages follow.
struct Shared {
  Tile<kKeys> vectors[kTeams];  // q and k
  DecayTerms terms;
};

static_assert(sizeof(Shared) + sizeof(Stage) <= kLeastSharedBytes);

struct Job {
  Rule rule;
  Backward call;
  Traced traced;
  int stages;
};

__device__ __forceinline__ int own_team() { return __shfl_sync(kAllLanes, threadIdx.y, 0); }

// A team's sums.
class Team {
 public:
  __device__ __forceinline__ Team(const Rule& rule, Shared& shared) : rule_(rule), shared_(shared) {}

  __device__ __forceinline__ void add_tile(const Stage& stage) {
    const Factors& factors = stage.factors;
    auto grad_reads = SquareOperand::read(stage.grad_reads[team_]);
    const auto through_state = by_row(grad_reads, [&](int row) {
      return is_keys() ? -factors.beta[row] * factors.reads[row] : factors.queries[row];
    });
    start<Major::kDepth>(pairs_, grad_reads, stage.residuals);
    start<Major::kWidth>(grad_, through_state, stage.states[0]);
    finish(pairs_, grad_);
    take_growth(ending_);
    if (!is_keys()) return add_whole(stage);

    auto residuals = SquareOperand::read(stage.residuals);
    const RowDots dots(grad_reads, residuals);
    repeat<2>([&](int half) { grad_beta_[half] += dots.dots[half][half]; });
    const auto written = by_row(residuals, [&](int row) { return factors.beta[row] * factors.writes[row]; });
    start<Major::kWidth>(grad_, written, stage.states[1]);
    finish(grad_);
    take_growth(lasting_);
  }

  // After a head's last tile. Leaves its terms for g in shared memory. grad_beta points to the chunk's first.
  __device__ __forceinline__ void finish_head(const Factors& factors, float* grad_beta, int count) {
    Square dots;
    start_from_tiles<T>(dots, shared_.vectors[team_], shared_.vectors[1]);
    finish(dots);
    const ByColumn log2_decay(factors.log2_decay), beta(factors.beta), k_norm(factors.k_norm);
    float starting[2][8] = {};
    pairs_.for_each([&](float& pair, int half, int i) {
      const int row = Square::row(half), col = Square::col(i);
      const float by_row = is_keys() ? -factors.beta[row] * factors.k_norm[row] : rule_.scale * factors.q_norm[row];
      const float factor = by_row * fast_exp2(factors.log2_decay[row] - log2_decay[i]) * (beta[i] * k_norm[i]);
      const float grad = col < row + !is_keys() ? pair * factor : 0, term = col < row ? grad * dots.at(half, i) : 0;
      grad_dots_.at(half, i) += grad;
      ending_[half] += term, starting[i / 8][i % 8] += term;
      pair = 0;
    });

    DecayTerms& terms = shared_.terms;
    repeat<2>([&](int half) {
      const int row = Square::row(half), col = Square::col(8 * half + own_lane() / kLanesPerRow);
      terms.starting[team_][warp_in_group()][col] = scattered_sum<kLanesPerRow>(starting[half]);
      const float ending = take_sum(ending_[half]), lasting = take_sum(lasting_[half]),
                  beta = take_sum(grad_beta_[half]);
      if (lane_col() != 0) return;
      terms.ending[team_][row] = ending;
      if (is_keys()) terms.lasting[row] = lasting;
      if (is_keys() && row < count) grad_beta[int64_t(row) * rule_.heads] = beta;
    });
    const float whole = warp_sum(whole_) * factors.whole_decay[0];
    if (!is_keys() && own_lane() == 0) terms.whole[warp_in_group()] = whole;
    whole_ = 0;
  }

  // After the last head, whose stage is free but for its factors.
  __device__ __forceinline__ void finish_chunk(Stage& stage, T* first, int count) {
    const auto grad_dots = SquareOperand::rounded(grad_dots_);
    grad_dots.write(stage.grad_reads[team_]);
    start<Major::kWidth>(grad_, grad_dots, shared_.vectors[1]);
    finish(grad_);
    __syncthreads();
    if (is_keys()) {
      repeat<kTeams>([&](int team) {
        start<Major::kWidth>(grad_, SquareOperand::read<Major::kWidth>(stage.grad_reads[team]), shared_.vectors[team]);
        finish(grad_);
      });
    }
    if (rule_.normalize_qk) {
      auto vectors = own_vectors();
      float along[2] = {};
      grad_.for_each([&](float& value, int half, int i) { along[half] += value * vectors.at(half, i); });
      repeat<2>([&](int half) {
        const float norm = (is_keys() ? stage.factors.k_norm : stage.factors.q_norm)[Square::row(half)];
        along[half] = warp_sum<kLanesPerRow>(along[half]) * norm * norm;
      });
      grad_.for_each([&](float& value, int half, int i) { value -= along[half] * vectors.at(half, i); });
    }
    store_rows(Operand<T, kKeys>::rounded(grad_), stage.states[team_], first, rule_.key_heads * rule_.key_width, count,
               rule_.key_width);
  }

 private:
  __device__ __forceinline__ bool is_keys() const { return team_ == 1; }
  __device__ __forceinline__ Operand<T, kKeys> own_vectors() const {
    return Operand<T, kKeys>::read(shared_.vectors[team_]);
  }

  template <class Factor>
  static __device__ __forceinline__ SquareOperand by_row(SquareOperand& operand, Factor factor) {
    const float factors[2] = {factor(Square::row(0)), factor(Square::row(1))};
    return operand_of<kValues>([&](int half, int i) { return operand.at(half, i) * factors[half]; });
  }

  static __device__ __forceinline__ float take_sum(float& share) {
    const float sum = warp_sum<kLanesPerRow>(share);
    share = 0;
    return sum;
  }

  // A product's term for g is its dot with the rows' own vectors: how much that of the whole gradient has grown.
  __device__ __forceinline__ void take_growth(float (&terms)[2]) {
    auto vectors = own_vectors();
    float dots[2][2] = {};
    grad_.for_each([&](float& value, int half, int i) { dots[half][i % 2] += value * vectors.at(half, i); });
    repeat<2>([&](int half) {
      const float dot = dots[half][0] + dots[half][1];
      terms[half] += dot - along_[half];
      along_[half] = dot;
    });
  }

  __device__ __forceinline__ void add_whole(const Stage& stage) {
#pragma unroll 2
    for (int offset = 16 * threadIdx.x; offset < sizeof(Tile<kKeys>); offset += 16 * kThreads) {
      whole_ += dot(widen<T>(load_shared(stage.states[0].address() + offset)),
                    widen<T>(load_shared(stage.states[1].address() + offset)));
    }
  }

  const Rule& rule_;
  Shared& shared_;
  const int team_ = own_team();
  Sums<kKeys> grad_;  // of q or k, as if their norms were constants
  Square pairs_;      // grad_reads . residuals, for this head
  Square grad_dots_;  // of q . k or k . k
  float along_[2] = {}, ending_[2] = {}, lasting_[2] = {}, grad_beta_[2] = {}, whole_ = 0;  // a thread's shares
};

// For one warp. g and grad_g point to the chunk's first.
__device__ __forceinline__ void sum_decay_terms(const DecayTerms& terms, const float* g, float* grad_g, int stride,
                                                int count) {
  const int lane = own_lane();
  const auto net = [&](int token) {
    float sum = terms.ending[0][token] + terms.ending[1][token];
    repeat<kTeams * kWarps>([&](int i) { sum -= terms.starting[i / kWarps][i % kWarps][token]; });
    return sum;
  };
  const float2 later = running_sums({net(kChunkLength - 1 - 2 * lane), net(kChunkLength - 2 - 2 * lane)});
  const float whole = terms.whole[0] + terms.whole[1] + terms.whole[2] + terms.whole[3];
  const float2 earlier = running_sums({lane == 0 ? whole : terms.lasting[2 * lane - 1], terms.lasting[2 * lane]});
  const float grads[2] = {earlier.x + __shfl_sync(kAllLanes, later.y, kWarpSize - 1 - lane),
                          earlier.y + __shfl_sync(kAllLanes, later.x, kWarpSize - 1 - lane)};
  repeat<2>([&](int i) {
    const int64_t at = int64_t(2 * lane + i) * stride;
    if (2 * lane + i < count) grad_g[at] = clears_state(g[at]) ? 0 : grads[i];
  });
}

__global__ void __launch_bounds__(kTeams* kThreads) chunk_gradients(const __grid_constant__ Job job) {
  extern __shared__ __align__(1024) char shared_memory[];
  Shared& shared = *reinterpret_cast<Shared*>(shared_memory);
  Stage* ring = reinterpret_cast<Stage*>(&shared + 1);
  const Rule& rule = job.rule;
  const Gradients& grads = job.call.gradients;
  const int slot = blockIdx.x / rule.key_heads, key_head = blockIdx.x % rule.key_heads, team = own_team();
  const int tiles = value_tiles(rule), steps = rule.group() * tiles, first_head = key_head * rule.group();
  follow_previous_kernel();
  const Span chunk = chunk_in(rule, slot);
  if (count_of(chunk) <= 0) return;
  const int64_t first_token = rule.token_index(chunk.row, chunk.begin);

  const auto stage_of = [&](int step) -> Stage& { return ring[job.stages > 1 ? step % kMostStages : 0]; };
  const auto fetch = [&](int step) {
    if (step >= steps) return;
    Stage& stage = stage_of(step);
    const int64_t first = int64_t(slot) * rule.heads + first_head;
    const Trace& trace = job.traced.traces[team][first * tiles + step];
    copy_tile(stage.states[team], trace.state);
    copy_tile(team == 0 ? stage.residuals : stage.grad_reads[1], trace.tokens);
    if (team == 1) return copy_factors(stage.factors, job.traced.prepared[first + step / tiles].factors);
    copy_head(stage.grad_reads[0], job.call.grad_y, chunk, first_head + step / tiles, rule.value_width,
              step % tiles * kValues);
  };
  copy_head(shared.vectors[team], team == 0 ? rule.q : rule.k, chunk, key_head, rule.key_width);
  fetch(0);

  Team sums(rule, shared);
#pragma unroll 1
  for (int step = 0; step < steps; ++step) {
    wait_for_copies();
    share_tiles();
    if (job.stages > 1) fetch(step + 1);
    sums.add_tile(stage_of(step));
    const bool ends_head = (step + 1) % tiles == 0;
    const int64_t gate = first_token * rule.heads + first_head + step / tiles;
    if (ends_head) sums.finish_head(stage_of(step).factors, grads.beta + gate, count_of(chunk));
    if (ends_head || job.stages == 1) __syncthreads();
    if (job.stages == 1) fetch(step + 1);
    if (ends_head && team == 0 && warp_in_group() == 0) {
      sum_decay_terms(shared.terms, rule.g + gate, grads.g + gate, rule.heads, count_of(chunk));
    }
  }
  T* result = static_cast<T*>(team == 0 ? grads.q : grads.k);
  sums.finish_chunk(stage_of(steps - 1), result + (first_token * rule.key_heads + key_head) * rule.key_width,
                    count_of(chunk));
}

}  // namespace

void find_gradients(const Launcher& launch, const Rule& rule, const Backward& call, const Traced& traced) {
  const int stages = fitting_stages(launch, sizeof(Shared), sizeof(Stage), kMostStages);
  const Grid grid{.blocks = slot_count(rule) * rule.key_heads,
                  .threads = kThreads,
                  .shared_bytes = int(sizeof(Shared) + stages * sizeof(Stage)),
                  .teams = kTeams};
  launch(chunk_gradients, grid, Job{rule, call, traced, stages});
}

}  // namespace hk::delta::chunked
