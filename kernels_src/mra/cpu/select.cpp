// A radix selection over each head's scores: three passes find the lowest score within the budget, a fourth marks.
#include <cmath>

#include "levels.h"

namespace hk::mra {
namespace {

using namespace cpu;

// Longer sequences compute their scores again in each pass, which bounds a thread's memory at about 4 MiB.
constexpr int64_t kMostKeptBlocks = 1024;
constexpr int kDigitBits = 11;
constexpr uint32_t kIneligible = 0, kUnknown = ~0u;

// Ranks order like scores, and lie between kIneligible and kUnknown.
uint32_t rank_of(float score) {
  const uint32_t bits = std::bit_cast<uint32_t>(score + 0.f);  // the sum turns -0 into 0
  return bits ^ (uint32_t(int32_t(bits) >> 31) | 1u << 31);
}

// The ranks of one head's pairs, made for 32 query blocks at a time.
class Ranks {
 public:
  static int64_t width(const Sizes& sizes) { return sizes.words() * kBlock; }
  static bool all_kept(const Sizes& sizes) { return sizes.blocks() <= kMostKeptBlocks; }
  static int64_t kept_rows(const Sizes& sizes) { return all_kept(sizes) ? sizes.blocks() : kBlock; }

  // ranks has room for the kept rows, and logits for kBlock rows.
  Ranks(const Fine& fine, const Means& means, float scale, const Budget& budget, uint32_t* ranks, float* logits)
      : fine_(fine), means_(means), scale_(scale), budget_(budget), ranks_(ranks), logits_(logits) {
    int64_t filled = 0;
    for (int64_t b = 0; b < fine.blocks(); ++b) filled += fine.present(b) != 0;
    in_doubt_ = filled * filled > budget.blocks && is_spoilt(fine, means);
  }

  // Whether any rank is kUnknown.
  bool in_doubt() const { return in_doubt_; }

  // Calls body(a, ranks of row a), in the order of the rows.
  template <class Body>
  void for_each_row(const Body& body) {
    const Sizes& sizes = fine_.sizes;
    for (int64_t a = 0; a < sizes.blocks(); ++a) {
      uint32_t* row = ranks_ + a % kept_rows(sizes) * width(sizes);
      if (!ready_) {
        if (a % kBlock == 0) multiply(a / kBlock);
        rank(a, logits_ + a % kBlock * width(sizes), row);
      }
      body(a, row);
    }
    ready_ = all_kept(sizes);
  }

 private:
  void multiply(int64_t group) {
    const Coarse coarse(fine_);
    const int64_t dim = fine_.sizes.dim, rows = coarse.rows(group), stride = width(fine_.sizes);
    const hk::cpu::Factor queries{coarse.row(means_.q, group * kBlock), dim}, keys{coarse.row(means_.k, 0), dim};
    hk::cpu::multiply({queries, keys, rows, coarse.length(), dim, Dtype::kFloat32}, {logits_, stride});
    for (int64_t i = 0; i < rows * stride; ++i) logits_[i] *= scale_;
  }

  // Overwrites the logits with scores.
  void rank(int64_t a, float* logits, uint32_t* ranks) const {
    const int64_t blocks = fine_.blocks();
    if (!fine_.present(a)) return std::fill(ranks, ranks + blocks, kIneligible);
    float peak = -INFINITY;
    for (int64_t b = 0; b < blocks; ++b) {
      if (fine_.present(b) && (logits[b] > peak || std::isnan(logits[b]))) peak = logits[b];
    }
    if (!std::isfinite(peak)) {
      const uint32_t all = in_doubt_ ? kUnknown : rank_of(INFINITY);
      for (int64_t b = 0; b < blocks; ++b) ranks[b] = fine_.present(b) ? all : kIneligible;
      return;
    }
    for (int64_t b = 0; b < blocks; ++b) logits[b] -= peak;
    const auto favour = [&](int64_t first, int64_t end) {
      for (int64_t b = std::max<int64_t>(first, 0); b < std::min(end, blocks); ++b) logits[b] += kPriorBonus;
    };
    if (budget_.diagonal_n > 0) favour(a - budget_.diagonal_n / 2, a + budget_.diagonal_n / 2 + 1);
    if (a < budget_.first_n) favour(0, blocks);
    favour(0, budget_.first_n);
    for (int64_t b = 0; b < blocks; ++b) ranks[b] = fine_.present(b) ? rank_of(logits[b]) : kIneligible;
  }

