// b and c on their way to shared memory.
#pragma once

#include "rotation.cuh"
#include "rows.cuh"

namespace hk::ssm::mimo {

__device__ __forceinline__ int group_of(const Chunk& chunk) {
  return chunk.head / (chunk.problem.heads / chunk.problem.groups);
}

// Copies b or c. With adjacent pairing, the parts of eight angles stay interleaved in their two places.
template <class T>
class VectorReader {
 public:
  __device__ __forceinline__ VectorReader(const Rows& rows, const Chunk& chunk)
      : copier_(rows, chunk, group_of(chunk), CopyShare::of_block(), chunk.rank_shift, stored_col(chunk, angle(), 0),
                2 * angle() < chunk.states) {}

  __device__ __forceinline__ void copy(Tile<kStates>& tile, const Chunk& chunk) const {
    copier_.copy(tile, chunk, chunk.adjacent ? 8 : chunk.states / 2);
  }

 private:
  static __device__ __forceinline__ int angle() { return CopyShare::of_block().tile_col; }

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

// The same through the tensor memory accelerator, which takes no registers, and lets a warp go on without the others.
template <Side kSide>
class MappedStages {
 public:
  __device__ __forceinline__ MappedStages(VectorStage* stages, sm90::Barrier* filled, const Chunk& chunk)
      : stages_(stages), filled_(filled), group_(uniform(group_of(chunk))) {
    if (threadIdx.x < 2) filled[threadIdx.x].init(1);
    share_tiles();
  }

  // Left to the last warp, because the first one makes the decays.
  __device__ __forceinline__ void fetch(int step, const Chunk& chunk) const {
    if (uniform(warp_in_group()) != kWarps - 1 || !sm90::elect_one()) return;
    VectorStage& stage = stages_[step % 2];
    filled_[step % 2].arrive_expecting(sizeof(VectorStage));
    repeat<2 * kStates / 64>([&](int n) {
      const bool own = n / 2;
      const CUtensorMap& map = own == (kSide == Side::kQueries) ? chunk.problem.c_map : chunk.problem.b_map;
      const int corner[] = {n % 2 * 64, 0, chunk.first_token(), group_, chunk.sample};
      sm90::load_box_5d((own ? stage.own : stage.other).address() + n % 2 * kBlockBytes, map, corner,
                        filled_[step % 2]);
    });
  }

  __device__ __forceinline__ void wait(int step) const { filled_[step % 2].wait(step / 2 % 2); }

 private:
  VectorStage* stages_;
  sm90::Barrier* filled_;
  int group_;
};

#ifdef __CUDA_ARCH_FEAT_SM90_ALL
template <class T, Side kSide, bool kBoth, bool kUsual>
using VectorStages = std::conditional_t<kBoth && kUsual, MappedStages<kSide>, CopiedStages<T, kSide, kBoth>>;
#else
template <class T, Side kSide, bool kBoth, bool kUsual>
using VectorStages = CopiedStages<T, kSide, kBoth>;
#endif

}  // namespace hk::ssm::mimo
