// The ring of shared-memory stages in a warp-specialised GEMM, and what each role does with it.
//
// A tile is sums[256, N] = a[256, K] @ b[N, K].T. It takes one stage for each 64 of K, and then one or more stages
// that nothing is loaded into: the consumers put their results there, and go on to the next tile while another warp
// stores them. A cluster of two blocks shares `a`. If `a` is packed, its blocks hold codes and factors, and the
// consumers decode them in registers.
#pragma once

#include "common/cuda/sm90/mailbox.cuh"
#include "common/cuda/sm90/tma.cuh"
#include "common/cuda/sm90/wgmma.cuh"

// For a large lambda. With any call left in a kernel, the compiler makes each product wait for the one before.
#define HK_INLINE __attribute__((always_inline))

namespace hk::sm90 {

// The compiler can't see through this, so it keeps the number in a register. Reading a thread's index again is slow.
__device__ __forceinline__ uint32_t opaque(uint32_t number) { return __shfl_sync(kAllLanes, number, own_lane()); }

constexpr int kConsumers = 2;  // multiplying warpgroups, each with two blocks of `a`
constexpr int kBlocksOfA = 2 * kConsumers;
constexpr int kTileHeight = kBlocksOfA * 64;
constexpr int kStages = 4;

// A consumer's results fill its half of a stage first, and then a spare area of its own.
constexpr int kResultBytesInStage = 24 * 1024;

template <class Tile, int kMaxWidth>
struct Ring {
  struct Stage {
    char a[kBlocksOfA][kBlockBytes];
    char b[kMaxWidth * kSwizzleBytes];
  };
  static_assert(sizeof(Stage) >= kConsumers * kResultBytesInStage);
  static constexpr int kSpareBytes = 2 * kMaxWidth * kSwizzleBytes - kResultBytesInStage;

  alignas(1024) Stage stages[kStages];
  char spare[kConsumers][kSpareBytes];
  Barrier loaded[kStages], consumed[kStages];
  TileMailbox<Tile> mailbox;
};

// Where one consumer's results lie.
struct Results {
  uint32_t in_stage, in_spare;

  __device__ __forceinline__ uint32_t at(int offset) const {
    return offset < kResultBytesInStage ? in_stage + offset : in_spare + (offset - kResultBytesInStage);
  }
};

// Every role walks the same sequence of stages.
template <class Ring>
class Role {
 public:
  __device__ __forceinline__ Role(Ring& ring, int cluster) : ring_(ring), cluster_(cluster) {}

 protected:
  __device__ __forceinline__ void advance(int stages = 1) { position_ += stages; }
  __device__ __forceinline__ uint32_t index() const { return position_ % kStages; }
  __device__ __forceinline__ typename Ring::Stage& stage() const { return ring_.stages[index()]; }
  __device__ __forceinline__ Barrier& loaded() const { return ring_.loaded[index()]; }
  __device__ __forceinline__ void wait_until_loaded() const { loaded().wait(position_ / kStages % 2); }
  __device__ __forceinline__ void wait_until_free() const { ring_.consumed[index()].wait(position_ / kStages % 2 ^ 1); }

  __device__ __forceinline__ Results results(int consumer) const {
    return {shared_address(&stage()) + consumer * kResultBytesInStage, shared_address(ring_.spare[consumer])};
  }
  __device__ __forceinline__ Handshake results_ready(int consumer) const {
    return {1 + consumer * kStages + int(index())};
  }
  static __device__ __forceinline__ Handshake spare_free(int consumer) { return {1 + kConsumers * kStages + consumer}; }

  Ring& ring_;
  int cluster_;

 private:
  uint32_t position_ = 0;
};

// One thread. It starts the TMA loads.
template <class Ring>
class Loader : public Role<Ring> {
 public:
  using Role<Ring>::Role;

