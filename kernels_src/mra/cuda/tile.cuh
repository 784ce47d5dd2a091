// Tiles of 32 rows in shared memory, and a warp's products with them.
//
// A thread block is two warps. It owns one tile of rows, 16 a warp, and streams their partners' tiles past them.
// Fetching a tile from L2 takes three times as long as its products, so mma.sync is as good here as wgmma.
#pragma once

#include "common/cuda/memory.cuh"
#include "common/cuda/sm80/mma.cuh"
#include "common/cuda/sums.cuh"
#include "kernels.cuh"

namespace hk::mra {

constexpr int kTileThreads = 2 * kWarpSize;

using Logits = Sums<kBlock>;

// Four registers, as mma takes them.
template <class P>
struct Fragment {
  using T = typename P::Element;
  uint32_t main[4], rest[4];

  __device__ __forceinline__ explicit Fragment(const uint32_t (&raw)[4]) {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      main[i] = std::is_same_v<T, float> ? sm80::round_to_tf32(raw[i]) : raw[i];
      if constexpr (P::kCompensated) rest[i] = __float_as_uint(__uint_as_float(raw[i]) - __uint_as_float(main[i]));
    }
  }

  // sums += this @ b.T, where two of b's registers make 8 columns.
  __device__ __forceinline__ void multiply(float (&sums)[4], const Fragment& b, int first, int second) const {
    if constexpr (P::kCompensated) {
      // Tensor cores truncate their sums, so each product is rounded on its own before it joins the total.
      float product[4] = {};
      sm80::mma<T>(product, rest, b.main[first], b.main[second]);
      sm80::mma<T>(product, main, b.rest[first], b.rest[second]);
      sm80::mma<T>(product, main, b.main[first], b.main[second]);
#pragma unroll
      for (int i = 0; i < 4; ++i) sums[i] += product[i];
    } else {
      sm80::mma<T>(sums, main, b.main[first], b.main[second]);
    }
  }
};

// One head of a tensor in global memory.
template <class T>
struct Rows {
  const T* data;
  uint32_t row_bytes;
  int dim;

  __device__ __forceinline__ Rows(const Layout& layout, const Heads& tensor, int head)
      : data(layout.head_start<T>(tensor, head)), row_bytes(tensor.row_stride * sizeof(T)), dim(layout.dim) {}

  __device__ __forceinline__ char* at(int row, int col) const {
    return const_cast<char*>(row_address(reinterpret_cast<const char*>(data + col), row, row_bytes));
  }
};

template <class P, int kWidth>
struct alignas(16) Tile {
  using T = typename P::Element;
  static constexpr int kChunk = 16 / sizeof(T), kChunks = kWidth / kChunk;
  static constexpr int kSlices = kChunks / 2;  // one product is two chunks deep

  T values[kBlock][kWidth + kChunk];  // the spare chunk puts each row on other banks

  // Starts copying the rows from 32 * tile on. Those without their bit in `valid`, and spare columns, become zero.
  __device__ __forceinline__ void load(const Rows<T>& rows, int tile, uint32_t valid) {
    constexpr int kRowsAtOnce = kTileThreads / kChunks;
    const int row = threadIdx.x / kChunks, col = threadIdx.x % kChunks * kChunk;
    const char* first = rows.at(tile * kBlock + row, col);
    valid = col < rows.dim ? valid >> row : 0;
#pragma unroll
    for (int i = 0; i < kBlock; i += kRowsAtOnce) {
      copy_async(shared_address(&values[row + i][col]), row_address(first, i, rows.row_bytes), valid & 1u << i);
    }
  }

  // Writes the warp's 16 rows, those with their bit in `present`. They pass through this tile to become whole lines.
  __device__ __forceinline__ void store(Sums<kWidth>& sums, const Rows<T>& rows, int tile, uint32_t present) {
    __syncwarp();
    sums.for_each([&](float first, int half, int i) {
      if (i % 2) return;
      T* pair = &values[sums.row(half)][sums.col(i)];
      if constexpr (sizeof(T) == 4) {
        *reinterpret_cast<float2*>(pair) = {first, sums.at(half, i + 1)};
      } else {
        *reinterpret_cast<uint32_t*>(pair) = pack<T>(first, sums.at(half, i + 1));
      }
    });
    __syncwarp();
    const int first = threadIdx.x / kWarpSize * 16 + own_lane() / kChunks, col = threadIdx.x % kChunks * kChunk;
#pragma unroll
    for (int i = 0; i < 16; i += kWarpSize / kChunks) {
      const int row = first + i;
      if (col < rows.dim && present >> row & 1) {
        store_vector(rows.at(tile * kBlock + row, col), load_vector(&values[row][col]));
      }
    }
  }

