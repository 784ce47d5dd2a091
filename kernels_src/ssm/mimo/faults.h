// Keeps a packed sequence's faults, its NaNs and infinities, from the other sequences of its row.
//
// The scan parts sequences by factors of zero, which stop no fault. So a packed scan runs on copies that have neither
// faults nor unused tokens, and then the results that a fault would have reached become NaN. What a thread does is all
// here; cpu/ and cuda/ only share out the work.
#pragma once

#include <cstdint>
#include <cstring>

#include "boundaries.h"
#include "common/context.h"

namespace hk::ssm {

// What has been found. All zeros means nothing.
struct Faults {
  int batch, length, heads;
  Boundaries boundaries;
  // Both are dense [batch, length, heads]. A sequence's first token has a depth: the sequence's faults reach those of
  // its tokens that are less than this far from the row's end.
  int* depths;
  uint8_t* alone;  // whether a token has a fault that goes no further

  static constexpr int64_t kCellBytes = sizeof(int) + sizeof(uint8_t);

  HK_HOST_DEVICE int64_t cell(int row, int token, int head) const {
    return (int64_t{row} * length + token) * heads + head;
  }
  HK_HOST_DEVICE int begin_of(int row, int token) const { return boundaries.span_at(row, token, length).begin; }
  HK_HOST_DEVICE int64_t end(int row) const { return boundaries.at(row, boundaries.count - 1); }

  // 0 if the row has no token.
  HK_HOST_DEVICE int last_token(int row) const {
    const int64_t used = end(row);
    return used <= 0 ? 0 : used < length ? used - 1 : length - 1;
  }
};

// What a fault reaches, in the heads that read it. The last two are for states.
enum class Reach { kToken, kFromToken, kAfterToken, kSequence, kFirstSequence, kLastSequence };

// Tells faults by their bits, in a word of one float32, or of one or two 16-bit values.
struct FaultTest {
  uint32_t signs;
  uint32_t carry;       // added to the magnitude of a fault, it reaches the sign bit
  uint32_t substitute;  // what a copy gets for a fault; it is none itself

  HK_HOST_DEVICE uint32_t operator()(uint32_t word) const {
    return word == substitute ? 0 : ((word & ~signs) + carry) & signs;
  }
};

// One operand, as [batch, lines, ranks, owners, count] pieces. A line is a token and an owner a head or a group of
// them. But in a state, a line is a head and has one owner.
struct Screening {
  const char* source;
  int64_t strides[5];  // in bytes
  char* copy;          // dense; may be null
  int lines, ranks, owners, count;
  int piece_bytes;  // of one value, or 16
  FaultTest test;
  Reach reach;

  HK_HOST_DEVICE bool is_state() const { return reach >= Reach::kFirstSequence; }
};

struct Screenings {
  Screening all[10];
  int count = 0;
};

// One dense result.
struct Spoiling {
  enum Kind {
    kTokens,      // [batch, length, ranks, owners, bytes]
    kFirstState,  // [batch, heads, bytes]
    kLastState,
    kParameter,  // [heads, bytes]
  };

