// Which tiles a thread block's rows meet, at each resolution, and how much each pair of rows counts.
#pragma once

#include "tile.cuh"

namespace hk::mra {

// Whether a thread block's own rows are queries or keys.
enum class Side { kQueries, kKeys };

// Walks one tile ahead of the products: mask() and weigh() are about the tile before the last that next() gave.
// `selection` has one row for each of the own side's blocks.
template <Level kLevel, Side kSide>
class Partners;

// Which tile a thread block owns.
struct Place {
  int head, own;
  int number;          // counts over all heads
  uint32_t own_valid;  // the rows that hold data

  // Priors and attention sinks give the first blocks far more partners, so those of all heads start before any other.
  __device__ __forceinline__ Place(unsigned tiles, unsigned early) {
    const unsigned all_early = gridDim.x / tiles * early;
    const bool is_early = blockIdx.x < all_early;
    const unsigned index = is_early ? blockIdx.x : blockIdx.x - all_early, per_head = is_early ? early : tiles - early;
    head = index / per_head;
    own = index % per_head + (is_early ? 0 : early);
    number = head * tiles + own;
  }
};

// A tile is one block of positions, and meets the blocks that are selected.
template <Side kSide>
class Partners<Level::kFine, kSide> : public Place {
 public:
  static int tiles(const Layout& layout) { return layout.blocks; }

  __device__ __forceinline__ Partners(const Layout& layout, const uint32_t* selection)
      : Place(layout.blocks, layout.blocks < 64 ? 0 : 4),
        layout_(layout),
        tokens_(layout, head),
        row_(selection + int64_t(number) * layout.words) {
    own_valid = tokens_[own];
    read_words();
  }

  __device__ __forceinline__ uint32_t present() const { return Layout::bits_below(layout_.length, own); }
  __device__ __forceinline__ uint32_t valid_ahead() const { return valid_ahead_; }

  // The next tile, or -1.
  __device__ __forceinline__ int next() {
    valid_ = valid_ahead_;
    unsigned lanes;
    while ((lanes = __ballot_sync(kAllLanes, word_ != 0)) == 0) {
      first_word_ += kWarpSize;
      if (first_word_ >= layout_.words) return -1;
      read_words();
    }
    const int lane = __ffs(lanes) - 1,
              tile = (first_word_ + lane) * 32 + __ffs(__shfl_sync(kAllLanes, word_, lane)) - 1;
    if (own_lane() == lane) word_ &= word_ - 1;
    valid_ahead_ = tokens_[tile];
    return tile;
  }

  // A padded query has an infinite log_sum, and a padded key's gradient is dropped, so the keys' side needs no mask.
  __device__ __forceinline__ void mask(Logits& logits) const {
    if (kSide == Side::kKeys || valid_ == kAllLanes) return;
    logits.for_each([&](float& logit, int, int i) { logit = Logits::has_col(valid_, i) ? logit : -INFINITY; });
  }

  __device__ __forceinline__ void weigh(Logits&) const {}

 private:
  __device__ __forceinline__ void read_words() {
    const int word = first_word_ + own_lane();
    word_ = word < layout_.words ? row_[word] & Layout::bits_below(layout_.blocks, word) : 0;
  }

  const Layout& layout_;
  const TokenBits tokens_;
  const uint32_t* row_;
  int first_word_ = 0;
  uint32_t word_;  // this lane's blocks that are still to come
  uint32_t valid_, valid_ahead_ = 0;
};

// A tile is the means of 32 blocks, and meets all tiles. A pair counts by its key's tokens, unless it is selected.
template <Side kSide>
class Partners<Level::kCoarse, kSide> : public Place {
 public:
  static int tiles(const Layout& layout) { return layout.words; }

  __device__ __forceinline__ Partners(const Layout& layout, const uint32_t* selection)
      : Place(layout.words, 0),
        layout_(layout),
        tokens_(layout, head),
        selection_(selection),
        own_tokens_(lane_tokens(own)) {
    own_valid = Layout::bits_below(layout.blocks, own);
  }

  __device__ __forceinline__ uint32_t present() const { return own_valid; }
  __device__ __forceinline__ uint32_t valid_ahead() const { return Layout::bits_below(layout_.blocks, tile_ahead_); }

  __device__ __forceinline__ int next() {
    current_ = ahead_;
    if (++tile_ahead_ == layout_.words) return -1;
    ahead_.tokens = lane_tokens(tile_ahead_);
    for (int half : {0, 1}) {
      ahead_.selected[half] = owns(half) ? selection_[own_block(half) * layout_.words + tile_ahead_] : kAllLanes;
    }
    return tile_ahead_;
  }

  // The number, over all heads, of the block that one of the thread's two rows stands for.
  __device__ __forceinline__ int64_t own_block(int half) const {
    return int64_t(head) * layout_.blocks + own * 32 + Logits::row(half);
  }

  __device__ __forceinline__ bool owns(int half) const { return own_valid >> Logits::row(half) & 1; }

  // The tile's blocks that have tokens.
  __device__ __forceinline__ uint32_t filled() const { return __ballot_sync(kAllLanes, current_.tokens != 0); }

  __device__ __forceinline__ void mask(Logits& logits) const {
    const uint32_t others = filled();
    logits.for_each([&](float& logit, int half, int i) {
      logit = Logits::has_col(others & ~current_.selected[half], i) ? logit : -INFINITY;
    });
  }

  __device__ __forceinline__ void weigh(Logits& weights) const {
    const float count = __popc(kSide == Side::kQueries ? current_.tokens : own_tokens_);
    weights.for_each([&](float& weight, int half, int i) {
      weight *= __shfl_sync(kAllLanes, count, kSide == Side::kQueries ? Logits::col(i) : Logits::row(half));
    });
  }

 private:
  __device__ __forceinline__ uint32_t lane_tokens(int tile) const { return tokens_[tile * 32 + own_lane()]; }

  const Layout& layout_;
  const TokenBits tokens_;
  const uint32_t* selection_;
  const uint32_t own_tokens_;
  int tile_ahead_ = -1;
  struct {
    uint32_t tokens, selected[2];
  } current_, ahead_ = {};
};

// Brings the partners through two stages of shared memory. load(tile, stage) starts one partner's copies.
template <class Walk, class Load>
class Stream {
 public:
  // Also waits for the copies that the caller has started.
  __device__ __forceinline__ Stream(Walk& walk, Load load) : walk_(walk), load_(load) {
    fetch(0);
    settle();
  }

  template <class Work>
  __device__ __forceinline__ void for_each(Work work) {
#pragma unroll 1
    for (int stage = 0; next_ >= 0; stage ^= 1) {
      fetch(stage ^ 1);
      work(stage);
      settle();
    }
  }

 private:
  __device__ __forceinline__ void fetch(int stage) {
    next_ = walk_.next();
    if (next_ >= 0) load_(next_, stage);
  }

  static __device__ __forceinline__ void settle() {
    wait_for_copies();
    __syncthreads();
  }

  Walk& walk_;
  Load load_;
  int next_;
};

template <class Storage>
__device__ __forceinline__ Storage& shared_storage() {
  extern __shared__ __align__(16) char shared_memory[];
  return *reinterpret_cast<Storage*>(shared_memory);
}

}  // namespace hk::mra
