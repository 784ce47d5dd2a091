// The ops of tile_ops.h.
#include "tile_ops.h"

#include <climits>

#include "mra.h"
#include "operands.h"

namespace hk::mra::ops {
namespace {

const float* floats(Call& call, const Tensor& tensor, const char* name, Shape shape) {
  return dense_input<float>(call, tensor, name, shape, ScalarType::Float);
}

#ifndef CUDA_KERNEL
template <class Index>
const int32_t* indices_in_range(Call& call, const Tensor& indices, int64_t pairs) {
  const Index* given = dense_input<Index>(call, indices, "indices", {kAny, kAny}, indices.scalar_type());
  const int64_t count = indices.numel();
  int32_t* narrow = call.scratch<int32_t>(count);
  for (int64_t at = 0; at < count; ++at) {
    HK_CHECK(given[at] >= 0 && given[at] < pairs, "expected indices from 0 to ", pairs - 1, ", got ", given[at],
             "; an index is query_block * key_blocks + key_block");
    narrow[at] = given[at];
  }
  return narrow;
}
#endif

// The CPU checks the indices, which may also be int64 there. On CUDA that would mean a wait for the device.
TileList list_of(Call& call, const Tensor& indices, int64_t query_blocks, int64_t key_blocks) {
  HK_CHECK(query_blocks > 0 && key_blocks > 0 && query_blocks <= INT_MAX / key_blocks,
           "expected 1 to 2^31 - 1 pairs of blocks, got ", query_blocks, " by ", key_blocks);
#ifdef CUDA_KERNEL
  const int32_t* data = dense_input<int32_t>(call, indices, "indices", {kAny, kAny}, ScalarType::Int);
#else
  const bool wide = indices.scalar_type() == ScalarType::Long;
  call.check(indices, "indices", {kAny, kAny}, wide ? ScalarType::Long : ScalarType::Int);
  const int32_t* data =
      (wide ? indices_in_range<int64_t> : indices_in_range<int32_t>)(call, indices, query_blocks * key_blocks);
#endif
  return {data, indices.size(0), indices.size(1), query_blocks, key_blocks};
}

}  // namespace

std::tuple<Tensor, Tensor> index_max(const Tensor& values, const Tensor& indices, int64_t query_blocks,
                                     int64_t key_blocks) {
  Call call(values);
  const TileList list = list_of(call, indices, query_blocks, key_blocks);
  const float* input = floats(call, values, "values", {list.heads, kBlock, list.tiles});
  Tensor maxima = call.empty({list.heads, query_blocks * kBlock}, ScalarType::Float);
  Tensor by_tile = call.empty({list.heads, kBlock, list.tiles}, ScalarType::Float);
  mra::index_max(call, list, input, data_of<float>(maxima), data_of<float>(by_tile));
  return {maxima, by_tile};
}

Tensor mm_to_sparse(const Tensor& queries, const Tensor& keys, const Tensor& indices) {
  Call call(queries);
  const float* query_data = floats(call, queries, "queries", {kAny, kAny, kAny, kBlock});
  const int64_t heads = queries.size(0), dim = queries.size(2);
  const float* key_data = floats(call, keys, "keys", {heads, kAny, dim, kBlock});
  call.check(indices, "indices", {heads, kAny}, indices.scalar_type());
  const TileList list = list_of(call, indices, queries.size(1), keys.size(1));
  Tensor out = call.empty({heads, list.tiles, kBlock, kBlock}, ScalarType::Float);
  mra::mm_to_sparse(call, list, query_data, key_data, dim, data_of<float>(out));
  return out;
}

Tensor sparse_dense_mm(const Tensor& sparse, const Tensor& indices, const Tensor& dense, int64_t query_blocks) {
  Call call(sparse);
  const float* dense_data = floats(call, dense, "dense", {kAny, kAny, kAny, kBlock});
  const int64_t heads = dense.size(0), dim = dense.size(2);
  call.check(indices, "indices", {heads, kAny}, indices.scalar_type());
  const TileList list = list_of(call, indices, query_blocks, dense.size(1));
  const float* sparse_data = floats(call, sparse, "sparse", {heads, list.tiles, kBlock, kBlock});
  Tensor out = call.empty({heads, query_blocks, dim, kBlock}, ScalarType::Float);
  mra::sparse_dense_mm(call, list, sparse_data, dense_data, dim, data_of<float>(out));
  return out;
}

Tensor reduce_sum(const Tensor& sparse, const Tensor& indices, int64_t query_blocks, int64_t key_blocks) {
  Call call(sparse);
  const TileList list = list_of(call, indices, query_blocks, key_blocks);
  const float* input = floats(call, sparse, "sparse", {list.heads, list.tiles, kBlock, kBlock});
  Tensor out = call.empty({list.heads, query_blocks, kBlock}, ScalarType::Float);
  mra::reduce_sum(call, list, input, data_of<float>(out));
  return out;
}

Tensor scatter(const Tensor& dense, const Tensor& indices, int64_t key_blocks) {
  Call call(dense);
  const float* input = floats(call, dense, "dense", {kAny, kAny, kBlock});
  call.check(indices, "indices", {dense.size(0), kAny}, indices.scalar_type());
  const TileList list = list_of(call, indices, dense.size(1), key_blocks);
  Tensor out = call.empty({list.heads, list.tiles, kBlock, kBlock}, ScalarType::Float);
  mra::scatter(call, list, input, data_of<float>(out));
  return out;
}

}  // namespace hk::mra::ops
