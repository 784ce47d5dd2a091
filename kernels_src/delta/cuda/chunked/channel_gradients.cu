// What gradients.cu does, for a decay in each channel. A block takes 64 channels of one chunk of one key head.
#include "channels.cuh"
#include "cuda/vectors.cuh"

namespace hk::delta::chunked {
namespace {

using ChannelTile = Tile<kChannels>;

struct Shared {
  ChannelTile q, k;
  union {
    struct {
      ChannelTile state, grad_state, grad_y, grad_updates, residuals;
    } traced;
    struct {
      ChannelTile grad_scores, grad_overlaps, q, k;  // the last two for a level
    } pairs;
  };
  ChannelDecays decays;  // in the end, the terms for g whose decay ends at a token, less those that start there
  FloatSquare lasting;   // the terms whose decay lasts from a token to the chunk's end
  float whole[kWarps][kChannels];
  Factors factors;
};

static_assert(sizeof(Shared) <= kLeastSharedBytes);

struct Job {
  Rule rule;
  Backward call;
  Traced traced;
  KeyVectors grads;  // before the norms
};

class Block {
 public:
  __device__ __forceinline__ Block(const Job& job, Shared& shared, const Span& chunk, int slot, int first_channel)
      : job_(job), rule_(job.rule), shared_(shared), chunk_(chunk), slot_(slot), first_channel_(first_channel) {}

  __device__ __forceinline__ void run_head(int head) {
    shared_.decays.load(rule_, chunk_, head, first_channel_);
    add_states(head);
#pragma unroll 1
    for (int reach = kMostReach; reach >= 0; reach = next_reach(reach)) add_level(reach);
    store_vectors(head);
    __syncthreads();
    write_square(shared_.decays.log2, ending_);
    __syncthreads();
    store_grad_g(head);
  }

 private:
  __device__ __forceinline__ Normalised q() const { return {shared_.q, shared_.factors.q_norm, rule_.scale}; }
  __device__ __forceinline__ Normalised k() const { return {shared_.k, shared_.factors.k_norm}; }
  __device__ __forceinline__ int64_t token(int place) const {
    return rule_.token_index(chunk_.row, chunk_.begin + place);
  }

  __device__ __forceinline__ void fetch(int head, int tile) {
    const int64_t index = int64_t(slot_) * rule_.heads + head;
    const Trace &forward = job_.traced.traces[0][index * value_tiles(rule_) + tile],
                &backward = job_.traced.traces[1][index * value_tiles(rule_) + tile];
    copy_tile(shared_.traced.state, forward.state + first_channel_, kKeys);
    copy_tile(shared_.traced.grad_state, backward.state + first_channel_, kKeys);
    copy_tile(shared_.traced.residuals, forward.tokens);
    copy_tile(shared_.traced.grad_updates, backward.tokens);
    copy_head(shared_.traced.grad_y, job_.call.grad_y, chunk_, head, rule_.value_width, tile * kValues);
    if (tile == 0) copy_factors(shared_.factors, job_.traced.prepared[index].factors);
    wait_for_copies();
    share_tiles();
  }

