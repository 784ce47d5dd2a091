// One chunk of one head, and where its values lie.
//
// The products' results are transposed: their columns are the chunk's rows. Since a token has at most eight rows, a
// thread's columns belong to just two ranks. It keeps those ranks' weights and their gradients in a few registers.
#pragma once

#include "common/cuda/warpgroup.cuh"
#include "kernels.cuh"

namespace hk::ssm::mimo {

using namespace warpgroup;

// Hides where a value came from. The compiler can then neither move what follows from it out of a loop, which takes
// more registers than there are, nor make the value anew in each round.
__device__ __forceinline__ int opaque(int value) {
  asm volatile("" : "+r"(value));
  return value;
}

// For a value from outside a loop. Unlike opaque(), equal ones share a register.
__device__ __forceinline__ int kept(int value) {
  asm("" : "+r"(value));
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

// What shapes the instructions.
struct Form {
  bool known = true;  // all this is known when compiling
  int ranks = 1, rank_shift = 0, width = kWidth, states = kStates, angles = 0;
  bool adjacent = false, biased = false, gated = false, normed = false;
  bool weighted = false;  // there may be a w_x, w_z or w_o
  // Rows 2i and 2i + 1 are known to belong to one token. What the rows of a token have in common is made only once.
  bool paired = false;

  template <Model kModel>
  static __device__ __forceinline__ Form of(const Problem& problem) {
    if (kModel == Model::kMamba2) return {};
    if (kModel == Model::kSiso) return {.angles = 32, .adjacent = true, .biased = true, .gated = true};
    if (kModel == Model::kMimo) {
      return {
          .ranks = 4, .rank_shift = 2, .angles = 32, .biased = true, .gated = true, .weighted = true, .paired = true};
    }
    return {.known = false,
            .ranks = problem.rank,
            .rank_shift = problem.rank_shift,
            .width = problem.width,
            .states = problem.states,
            .angles = problem.angles,
            .adjacent = problem.adjacent,
            .biased = problem.per_head.b_bias || problem.per_head.c_bias,
            .gated = problem.z.data != nullptr,
            .normed = problem.per_head.norm_w != nullptr,
            .weighted = true};
  }

  // Angle j turns two columns of q, k and U, its parts. This is where they lie in a tile, for a multiple of eight
  // angles. Adjacent parts come interleaved, and each sixteen columns are sorted in place.
  __device__ __forceinline__ int tile_col(int angle, int part) const {
    return adjacent ? 2 * angle + 8 * part : angle + kStates / 2 * part;
  }

  __device__ __forceinline__ int rank_mask() const { return (1 << rank_shift) - 1; }
};

// Which side of a pair a team's own rows are. A sweep whose own rows are keys runs in reverse.
enum class Side { kQueries, kKeys };

struct Chunk : Form {
  const Problem& problem;
  int sample, head, index;
  int warp;  // the thread's, in its team. It is made uniform once, since a shuffle waits behind the products' reads

  __device__ __forceinline__ int first_token() const { return index * token(kRows); }
  __device__ __forceinline__ int token(int row) const { return row >> rank_shift; }  // from the chunk's first
  __device__ __forceinline__ int rank(int row) const { return row & rank_mask(); }
  __device__ __forceinline__ unsigned head_number() const { return sample * problem.heads + head; }

  // Its place in a dense [all heads, window.count].
  __device__ __forceinline__ size_t number_in(const Window& window) const {
    return head_number() * window.count + (index - window.first);
  }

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

}  // namespace hk::ssm::mimo
