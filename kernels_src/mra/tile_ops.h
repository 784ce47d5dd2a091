// The five ops that transformers' own MRA code calls, over pointers and sizes. cpu/ and cuda/ each implement them.
//
// Everything is dense and in fp32. Tile t of a head pairs query block a = index / key_blocks with key block
// b = index % key_blocks; i is a position in the former and j in the latter. Sums run in the order of the tiles.
// A tile whose index is out of range adds to nothing, and its own results are zero. Every size is at least 1.
#pragma once

#include <cstdint>

#include "common/context.h"

namespace hk::mra {

constexpr float kMaxOfNothing = -1e5f;

struct TileList {
  const int32_t* indices;  // [heads, tiles], in any order, and may repeat
  int64_t heads, tiles, query_blocks, key_blocks;
};

// maxima[a, i] = the largest values[i, t] over the tiles of a, or kMaxOfNothing if it has none; NaN wins.
// by_tile[i, t] = maxima[a, i].
void index_max(Context& context, const TileList& list, const float* values, float* maxima, float* by_tile);

// out[t, j, i] = the sum over d of queries[a, d, i] * keys[b, d, j].
void mm_to_sparse(Context& context, const TileList& list, const float* queries, const float* keys, int64_t dim,
                  float* out);

// out[a, d, i] = the sum over the tiles of a, and over j, of sparse[t, j, i] * dense[b, d, j].
void sparse_dense_mm(Context& context, const TileList& list, const float* sparse, const float* dense, int64_t dim,
                     float* out);

// out[a, i] = the sum over the tiles of a, and over j, of sparse[t, j, i].
void reduce_sum(Context& context, const TileList& list, const float* sparse, float* out);

// out[t, j, i] = dense[a, i].
void scatter(Context& context, const TileList& list, const float* dense, float* out);

}  // namespace hk::mra
