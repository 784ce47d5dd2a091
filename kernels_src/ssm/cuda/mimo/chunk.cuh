// One chunk of one head, and its way into shared memory.
//
// The products' results are transposed: their columns are the chunk's rows. Since a token has at most eight rows, a
// thread's columns belong to just two ranks. It keeps those ranks' weights and their gradients in a few registers.
#pragma once

#include "common/cuda/warpgroup.cuh"
#include "kernels.cuh"

namespace hk::ssm::mimo {

using namespace warpgroup;

// Calls function(i) for each i below kCount, unrolled.
template <int kCount, class Function>
__device__ __forceinline__ void repeat(Function function) {
#pragma unroll
  for (int i = 0; i < kCount; ++i) function(i);
}

// Hides where a value came from. The compiler can then neither move what follows from it out of a loop, which takes
// more registers than there are, nor make the value anew in each round.
__device__ __forceinline__ int opaque(int value) {
  asm volatile("" : "+r"(value));
  return value;
}

// For a value that all lanes share. It can then stay in one of the warp's uniform registers.
__device__ __forceinline__ int uniform(int value) { return __shfl_sync(kAllLanes, value, 0); }

// A thread's place in an array, at the sequence's start. Tokens are less than 4 GiB apart.
template <class Value>
class Cursor {
 public:
  __device__ __forceinline__ Cursor(Value* first, int64_t token_stride)
      : first_(first), token_bytes_(token_stride * sizeof(Value)) {
    asm volatile("" : "+l"(first_));
  }

  __device__ __forceinline__ Value* at(int token) const {
    const char* address = row_address(reinterpret_cast<const char*>(first_), token, token_bytes_);
    __builtin_assume(__isGlobal(address));
    return reinterpret_cast<Value*>(const_cast<char*>(address));
  }

  __device__ __forceinline__ void move(int64_t elements) { first_ += elements; }

 private:
  Value* first_;
  uint32_t token_bytes_;
};

// What shapes the instructions. Each kernel is compiled a second time for Mamba-3's MIMO models, with these known.
struct Form {
  int ranks, rank_shift, width, states, angles;
  bool adjacent, normed;
  bool paired;  // it is known that rows 2i and 2i + 1 belong to one token

  static bool is_usual(const Problem& problem) {
    return problem.rank == 4 && problem.width == kWidth && problem.states == kStates && problem.angles == 32 &&
           !problem.adjacent && !problem.per_head.norm_w;
  }

  template <bool kUsual>
  static __device__ __forceinline__ Form of(const Problem& problem) {
    if (kUsual) return {4, 2, kWidth, kStates, 32, false, false, true};
    return {problem.rank,
            problem.rank_shift,
            problem.width,
            problem.states,
            problem.angles,
            problem.adjacent,
            problem.per_head.norm_w != nullptr,
            false};
  }

  __device__ __forceinline__ int rank_mask() const { return (1 << rank_shift) - 1; }
};

struct Chunk : Form {
  const Problem& problem;
  int sample, head, index;

  __device__ __forceinline__ int first_token() const { return index * token(kRows); }
  __device__ __forceinline__ int token(int row) const { return row >> rank_shift; }  // from the chunk's first
  __device__ __forceinline__ int rank(int row) const { return row & rank_mask(); }
  __device__ __forceinline__ int64_t head_number() const { return int64_t(sample) * problem.heads + head; }

  // The head's place in a dense [batch, length, heads], at the sequence's start.
  __device__ __forceinline__ int64_t dense_start() const {
    return int64_t(sample) * problem.length * problem.heads + head;
  }

  template <class T>
  __device__ __forceinline__ Cursor<T> cursor(const Rows& rows, int head_or_group, int token, int rank, int col) const {
    return {static_cast<T*>(const_cast<void*>(rows.data)) + sample * rows.batch_stride + token * rows.token_stride +
                rank * rows.rank_stride + head_or_group * rows.head_stride + col,
            rows.token_stride};
  }
};

// A thread's part in a copy: eight columns of every 16th row.
struct CopyShare {
  unsigned row, tile_col;