  // Takes the next stage, into which `a` and this many bytes of `b` will come. corner(block) locates a block of `a`,
  // which has fewer bytes if it is packed.
  template <class Locate>
  __device__ __forceinline__ void load_a(const CUtensorMap& map, int bytes_of_b, Locate corner,
                                         int block_bytes = kBlockBytes) {
    this->wait_until_free();
    this->loaded().arrive_expecting(kBlocksOfA * block_bytes + bytes_of_b);
    if (this->cluster_ == 1) {
#pragma unroll
      for (int block = 0; block < kBlocksOfA; ++block) {
        load_box(shared_address(this->stage().a[block]), map, corner(block), this->loaded());
      }
    } else {
#pragma unroll
      for (int i = 0; i < kBlocksOfA / 2; ++i) {
        const int block = 2 * i + cluster_rank();
        load_box_for_pair(shared_address(this->stage().a[block]), map, corner(block), this->loaded());
      }
    }
  }

  __device__ __forceinline__ void load_b(int offset, const CUtensorMap& map, Corner corner) {
    load_box(shared_address(this->stage().b) + offset, map, corner, this->loaded());
  }

  __device__ __forceinline__ void finish_step() { this->advance(); }

  __device__ __forceinline__ void leave_for_results() {
    this->wait_until_free();
    this->loaded().arrive_expecting(0);
    this->advance();
  }

  // The same, but load(consumer, address, barrier) first brings this many bytes to each consumer's half of the stage.
  template <class Load>
  __device__ __forceinline__ void fill_results(int bytes, Load load) {
    this->wait_until_free();
    this->loaded().arrive_expecting(kConsumers * bytes);
    repeat<kConsumers>([&](int consumer) { load(consumer, this->results(consumer).in_stage, this->loaded()); });
    this->advance();
  }
};

// A warpgroup. It fills `b` with copy_async, for rows that TMA can't find, and writes the factors of a packed `a`.
template <class Ring>
class Gatherer : public Role<Ring> {
 public:
  __device__ __forceinline__ Gatherer(Ring& ring, int cluster, bool is_packed)
      : Role<Ring>(ring, cluster), is_packed_(is_packed) {}

  // write(block) gets one block of `a` for each warp.
  template <class Copy, class Write>
  __device__ __forceinline__ void step(Copy copy, Write write) {
    this->wait_until_free();
    copy(shared_address(this->stage().b));
    this->loaded().arrive_after_copies();
    if (is_packed_) {
      write(shared_address(this->stage().a) + own_block_);
      this->loaded().arrive();
    }
    this->advance();
  }

  template <class Copy>
  __device__ __forceinline__ void step(Copy copy) {
    step(copy, [](uint32_t) {});
  }

  __device__ __forceinline__ void leave_for_results() {
    step([](uint32_t) {});
  }

 private:
  bool is_packed_;
  uint32_t own_block_ = opaque(warp_in_group() * kBlockBytes);
};

// A warpgroup. It multiplies, and writes results to shared memory.
template <class Ring>
class Consumer : public Role<Ring> {
 public:
  __device__ __forceinline__ Consumer(Ring& ring, int cluster, int id) : Role<Ring>(ring, cluster), id(id) {}

  // Runs `steps` whole stages. Without `keep`, the old sums are ignored.
  template <class T, int kWidth, Major kMajorA, Major kMajorB, int kCount>
  __device__ __forceinline__ void multiply(float (&sums)[2][kCount], int steps, bool keep) {
    int previous = -1;
#pragma unroll 1
    do {
      this->wait_until_loaded();
      begin_products();
#pragma unroll
      for (int slice = 0; slice < kStepDepth / kSliceDepth; ++slice) {
        start_slice<T, kWidth, kMajorA, kMajorB>(sums, slice, keep || slice > 0);
      }
      commit_products();
      wait_for_products<1>();
      release(previous);
      previous = this->index();
      this->advance();
      keep = true;
    } while (--steps > 0);
    wait_for_products<0>();
    release(previous);
    pin(sums[0]);
    pin(sums[1]);
  }

