// How a sweep loads a head's values and stores its results: by each warp's own copies, or through TMA. That takes
// no registers, and spares the L1 cache, whose bandwidth bounds a sweep.
#pragma once

#include "rows.cuh"

namespace hk::ssm::mimo {

#ifdef __CUDA_ARCH_FEAT_SM90_ALL
template <Model kModel>
constexpr bool kHasMaps = kModel != Model::kAny;
#else
template <Model kModel>
constexpr bool kHasMaps = false;
#endif

// The warp that starts each kind of transfer. They are spread out, because the others wait for it at the next barrier.
enum class Mover { kOtherVectors, kValues, kExtras, kOwnVectors, kResults = kOwnVectors };

// Runs a function in one thread of that warp.
template <class Function>
__device__ __forceinline__ void in_mover(Mover mover, const Chunk& chunk, Function function) {
  if (chunk.warp != int(mover)) return;
  if (sm90::elect_one()) function();
  __syncwarp();  // merged with the test above, the election would no longer tell the compiler that one thread is left
}

// Loads the chunks in the sweep's order. A thread must wait for its group of copies, too.
template <class T, bool kMapped>
class TileLoader {
 public:
  __device__ __forceinline__ TileLoader(const MappedRows& rows, const Chunk& first, By by, sm90::Barrier&, Mover)
      : copier_(rows, first, by, CopyShare::of_warp()) {}

  // Also brings the next chunk to L2.
  __device__ __forceinline__ void start(Tile<kWidth>& tile, const Chunk& chunk, const Chunk& next) const {
    copier_.copy(tile, chunk);
    copier_.announce(next);
  }

  __device__ __forceinline__ void wait(const Chunk&) const {}

 private:
  RowCopier<T> copier_;
};

struct Corner {
  int at[5];

  __device__ __forceinline__ Corner(const MappedRows& rows, const Chunk& chunk)
      : at{0, 0, chunk.first_token() - rows.first_token, chunk.head, chunk.sample} {}
};

template <class T>
class TileLoader<T, true> {
 public:
  __device__ __forceinline__ TileLoader(const MappedRows& rows, const Chunk& first, By by, sm90::Barrier& filled,
                                        Mover mover)
      : rows_(rows),
        filled_(filled),
        mover_(mover),
        first_(first.index),
        bytes_((by == By::kRow ? kRows : first.token(kRows)) * kSwizzleBytes) {}

  __device__ __forceinline__ void start(Tile<kWidth>& tile, const Chunk& chunk, const Chunk& next) const {
    in_mover(mover_, chunk, [&] {
      filled_.arrive_expecting(bytes_);
      sm90::load_box_5d(tile.address(), rows_.map, Corner(rows_, chunk).at, filled_);
      sm90::prefetch_box_5d(rows_.map, Corner(rows_, next).at);
    });
  }

  __device__ __forceinline__ void wait(const Chunk& chunk) const { filled_.wait((chunk.index ^ first_) & 1); }

 private:
  const MappedRows& rows_;
  sm90::Barrier& filled_;
  Mover mover_;
  int first_, bytes_;
};

// Stores transposed results, which pass through a tile. send() follows put() and share_tiles().
template <class T, bool kMapped>
class TileStorer {
 public:
  __device__ __forceinline__ TileStorer(const MappedRows& rows, const Chunk& first, By by)
      : rows_(rows), by_(by), copier_(rows, first, by, CopyShare::of_warp()) {}

  __device__ __forceinline__ void put(const Operand<T, kRows>& columns, Tile<kWidth>& tile, const Chunk& chunk) const {
    by_ == By::kRow ? columns.write_transposed(tile)
                    : sum_by_token(columns, chunk).write_transposed(tile, chunk.token(kRows));
    if constexpr (!kMapped) {
      __syncwarp();
      copier_.copy_back(tile, chunk);
    }
  }

  __device__ __forceinline__ void send(const Tile<kWidth>& tile, const Chunk& chunk) const {
    if constexpr (kMapped) {
      in_mover(Mover::kResults, chunk, [&] { sm90::store_box_5d(rows_.map, Corner(rows_, chunk).at, tile.address()); });
    }
  }

 private:
  struct NoCopier {
    __device__ __forceinline__ NoCopier(const Rows&, const Chunk&, By, CopyShare) {}
  };

  const MappedRows& rows_;
  By by_;
  std::conditional_t<kMapped, NoCopier, RowCopier<T>> copier_;
};

}  // namespace hk::ssm::mimo