  // Starts the sums with what passes through the state, and leaves the gradients of the pairs in shared memory.
  __device__ __forceinline__ void add_states(int head) {
    Square queried, read, written, grad_scores, grad_overlaps;
    float grad_beta[2] = {};
    float2 whole{};
#pragma unroll 1
    for (int tile = 0; tile < value_tiles(rule_); ++tile) {
      fetch(head, tile);
      const auto& [state, grad_state, y_tile, update_tile, residual_tile] = shared_.traced;
      const auto grad_y = SquareOperand::read(y_tile), grad_updates = SquareOperand::read(update_tile);
      const auto residuals = SquareOperand::read(residual_tile);
      const RowDots dots(grad_updates, residuals);
      repeat<2>([&](int half) { grad_beta[half] += dots.dots[half][half]; });
      finish(queried, read, written, grad_scores, grad_overlaps);
      start<Major::kWidth>(queried, grad_y, state);
      start<Major::kWidth>(read, grad_updates, state);
      start<Major::kWidth>(written, residuals, grad_state);
      start<Major::kDepth>(grad_scores, grad_y, residual_tile);
      start<Major::kDepth>(grad_overlaps, grad_updates, residual_tile);
      finish(queried, read, written, grad_scores, grad_overlaps);
#pragma unroll 4
      for (int row = warp_in_group(); row < kValues; row += kWarps) {
        const float2 a = unpack<T>(shared_.traced.state.at<uint32_t>(row, 2 * own_lane()));
        const float2 b = unpack<T>(shared_.traced.grad_state.at<uint32_t>(row, 2 * own_lane()));
        whole.x += a.x * b.x, whole.y += a.y * b.y;
      }
      __syncthreads();
    }
    repeat<2>([&](int i) {
      const int channel = 2 * own_lane() + i, row = Square::row(i);
      shared_.whole[warp_in_group()][channel] = (i ? whole.y : whole.x) * shared_.decays.whole(channel);
      const float sum = warp_sum<kLanesPerRow>(grad_beta[i]);
      if (first_channel_ == 0 && lane_col() == 0 && row < count_of(chunk_))
        job_.call.gradients.beta[token(row) * rule_.heads + head] = sum;
    });

    const float beta[2] = {shared_.factors.beta[Square::row(0)], shared_.factors.beta[Square::row(1)]};
    const ByColumn by_col(shared_.factors.beta);
    operand_of<kChunkLength>([&](int half, int i) {
      return Square::col(i) <= Square::row(half) ? grad_scores.at(half, i) * by_col[i] : 0;
    }).write(shared_.pairs.grad_scores);
    operand_of<kChunkLength>([&](int half, int i) {
      return Square::col(i) < Square::row(half) ? -beta[half] * grad_overlaps.at(half, i) * by_col[i] : 0;
    }).write(shared_.pairs.grad_overlaps);

    Square decays = shared_.decays.from_start();
    auto queries = q().times(decays), keys = k().times(decays);
    decays.for_each([&](float& decay, int half, int i) {
      const float grad_read = -beta[half] * read.at(half, i);
      grad_q_.at(half, i) = decay * queried.at(half, i), grad_k_.at(half, i) = decay * grad_read;
      ending_.at(half, i) = queries.at(half, i) * queried.at(half, i) + keys.at(half, i) * grad_read;
    });
    decays = shared_.decays.to_end();
    keys = k().times(decays);
    written.for_each([&](float& value, int half, int i) {
      value *= beta[half];
      grad_k_.at(half, i) += decays.at(half, i) * value;
      value *= keys.at(half, i);
    });
    write_square(shared_.lasting, written);
  }

  // A pair's term for g is taken with the same rounded factors at both its tokens, so that the two cancel outside it.
  __device__ __forceinline__ void add_level(int reach) {
    Square decays = shared_.decays.to_middle(reach);
    auto& pairs = shared_.pairs;
    __syncthreads();
    q().times(decays).write(pairs.q);
    k().times(decays).write(pairs.k);
    share_tiles();
    const auto in_level = [&](SquareOperand grads) {
      grads.for_each_pair([&](uint32_t& pair, int half, int i) {
        const auto is_in = [&](int at) { return is_in_level(Square::row(half), Square::col(at), reach); };
        pair &= (is_in(i) ? 0xffff : 0) | (is_in(i + 1) ? 0xffff0000 : 0);
      });
      return grads;
    };
    const auto add = [&](Square& grad, Square& sums, const ChannelTile& decayed) {
      auto vectors = SquareOperand::read(decayed);
      sums.for_each([&](float& sum, int half, int i) {
        const float sign = reach == 0 ? 0 : Square::row(half) & reach ? 1 : -1;
        grad.at(half, i) += decays.at(half, i) * sum;
        ending_.at(half, i) += sign * vectors.at(half, i) * sum;
      });
    };
    const auto multiply = [&](Square& sums, const SquareOperand& grads, const ChannelTile& decayed) {
      start<Major::kWidth>(sums, in_level(grads), decayed);
      finish(sums);
    };

    Square of_q;
    multiply(of_q, SquareOperand::read(pairs.grad_scores), pairs.k);
    add(grad_q_, of_q, pairs.q);
    Square of_k;
    multiply(of_k, SquareOperand::read<Major::kWidth>(pairs.grad_scores), pairs.q);
    auto both_ways = SquareOperand::read(pairs.grad_overlaps),
         upper = SquareOperand::read<Major::kWidth>(pairs.grad_overlaps);
    both_ways.for_each_pair([&](uint32_t& pair, int half, int i) { pair |= upper.pair(half, i); });
    multiply(of_k, both_ways, pairs.k);
    add(grad_k_, of_k, pairs.k);
  }