  // The same for a packed `a`. decode(slices, block, half) makes the fragments of half a step, while those of the
  // other half are multiplied. No product may run past the loop's end, or its fragments take registers everywhere.
  template <class T, int kWidth, int kCount, class Decode>
  __device__ __forceinline__ void multiply_packed(float (&sums)[2][kCount], int steps, bool keep, Decode decode) {
    uint32_t a[2][2][2][4];
    const auto decode_half = [&](int half) HK_INLINE {
      if (half == 0) this->wait_until_loaded();
      repeat<2>([&](int block) HK_INLINE { decode(a[half][block], this->stage().a[2 * id + block], half); });
    };
    const auto start_half = [&](int half) HK_INLINE {
      const uint64_t b = describe_tile(shared_address(this->stage().b));
      begin_products();
      repeat<4>([&](int i) HK_INLINE {
        const int block = i % 2, slice = 2 * half + i / 2;
        start_product<T, kWidth, Major::kDepth>(sums[block], a[half][block][i / 2],
                                                b + slice * kSliceStep<Major::kDepth>, keep || slice > 0);
      });
      commit_products();
    };
    decode_half(0);
#pragma unroll 1
    do {
      const int index = this->index();
      start_half(0);
      decode_half(1);
      start_half(1);
      wait_for_products<1>();
      this->advance();
      if (--steps > 0) decode_half(0);
      wait_for_products<0>();
      release(index);
      keep = true;
    } while (steps > 0);
    pin(sums[0]);
    pin(sums[1]);
  }

  // Adds the first slices of one stage, whose rest may hold anything.
  template <class T, int kWidth, Major kMajorA, Major kMajorB, int kCount>
  __device__ __forceinline__ void multiply_slices(float (&sums)[2][kCount], int slices) {
    this->wait_until_loaded();
#pragma unroll 1
    for (int slice = 0; slice < slices; ++slice) {
      begin_products();
      start_slice<T, kWidth, kMajorA, kMajorB>(sums, slice, true);
      commit_products();
      wait_for_products<0>();
    }
    release(this->index());
    this->advance();
    pin(sums[0]);
    pin(sums[1]);
  }

  // Calls write(Results) on the next stage, for the matching Storer::store.
  template <class Write>
  __device__ __forceinline__ void put_results(bool uses_spare, Write write) {
    this->wait_until_loaded();
    if (uses_spare) this->spare_free(id).wait();
    write(this->results(id));
    publish_tiles();
    this->results_ready(id).signal();
    this->advance();
  }

  __device__ __forceinline__ void finish() { this->spare_free(id).wait(); }

  const int id;

 private:
  template <class T, int kWidth, Major kMajorA, Major kMajorB, int kCount>
  __device__ __forceinline__ void start_slice(float (&sums)[2][kCount], int slice, bool keep) {
    const uint64_t a = describe_tile(shared_address(this->stage().a[2 * id])) + slice * kSliceStep<kMajorA>;
    const uint64_t b = describe_tile(shared_address(this->stage().b)) + slice * kSliceStep<kMajorB>;
    start_product<T, kWidth, kMajorA, kMajorB>(sums[0], a, b, keep);
    start_product<T, kWidth, kMajorA, kMajorB>(sums[1], a + kBlockBytes / 16, b, keep);
  }

  // Each warp tells each block of the cluster.
  __device__ __forceinline__ void release(int index) {
    const int lane = own_lane();
    if (index >= 0 && lane < this->cluster_) this->ring_.consumed[index].arrive_at(lane);
  }
};

// One warp a consumer. It sends that consumer's results to global memory, and frees their stage in its name.
template <class Ring>
class Storer : public Role<Ring> {
 public:
  __device__ __forceinline__ Storer(Ring& ring, int cluster, int consumer)
      : Role<Ring>(ring, cluster), consumer(consumer) {
    this->spare_free(consumer).signal();
  }

  __device__ __forceinline__ void skip(int steps) { this->advance(steps); }

  // One thread calls send(Results), which starts the stores.
  template <class Send>
  __device__ __forceinline__ void store(bool uses_spare, Send send) {
    this->results_ready(consumer).wait();
    if (elect_one()) {
      send(this->results(consumer));
      wait_for_store_reads();
    }
    __syncwarp();
    const int lane = own_lane();
    if (lane < kWarpsPerGroup * this->cluster_) this->ring_.consumed[this->index()].arrive_at(lane / kWarpsPerGroup);
    if (uses_spare) this->spare_free(consumer).signal();
    this->advance();
  }

  const int consumer;
};

}  // namespace hk::sm90