  // Eight lanes take a row.
  static __device__ __forceinline__ CopyShare of_block() { return {threadIdx.x / 8, threadIdx.x % 8 * 8}; }

  // Each warp takes the 16 columns that are its rows of a transposed result, and then needs no barrier.
  static __device__ __forceinline__ CopyShare of_warp() { return {lane() / 2, 16 * warp() + lane() % 2 * 8}; }
};

// Copies chunks of one head or group to tiles. What doesn't exist becomes zero.
template <class T>
class RowReader {
 public:
  // A token takes 2^shift rows of the tile. The thread's columns in memory begin at `col`.
  __device__ __forceinline__ RowReader(const Rows& rows, const Chunk& chunk, int head_or_group, CopyShare share,
                                       int shift, int col, bool has_col)
      : shift_(shift),
        target_(opaque(Tile<64>::offset(share.row, share.tile_col))),
        source_(chunk.cursor<const T>(rows, head_or_group, share.row >> shift, share.row % (1 << shift), col)) {
    const bool exists = has_col && share.row % (1 << shift) < chunk.ranks;
    end_ = opaque(exists ? chunk.problem.length - (share.row >> shift) : 0);
  }

  // One row of the tile for each row of the chunk.
  static __device__ __forceinline__ RowReader by_row(const Rows& rows, const Chunk& chunk, CopyShare share) {
    return {rows, chunk, chunk.head, share, chunk.rank_shift, int(share.tile_col), share.tile_col < chunk.width};
  }

  // One row for each token, which may leave the tile's end unused.
  static __device__ __forceinline__ RowReader by_token(const Rows& rows, const Chunk& chunk) {
    const CopyShare share = CopyShare::of_warp();
    return {rows, chunk, chunk.head, share, 0, int(share.tile_col), share.tile_col < chunk.width};
  }

  // Starts the copies. The tile's second block gets the columns `gap` further.
  template <int kCols>
  __device__ __forceinline__ void copy(Tile<kCols>& tile, const Chunk& chunk, int gap = 0) const {
    for_each_row(chunk, [&](int i, const T* source, bool exists) {
      repeat<kCols / 64>([&](int block) {
        const uint32_t target = tile.address() + target_ + block * kBlockBytes + 16 * i * kSwizzleBytes;
        copy_async(target, source + block * gap, exists);
      });
    });
  }

  __device__ __forceinline__ void announce(const Chunk& chunk) const {
    for_each_row(chunk, [](int, const T* source, bool exists) {
      if (exists) prefetch(source);
    });
  }

  __device__ __forceinline__ void move(int64_t elements) { source_.move(elements); }

 private:
  template <class Function>
  __device__ __forceinline__ void for_each_row(const Chunk& chunk, Function function) const {
    repeat<kRows / 16>([&](int i) {
      const int tokens = 16 * i >> shift_, token = chunk.first_token() + tokens;
      if (i == 0 || tokens < chunk.token(kRows)) function(i, source_.at(token), token < end_);
    });
  }

  int shift_, target_, end_;
  Cursor<const T> source_;
};

// The transpose of what RowReader::by_token has copied, with a column for each row of the chunk.
template <class T>
__device__ __forceinline__ Operand<T, kRows> read_tokens(const Tile<kWidth>& tile, const Form& form) {
  Operand<T, kRows> operand;
  repeat<kRows / 16>([&](int slice) {
    const unsigned row = 16 * slice + lane() / 16 * 8 + lane() % 8, col = 16 * warp() + lane() / 8 % 2 * 8;
    sm80::load_matrices<true>(operand.slices[slice], tile.address() + tile.offset(row >> form.rank_shift, col));
  });
  return operand;
}

template <class T>
__device__ __forceinline__ float token_value(Operand<T, kRows>& tokens, const Form& form, int half, int i) {
  return tokens.at(half, form.paired ? i / 2 * 2 : i);
}

}  // namespace hk::ssm::mimo