  char* data;
  Kind kind;
  int64_t bytes;
  int ranks, owners;
};

struct Spoilings {
  bool gradients;  // a fault reaches those of its whole sequence, and they are zero at unused tokens already
  Spoiling all[16];
  int count = 0;
};

// Makes the copies, and adds to the faults.
void screen(Context& context, const Faults& faults, const Screenings& operands);

// Writes NaN where the faults reach, and zeros at unused tokens.
void spoil(Context& context, const Faults& faults, const Spoilings& results);

namespace mimo_faults {

template <class Word, int kWords>
struct alignas(sizeof(Word) * kWords) Piece {
  Word words[kWords];
};
using WidePiece = Piece<uint32_t, 4>;

// A maximum doesn't depend on the order of the threads.
HK_HOST_DEVICE void deepen(int* depth, int value) {
#ifdef __CUDA_ARCH__
  if (*depth < value) atomicMax(depth, value);
#else
  int seen = __atomic_load_n(depth, __ATOMIC_RELAXED);
  while (seen < value && !__atomic_compare_exchange_n(depth, &seen, value, true, __ATOMIC_RELAXED, __ATOMIC_RELAXED)) {
  }
#endif
}

HK_HOST_DEVICE void record(const Faults& faults, const Screening& operand, int row, int line, int owner) {
  const Reach reach = operand.reach;
  const int token = !operand.is_state() ? line : reach == Reach::kFirstSequence ? 0 : faults.last_token(row);
  const int begin = faults.begin_of(row, token);
  const int from = reach == Reach::kFromToken ? token : reach == Reach::kAfterToken ? token + 1 : begin;
  const int heads = operand.is_state() ? 1 : faults.heads / operand.owners;
  const int first = operand.is_state() ? line : owner * heads;
  for (int head = first; head < first + heads; ++head) {
    if (reach == Reach::kToken) {
      faults.alone[faults.cell(row, token, head)] = 1;
    } else {
      deepen(faults.depths + faults.cell(row, begin, head), faults.length - from + 1);
    }
  }
}

// Adjacent lanes take adjacent pieces of a run, and the other lanes the next runs. A lane loads kBatch at a time.
template <class Piece, int kLanes, int kBatch>
HK_HOST_DEVICE void screen_pieces(const Faults& faults, const Screening& operand, int row, int line, int lane) {
  const int count = operand.count, owners = operand.owners, runs = operand.ranks * owners;
  const int64_t* strides = operand.strides;
  const FaultTest test = operand.test;
  const bool used = operand.is_state() || line < faults.end(row), ranked = operand.ranks > 1;
  const char* source = operand.source + row * strides[0] + line * strides[1];
  Piece* copy = reinterpret_cast<Piece*>(operand.copy);
  if (copy) copy += (int64_t{row} * operand.lines + line) * runs * count;

  int across = 1;
  while (across < count && across < kLanes) across *= 2;
  const int down = kLanes / across;
  for (int base = lane / across; base < runs; base += kBatch * down) {
    for (int column = lane % across; column < count; column += across) {
      Piece pieces[kBatch] = {};
      for (int i = 0; i < kBatch; ++i) {
        const int run = base + i * down, rank = ranked ? run / owners : 0;
        const int64_t offset = rank * strides[2] + (run - rank * owners) * strides[3] + column * strides[4];
        if (used && run < runs) pieces[i] = *reinterpret_cast<const Piece*>(source + offset);
      }
      unsigned faulty = 0;
      for (int i = 0; i < kBatch; ++i) {
        const int run = base + i * down;
        uint32_t found = 0;
        for (uint32_t word : pieces[i].words) found |= test(word);
        if (found) {
          faulty |= 1 << i;
          for (auto& word : pieces[i].words) word = test.substitute;
        }
        if (copy && run < runs) copy[int64_t{run} * count + column] = pieces[i];
      }
      for (int run = base; faulty; faulty >>= 1, run += down) {
        if (faulty & 1) record(faults, operand, row, line, run % owners);
      }
    }
  }
}

// One lane's share of a line.
template <int kLanes, int kBatch>
HK_HOST_DEVICE void screen_line(const Faults& faults, const Screening& operand, int row, int line, int lane) {
  switch (operand.piece_bytes) {
    case 2: return screen_pieces<Piece<uint16_t, 1>, kLanes, kBatch>(faults, operand, row, line, lane);
    case 4: return screen_pieces<Piece<uint32_t, 1>, kLanes, kBatch>(faults, operand, row, line, lane);
    default: return screen_pieces<WidePiece, kLanes, kBatch>(faults, operand, row, line, lane);
  }
}

constexpr uint32_t kNaN = ~0u;  // in all three dtypes

// Sets the result's nth run of bytes. On CUDA, a run is of whole words.
HK_HOST_DEVICE void fill(const Spoiling& result, int64_t n, uint32_t word) {
  char *at = result.data + n * result.bytes, *end = at + result.bytes;
#ifdef __CUDA_ARCH__
  if (result.bytes % sizeof(WidePiece) == 0) {
    for (; at < end; at += sizeof(WidePiece)) *reinterpret_cast<WidePiece*>(at) = {{word, word, word, word}};
  }
  for (; at < end; at += sizeof(word)) *reinterpret_cast<uint32_t*>(at) = word;
#else
  std::memset(at, uint8_t(word), end - at);
#endif
}

// For a token whose sequence starts at `begin`. Where heads or sequences share a result, they write the same bits.
HK_HOST_DEVICE void spoil_token(const Faults& faults, const Spoilings& results, int row, int token, int begin,
                                int head) {
  const int depth = faults.depths[faults.cell(row, begin, head)];
  const bool used = token < faults.end(row), alone = faults.alone[faults.cell(row, token, head)];
  const bool written = results.gradients ? used && depth : !used || alone || faults.length - token < depth;
  if (!written && !depth) return;
  for (int i = 0; i < results.count; ++i) {
    const Spoiling& result = results.all[i];
    if (result.kind == Spoiling::kTokens) {
      const int owner = head / (faults.heads / result.owners);
      const int64_t first = (int64_t{row} * faults.length + token) * result.ranks;
      for (int rank = 0; written && rank < result.ranks; ++rank) {
        fill(result, (first + rank) * result.owners + owner, used ? kNaN : 0);
      }
    } else if (result.kind == Spoiling::kParameter) {
      if (written && token == begin) fill(result, head, kNaN);
    } else if (depth && token == (result.kind == Spoiling::kFirstState ? 0 : faults.last_token(row))) {
      fill(result, int64_t{row} * faults.heads + head, kNaN);
    }
  }
}

}  // namespace mimo_faults
}  // namespace hk::ssm
