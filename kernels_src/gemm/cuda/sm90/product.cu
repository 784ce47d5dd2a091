// A product on wgmma.
#include "common/cuda/sm80/mma.cuh"
#include "cuda/finish.cuh"
#include "tiles.cuh"

namespace hk::gemm::sm90 {
namespace {

// Results in 16 bits with aligned rows go out by TMA, from one stage for each block of rows. If they are read too,
// they come in to that stage while the product runs. All others are stored by the consumers.
template <class T>
struct ProductTiles : Factors {
  CUtensorMap out{};
  Product product;
  bool by_tma;

  explicit ProductTiles(const Product& product)
      : Factors(product.a, product.b, product.rows, product.cols, product.steps, product.splits), product(product) {
    const Factor lines(product.out);
    by_tma =
        product.out.dtype != Dtype::kFloat32 && product.out.row_major() && lines.aligned() && product.cols % 8 == 0;
    if (by_tma) out = map_of(lines.data, lines.lines, lines.length, lines.stride);
  }

  __device__ __forceinline__ int result_stages() const { return by_tma ? 2 : 1; }

  static __device__ __forceinline__ Corner corner(const Tile& tile, int consumer, int block, int right) {
    return {0, first_row(tile, consumer, block), tile.col() + 64 * right};
  }

  __device__ __forceinline__ void load_results(Loader<TileRing>& loader, const Tile& tile, int block) const {
    if (!by_tma || product.epilogue.beta.value == 0) return loader.leave_for_results();
    loader.fill_results(out, 2, [&](int consumer, int right) { return corner(tile, consumer, block, right); });
  }

  __device__ __forceinline__ void consume(Consumer<TileRing>& consumer, const Tile& tile) const {
    const Finish finish(product.epilogue, product.out.dtype);
    Sums sums = {};
    with_majors(product, [&]<Major kMajorA, Major kMajorB>() {
      consumer.template multiply<T, kTileWidth, kMajorA, kMajorB>(sums, tile.steps, false);
    });
    if (!by_tma) {
      return consumer.put_results(
          false, [&](const Results& results) { store_rows(results, sums, finish, tile, consumer.id); });
    }
#pragma unroll
    for (int block = 0; block < 2; ++block) {
      consumer.put_results(false, [&](const Results& results) {
        put_block(results.in_stage, sums[block], finish, first_row(tile, consumer.id, block), tile.col());
      });
    }
  }

  __device__ __forceinline__ void store(Storer<TileRing>& storer, const Tile& tile) const {
    for (int block = 0; block < result_stages(); ++block) {
      storer.store(false, [&](const Results& results) {
        for (int right = 0; right < (by_tma ? 2 : 0); ++right) {
          store_box(out, corner(tile, storer.consumer, block, right), results.in_stage + right * kBlockBytes);
        }
      });
    }
  }

 private:
  static constexpr int kCount = kTileWidth / 2;

  // Where the lane's row of the 16 x 16 values from sums[first] on lies, for store_matrices and load_matrices.
  static __device__ __forceinline__ uint32_t offset(int first) {
    const int row = 16 * own_warp() + own_lane() % 16;
    return first / 32 * kBlockBytes + swizzled(row, first % 32 / 4 + own_lane() / 16);
  }

  static __device__ __forceinline__ void put_block(uint32_t target, float (&sums)[kCount], const Finish& finish,
                                                   int row, int col) {
    for (float& sum : sums) sum *= finish.alpha;
    if (finish.reads) {
#pragma unroll
      for (int first = 0; first < kCount; first += 8) {
        uint32_t pairs[4];
        hk::sm80::load_matrices<false>(pairs, target + offset(first));
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          const float2 old = unpack<T>(pairs[i]);
          float* both = sums + first + 2 * i;
          both[0] = fmaf(finish.beta, old.x, both[0]), both[1] = fmaf(finish.beta, old.y, both[1]);
        }
      }
    }
    if (finish.sigmoid) {
      for (float& sum : sums) sum = sigmoid(sum);
    }
    if (finish.stochastic) {
      const uint32_t keys[2] = {finish.key(row + own_row(0)), finish.key(row + own_row(1))};
#pragma unroll
      for (int i = 0; i < kCount; i += 2) {
        const uint32_t noise = noise_of_pair(keys[i / 2 % 2], col / 2 + own_lane() % 4 + i / 4 * 4);
        sums[i] = round_with<T>(sums[i], noise & 0xffff), sums[i + 1] = round_with<T>(sums[i + 1], noise >> 16);
      }
    }
#pragma unroll
    for (int first = 0; first < kCount; first += 8) store_matrices<T, false>(target + offset(first), sums + first);
  }

  // Each warp passes eight rows at a time through its own part of the stage.
  __device__ __forceinline__ void store_rows(const Results& results, const Sums& sums, const Finish& finish,
                                             const Tile& tile, int consumer) const {
    using Staged = float[8][kTileWidth + 8];
    static_assert(kWarpsPerGroup * sizeof(Staged) <= kResultBytesInStage);
    Staged& staged = static_cast<Staged*>(__cvta_shared_to_generic(results.in_stage))[own_warp()];
    const RowFinisher<T> finish_rows(product, finish, tile.split, tile.col());
#pragma unroll 1
    for (int round = 0; round < 4; ++round) {
#pragma unroll
      for (int which = 0; which < 4; ++which) {
        if (which != round) continue;
#pragma unroll
        for (int n = 0; n < kTileWidth / 8; ++n) {
          const float* both = sums[which / 2] + 4 * n + which % 2 * 2;
          reinterpret_cast<float2&>(staged[own_lane() / 4][8 * n + own_lane() % 4 * 2]) = {both[0], both[1]};
        }
      }
      __syncwarp();
      const int first = first_row(tile, consumer, round / 2) + 16 * own_warp() + round % 2 * 8;
#pragma unroll 1
      for (int row = 0; row < min(8, product.rows - first); row += finish_rows.kRows) {
        finish_rows(first + row, [&](int i, int col) { return staged[row + i][col]; });
      }
      __syncwarp();
    }
  }
};

}  // namespace

Tiling tiling(const Launcher& launch, int64_t cols) {
  return {kTileHeight, cluster_for(cols) * kTileWidth, launch.multiprocessors / cluster_for(cols)};
}

void product(const Launcher& launch, const Product& product) {
  with_half_type(product.dtype, [&](auto type) { launch_gemm(launch, ProductTiles<decltype(type)>(product)); });
}

}  // namespace hk::gemm::sm90
