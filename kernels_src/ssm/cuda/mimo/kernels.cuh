// The launches from which scan.cu puts the scan together.
//
// A chunk is 64 rows: the ranks of a token, rounded up to a power of two, for as many tokens as that makes. With M the
// weights of a chunk's pairs of rows, and U the state before it,
//
//   o = from_start * (q @ U.T) + (M * (q @ k.T)) @ v            U = total * U + (later * to_end * v).T @ k
//
// In reverse, with q and k swapped and o's gradient for v, the same sweep gives the gradients of v and U. The
// gradients of q and k then need only their own chunk, and U and its gradient at the chunk's ends.
#pragma once

#include "common/cuda/launch.cuh"
#include "common/cuda/numeric.cuh"
#include "common/cuda/sm90/tma.cuh"
#include "mimo/mimo.h"

namespace hk::ssm::mimo {

constexpr int kRows = 64, kMimoRanks = 4, kMimoTokens = kRows / kMimoRanks;
constexpr int kWidth = kCudaMaxWidth, kStates = kCudaMaxStates;
constexpr int kSpan = 16;  // the chunks from one checkpoint to the next

struct RoundedState;

// The kernels are compiled once for any scan, and again for the sizes and inputs of these models' layers.
enum class Model { kAny, kMimo, kSiso, kMamba2 };

// On Hopper, the rows of a known model have a map for the tensor memory accelerator (TMA).
inline bool is_mapped(const Launcher& launch, Model model) { return launch.wgmma && model != Model::kAny; }

// Rows that a sweep moves.
struct MappedRows : Rows {
  int first_token;  // the map's
  CUtensorMap map;
};

struct Problem {
  int batch, length, heads, groups, rank, width, states, angles;
  int rank_shift;  // a token has 2^rank_shift rows
  int chunks;
  bool adjacent;
  float inverse_norm_width;
  PerToken<const float> per_token;
  PerHead<const float> per_head;
  const float* phases;
  Model model;
  MappedRows x, z, b, c;

  HK_HOST_DEVICE int chunk_tokens() const { return kRows >> rank_shift; }
  HK_HOST_DEVICE int64_t all_heads() const { return int64_t(batch) * heads; }
  HK_HOST_DEVICE int64_t state_size() const { return width * states; }
};

// Calls function.operator()<kModel>(). To save compile time, only MIMO has code of its own in fp16.
template <class T, class Function>
void with_model(Model model, Function function) {
  if (model == Model::kMimo) return function.template operator()<Model::kMimo>();
  if constexpr (kIsBFloat16<T>) {
    if (model == Model::kSiso) return function.template operator()<Model::kSiso>();
    if (model == Model::kMamba2) return function.template operator()<Model::kMamba2>();
  }
  function.template operator()<Model::kAny>();
}

// A run of chunks.
struct Window {
  int first, count;
};

// A sweep's thread block takes one piece of a window for one head. It starts from `origin`, and from what a first
// pass has found that the earlier pieces add.
struct Sweep {
  Window window;
  int piece_chunks, pieces;
  const float* origin;  // may be null
  int64_t origin_head_stride, origin_piece_stride;
  float *piece_states, *piece_decays;  // [pieces - 1, all heads]; null if each piece has its own origin
  bool first_pass;
  float *end, *checkpoints;    // may be null
  RoundedState* chunk_states;  // [all heads, window.count]: what each chunk meets; may be null
  MappedRows grad_o;           // by token, rank and head
};

// Sums over a piece of the gradients of one parameter, and where those for a rank and head go.
struct Shares {
  float* data;  // one array for each sample and piece; null if the parameter is absent
  int64_t rank_stride, head_stride;
};

struct GateGrads {
  MappedRows grad_y, z;  // o's gradient goes to Sweep::grad_o
  Shares w_z, w_o, norm_w;
};

// What the reverse sweep and a chunk's two sides find for one head. Only sums over a token's rows have a meaning.
struct ChunkGrads {
  float as_query[kRows];  // of the running sum of log_decay, from the pairs in which the row is the query
  float now[kRows], later_in_pairs[kRows];
  // From meeting U: for queries, of the running sum of log_decay, and for keys, of `later`.
  float through_state[2][kRows];
  float total[kWarpSize];      // shares: of the whole chunk's log decay, from carrying U
  float turn[2][kStates / 2];  // each side's share of ScanGrads::turns, for the chunk's first token
};

struct ValueGrads {
  MappedRows x;
  Shares w_x;
  float* skip;         // [batch, pieces, warps, heads]; may be null
  ChunkGrads* chunks;  // [all heads, window.count]
};

// A side's results. Each has one part for each share of the heads, or for each sample and chunk.
struct SideGrads {
  float* vectors;  // [batch, splits, window's tokens, rank, groups, states]
  float* bias;     // [batch, window.count, heads, rank, states]; may be null
  float* phases;   // [all heads, window's tokens, angles]
};

struct PairGrads {
  Window window;
  int splits;                                // how many thread blocks share the heads of a group
  const RoundedState *states, *grad_states;  // U before each chunk, and its gradient after it
  MappedRows grad_o;
  SideGrads queries, keys;
  ChunkGrads* chunks;  // [all heads, window.count]
};

template <class T>
struct Sweeps {
  static void states(const Launcher& launch, const Problem& problem, const Sweep& sweep);
  static void grad_states(const Launcher& launch, const Problem& problem, const Sweep& sweep);
  static void outputs(const Launcher& launch, const Problem& problem, const Sweep& sweep, const MappedRows& y);
  // Goes forward again.
  static void gate_grads(const Launcher& launch, const Problem& problem, const Sweep& sweep, const GateGrads& grads);
  static void value_grads(const Launcher& launch, const Problem& problem, const Sweep& sweep, const ValueGrads& grads);
};

void pair_grads(const Launcher& launch, const Problem& problem, Dtype dtype, const PairGrads& pairs);

// Puts a window's share of the gradients together. The last window comes first.
void finish_window(const Launcher& launch, const Problem& problem, Dtype dtype, const PairGrads& pairs,
                   const ScanGrads& grads);

}  // namespace hk::ssm::mimo