  // A thread adds to what it stored for the group's earlier heads.
  __device__ __forceinline__ void store_vectors(int head) {
    repeat<2>([&](int which) {
      Square& grad = which == 0 ? grad_q_ : grad_k_;
      grad.for_each([&](float& value, int half, int i) {
        const int row = Square::row(half), channel = first_channel_ + Square::col(i);
        if (i % 2 || row >= count_of(chunk_) || channel >= rule_.key_width) return;
        const int64_t at = (token(row) * rule_.key_heads + head / rule_.group()) * rule_.key_width + channel;
        float2& target = *reinterpret_cast<float2*>((which == 0 ? job_.grads.q : job_.grads.k) + at);
        const float2 before = head % rule_.group() ? target : float2{};
        target = {before.x + value, before.y + grad.at(half, i + 1)};
      });
    });
  }

  // Half of the threads sum the terms of earlier tokens, and the others those of later ones.
  __device__ __forceinline__ void store_grad_g(int head) {
    const int channel = threadIdx.x % kChannels;
    const bool is_earlier = threadIdx.x < kChannels;
    FloatSquare& terms = is_earlier ? shared_.lasting : shared_.decays.log2;
    float sum = 0;
    if (is_earlier) repeat<kWarps>([&](int warp) { sum += shared_.whole[warp][channel]; });
#pragma unroll 8
    for (int step = 0; step < kChunkLength; ++step) {
      float& term = terms[is_earlier ? step : kChunkLength - 1 - step][channel];
      const float next = sum + term;
      term = is_earlier ? sum : next, sum = next;
    }
    __syncthreads();
    if (first_channel_ + channel >= rule_.key_width) return;
    const float* __restrict__ g = rule_.g;
    float* __restrict__ grad_g = job_.call.gradients.g;
#pragma unroll 8
    for (int row = threadIdx.x / kChannels; row < count_of(chunk_); row += kThreads / kChannels) {
      const int64_t at = (token(row) * rule_.heads + head) * rule_.key_width + first_channel_ + channel;
      grad_g[at] = clears_state(__ldg(g + at)) ? 0 : shared_.lasting[row][channel] + shared_.decays.log2[row][channel];
    }
  }

  const Job& job_;
  const Rule& rule_;
  Shared& shared_;
  const Span chunk_;
  const int slot_, first_channel_;
  Square grad_q_, grad_k_, ending_;
};

__global__ void __launch_bounds__(kThreads, 2) channel_gradients(const __grid_constant__ Job job) {
  extern __shared__ __align__(1024) char shared_memory[];
  Shared& shared = *reinterpret_cast<Shared*>(shared_memory);
  const Rule& rule = job.rule;
  const int tiles = ceil_div(rule.key_width, kChannels), first_channel = blockIdx.x % tiles * kChannels;
  const int key_head = blockIdx.x / tiles % rule.key_heads, slot = blockIdx.x / tiles / rule.key_heads;
  follow_previous_kernel();
  const Span chunk = chunk_in(rule, slot);
  if (count_of(chunk) <= 0) return;
  copy_head(shared.q, rule.q, chunk, key_head, rule.key_width, first_channel);
  copy_head(shared.k, rule.k, chunk, key_head, rule.key_width, first_channel);
#pragma unroll 1
  for (int member = 0; member < rule.group(); ++member) {
    Block(job, shared, chunk, slot, first_channel).run_head(key_head * rule.group() + member);
  }
}

}  // namespace

void find_channel_gradients(const Launcher& launch, const Rule& rule, const Backward& call, const Traced& traced) {
  const KeyVectors grads = KeyVectors::scratch(launch, rule);
  const int64_t blocks = slot_count(rule) * rule.key_heads * ceil_div(rule.key_width, kChannels);
  launch(channel_gradients, {blocks, kThreads, sizeof(Shared)}, Job{rule, call, traced, grads});
  through_norms(launch, rule, grads, call.gradients);
}

}  // namespace hk::delta::chunked