  // 16 rows by two chunks.
  template <bool kTransposed = false>
  __device__ __forceinline__ void read(uint32_t (&raw)[4], int first_row, int slice) const {
    const int lane = own_lane();
    sm80::load_matrices<kTransposed>(raw,
                                     shared_address(&values[first_row + lane % 16][(2 * slice + lane / 16) * kChunk]));
  }

  // sums += weights @ this.
  __device__ __forceinline__ void add_weighted(Sums<kWidth>& sums, const Logits& weights) const {
    constexpr int kDepth = 2 * kChunk;
#pragma unroll
    for (int first = 0; first < kBlock; first += kDepth) {
      const Fragment<P> a = weight_fragment(weights.values + first / 8);
#pragma unroll
      for (int n = 0; n < kWidth / 16; ++n) {
        const Fragment<P> b = column_fragment(first, n);
        a.multiply(sums.values[2 * n], b, 0, 1);
        a.multiply(sums.values[2 * n + 1], b, 2, 3);
      }
    }
  }

 private:
  // A TF32 operand has columns t and t + 4 where the sums have 2t and 2t + 1. The order of a sum's terms is free,
  // so the weights stay in their lanes and the rows are read to match.
  static __device__ __forceinline__ Fragment<P> weight_fragment(const float (*w)[4]) {
    if constexpr (sizeof(T) == 4) {
      return Fragment<P>(
          {__float_as_uint(w[0][0]), __float_as_uint(w[0][2]), __float_as_uint(w[0][1]), __float_as_uint(w[0][3])});
    } else {
      return Fragment<P>(
          {pack<T>(w[0][0], w[0][1]), pack<T>(w[0][2], w[0][3]), pack<T>(w[1][0], w[1][1]), pack<T>(w[1][2], w[1][3])});
    }
  }

  __device__ __forceinline__ Fragment<P> column_fragment(int first_row, int sixteen) const {
    uint32_t raw[4];
    if constexpr (sizeof(T) == 4) {
      const int row = first_row + threadIdx.x % 4 * 2, col = 16 * sixteen + own_lane() / 4;
#pragma unroll
      for (int i = 0; i < 4; ++i) raw[i] = __float_as_uint(values[row + i % 2][col + i / 2 * 8]);
    } else {
      read<true>(raw, first_row, sixteen);
    }
    return Fragment<P>(raw);
  }
};

// The warp's 16 rows of a loaded tile. They stay in registers if they take few.
template <class P, int kWidth>
class OwnRows {
  using Source = Tile<P, kWidth>;
  static constexpr bool kInRegisters = Source::kSlices <= 4;

 public:
  __device__ __forceinline__ explicit OwnRows(const Source& tile) : tile_(tile) {
    if constexpr (kInRegisters) {
#pragma unroll
      for (int slice = 0; slice < Source::kSlices; ++slice) read(slice);
    }
  }

  // this @ partner.T
  __device__ __forceinline__ Logits dots(const Source& partner) {
    Logits sums;
#pragma unroll
    for (int slice = 0; slice < Source::kSlices; ++slice) {
      if constexpr (!kInRegisters) read(slice);
      const Fragment<P> a(raw(slice));
#pragma unroll
      for (int n = 0; n < 2; ++n) {
        uint32_t raw[4];
        partner.read(raw, 16 * n, slice);
        const Fragment<P> b(raw);
        a.multiply(sums.values[2 * n], b, 0, 2);
        a.multiply(sums.values[2 * n + 1], b, 1, 3);
      }
    }
    return sums;
  }

 private:
  __device__ __forceinline__ auto& raw(int slice) { return raw_[kInRegisters ? slice : 0]; }
  __device__ __forceinline__ void read(int slice) { tile_.read(raw(slice), threadIdx.x / kWarpSize * 16, slice); }

  const Source& tile_;
  uint32_t raw_[kInRegisters ? Source::kSlices : 1][4];
};

}  // namespace hk::mra
