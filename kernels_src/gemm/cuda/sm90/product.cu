// A product on wgmma.
#include "results.cuh"

namespace hk::gemm::sm90 {
namespace {

// Results in 16 bits take one stage for each block of rows. With aligned rows they go out by TMA, and if they are read
// too, they come in to that stage while the product runs. All others are stored by the consumers.
template <class T>
struct ProductTiles : Factors {
  CUtensorMap out{};
  Product product;
  bool by_tma, by_blocks;

  explicit ProductTiles(const Product& product)
      : Factors(product.a, product.b, product.cols, {product.rows, product.steps, product.splits}, product.live),
        product(product) {
    const Factor lines(product.out);
    const bool narrow = product.out.dtype != Dtype::kFloat32 && product.out.row_major();
    by_tma = narrow && lines.aligned() && product.cols % 8 == 0;
    by_blocks = by_tma || (narrow && product.epilogue.beta.value == 0);
    if (by_tma) out = map_of(lines);
  }

  __device__ __forceinline__ int result_stages() const { return by_blocks ? 2 : 1; }

  static __device__ __forceinline__ Corner corner(const Tile& tile, int consumer, int block, int right) {
    return {0, first_row(tile, consumer, block), tile.col() + 64 * right};
  }

  __device__ __forceinline__ void load_results(Loader<TileRing>& loader, const Tile& tile, int block) const {
    if (!by_tma || product.epilogue.beta.value == 0) return loader.leave_for_results();
    loader.fill_results(2 * kBlockBytes, [&](int consumer, uint32_t target, Barrier& loaded) {
      for (int right = 0; right < 2; ++right) {
        load_box(target + right * kBlockBytes, out, corner(tile, consumer, block, right), loaded);
      }
    });
  }

  __device__ __forceinline__ void consume(Consumer<TileRing>& consumer, const Tile& tile) const {
    const Finish finish(product.epilogue, product.out.dtype);
    Sums sums = {};
    with_majors(product, [&]<Major kMajorA, Major kMajorB>() {
      consumer.template multiply<T, kTileWidth, kMajorA, kMajorB>(sums, tile.steps, false);
    });
    if (!by_blocks) {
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
  __device__ __forceinline__ void put_block(uint32_t target, BlockSums& sums, const Finish& finish, int row,
                                            int col) const {
    combine<T>(sums, finish, target);
    if (finish.sigmoid) {
#pragma unroll
      for (int i = 0; i < kTileWidth / 2; i += 4) sigmoids(sums[i], sums[i + 1], sums[i + 2], sums[i + 3]);
    }
    if (finish.stochastic) round_stochastically<T>(sums, finish, row, col);
    put_sums<T>(sums, target);
    if (by_tma) return;
    __syncwarp();
    store_unaligned(target, product.out, row, col);
  }

  // Each warp passes eight rows at a time through its own part of the stage.
  __device__ __forceinline__ void store_rows(const Results& results, const Sums& sums, const Finish& finish,
                                             const Tile& tile, int consumer) const {
    using Staged = float[8][kTileWidth + 8];
    static_assert(kWarpsPerGroup * sizeof(Staged) <= kResultBytesInStage);
    Staged& staged = static_cast<Staged*>(__cvta_shared_to_generic(results.in_stage))[warp_in_group()];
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
      const int first = first_row(tile, consumer, round / 2) + 16 * warp_in_group() + round % 2 * 8;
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