  Fine fine_;
  Means means_;
  float scale_;
  Budget budget_;
  uint32_t* ranks_;
  float* logits_;
  bool in_doubt_, ready_ = false;
};

// All ranks above `rank` are within the budget, and the first `ties` that equal it.
struct Threshold {
  uint32_t rank;
  int64_t ties;

  // To be asked once of each pair, in their order.
  bool admits(uint32_t other) { return other > rank || (other == rank && ties-- > 0); }
};

Threshold find_threshold(Ranks& ranks, int64_t blocks, int64_t count) {
  Threshold threshold{0, count};
  uint32_t known = 0;
  for (const int shift : {2 * kDigitBits, kDigitBits, 0}) {
    constexpr uint32_t kDigits = 1 << kDigitBits;
    int32_t counts[kDigits] = {};
    ranks.for_each_row([&](int64_t, const uint32_t* row) {
      for (int64_t b = 0; b < blocks; ++b) {
        if ((row[b] & known) == threshold.rank) ++counts[row[b] >> shift & (kDigits - 1)];
      }
    });
    uint32_t digit = ~0u >> shift & (kDigits - 1);
    for (; digit > 0 && counts[digit] < threshold.ties; --digit) threshold.ties -= counts[digit];
    threshold.rank |= digit << shift;
    known = ~0u << shift;
  }
  if (threshold.rank == kIneligible) threshold.ties = 0;
  return threshold;
}

// The selection ranks the unknown pairs first. Clears their rows, and those that would gain a pair if they ranked last.
void clear_doubtful_rows(Ranks& ranks, const Sizes& sizes, int64_t count, uint32_t* selection) {
  const int64_t blocks = sizes.blocks(), words = sizes.words();
  ranks.for_each_row([&](int64_t, const uint32_t* row) { count += std::count(row, row + blocks, kUnknown); });
  Threshold possible = find_threshold(ranks, blocks, count);
  ranks.for_each_row([&](int64_t a, const uint32_t* row) {
    uint32_t* out = selection + a * words;
    bool doubtful = false;
    for (int64_t b = 0; b < blocks; ++b) {
      doubtful |= possible.admits(row[b]) != bool(out[b / 32] >> b % 32 & 1) || row[b] == kUnknown;
    }
    if (doubtful) std::fill_n(out, words, 0);
  });
}

}  // namespace

void select(Context& context, const Sizes& sizes, const Summary& summary, float scale, const Budget& budget,
            uint32_t* selection) {
  const int64_t blocks = sizes.blocks(), words = sizes.words();
  const int threads =
      std::min<int64_t>(sizes.all_heads(), hk::cpu::threads_for(8 * sizes.all_heads() * blocks * blocks));
  const int64_t rank_count = Ranks::kept_rows(sizes) * Ranks::width(sizes), logit_count = kBlock * Ranks::width(sizes);
  uint32_t* all_ranks = context.scratch<uint32_t>(threads * rank_count);
  float* all_logits = context.scratch<float>(threads * logit_count);

  hk::cpu::parallel_tasks(sizes.all_heads(), threads, [&](int64_t head, int thread) {
    Ranks ranks(Fine(sizes, Dtype::kFloat32, summary, nullptr, head), Means(sizes, summary.means), scale, budget,
                all_ranks + thread * rank_count, all_logits + thread * logit_count);
    Threshold threshold = find_threshold(ranks, blocks, budget.blocks);
    ranks.for_each_row([&](int64_t a, const uint32_t* row) {
      uint32_t* out = selection + (head * blocks + a) * words;
      std::fill_n(out, words, 0);
      for (int64_t b = 0; b < blocks; ++b) out[b / 32] |= uint32_t{threshold.admits(row[b])} << b % 32;
    });
    if (ranks.in_doubt()) clear_doubtful_rows(ranks, sizes, budget.blocks, selection + head * blocks * words);
  });
}

}  // namespace hk::mra
