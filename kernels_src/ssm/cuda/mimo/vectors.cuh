// b and c on their way to shared memory.
#pragma once

#include "rotation.cuh"
#include "transfers.cuh"

namespace hk::ssm::mimo {

__device__ __forceinline__ int group_of(const Chunk& chunk) {
  return chunk.head / (chunk.problem.heads / chunk.problem.groups);
}

// Copies b or c to the columns of Form::tile_col, where adjacent parts are still interleaved.
template <class T>
class VectorReader {
 public:
  __device__ __forceinline__ VectorReader(const Rows& rows, const Chunk& chunk)
      : copier_(rows, chunk, group_of(chunk), CopyShare::of_block(), chunk.rank_shift, col(),
                col() < (chunk.adjacent ? chunk.states : chunk.states / 2)) {}

  __device__ __forceinline__ void copy(Tile<kStates>& tile, const Chunk& chunk) const {
    copier_.copy(tile, chunk, !chunk.adjacent ? chunk.states / 2 : col() + 64 < chunk.states ? 64 : 0);
  }

 private:
  static __device__ __forceinline__ int col() { return CopyShare::of_block().tile_col; }

  RowCopier<T> copier_;
};

struct VectorStage {
  Tile<kStates> own, other;
};

// A sweep's two stages. Without kBoth it needs only the other side's vectors.
template <class T, Side kSide, bool kBoth>
class CopiedStages {
 public:
  __device__ __forceinline__ CopiedStages(VectorStage* stages, sm90::Barrier*, const Chunk& chunk)
      : stages_(stages),
        own_(kSide == Side::kQueries ? chunk.problem.c : chunk.problem.b, chunk),
        other_(kSide == Side::kQueries ? chunk.problem.b : chunk.problem.c, chunk) {}

  __device__ __forceinline__ void fetch(int step, const Chunk& chunk) const {
    if (kBoth) own_.copy(stages_[step % 2].own, chunk);
    other_.copy(stages_[step % 2].other, chunk);
  }

  // One group of copies must have followed that of fetch().
  __device__ __forceinline__ void wait(int) const {
    wait_for_copy_groups<1>();
    __syncthreads();
  }

 private:
  VectorStage* stages_;
  VectorReader<T> own_, other_;
};

// The same through TMA.
template <Side kSide, bool kBoth>
class MappedStages {
 public:
  __device__ __forceinline__ MappedStages(VectorStage* stages, sm90::Barrier* filled, const Chunk& chunk)
      : stages_(stages), filled_(filled), group_(uniform(group_of(chunk))) {}

  __device__ __forceinline__ void fetch(int step, const Chunk& chunk) const {
    VectorStage& stage = stages_[step % 2];
    repeat<1 + kBoth>([&](int own) {
      in_mover(own ? Mover::kOwnVectors : Mover::kOtherVectors, chunk, [&] {
        if (own) sm90::wait_for_store_reads();  // results leave from that tile
        const Tile<kStates>& tile = own ? stage.own : stage.other;
        const CUtensorMap& map = (own == (kSide == Side::kQueries) ? chunk.problem.c : chunk.problem.b).map;
        filled_[step % 2].arrive_expecting(sizeof(tile));
        repeat<kStates / 64>([&](int block) {
          const int corner[] = {block * 64, 0, chunk.first_token(), group_, chunk.sample};
          sm90::load_box_5d(tile.address() + block * kBlockBytes, map, corner, filled_[step % 2]);
        });
      });
    });
  }

  __device__ __forceinline__ void wait(int step) const {
    if (!kBoth) __syncthreads();  // a sweep without outputs counts on this one
    filled_[step % 2].wait(step / 2 % 2);
  }

 private:
  VectorStage* stages_;
  sm90::Barrier* filled_;
  int group_;
};

template <class T, Side kSide, bool kBoth, bool kMapped>
using VectorStages = std::conditional_t<kMapped, MappedStages<kSide, kBoth>, CopiedStages<T, kSide, kBoth>>;

}  // namespace hk::ssm::mimo
