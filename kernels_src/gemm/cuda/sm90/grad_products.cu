// Both GradProducts in one pass. Apart, each is bound by memory, and together they move a third fewer bytes.
//
// A thread block takes 128 columns, and its share of the labels 64 at a time. It keeps those columns of x in shared
// memory, and their gradient in registers, transposed: a half in each of two warpgroups. The two take turns at the
// other product, so that one multiplies while the other finishes its results. A cluster of two blocks shares the grads.
#include <algorithm>

#include "results.cuh"

namespace hk::gemm::sm90 {
namespace {

constexpr int kMostRows = 256, kRowBlocks = kMostRows / 64, kLabels = 64, kSlots = 3;
constexpr int kThreads = (1 + kConsumers) * kWarpgroupSize, kLoadingWarp = 0, kStoringWarp = 1;

struct Memory {
  using Block = char[kBlockBytes];

  Block x[kRowBlocks][kConsumers];
  struct Slot {
    Block grads[kRowBlocks], weight[kConsumers];
  } slots[kSlots];
  Block results[kConsumers];
  Barrier x_loaded, loaded[kSlots], consumed[kSlots];
};

struct Job {
  CUtensorMap grads, x, weight, out;
  Epilogue epilogue;
  Dtype dtype;
  float* parts;  // of grad_x: [splits, rows, width]
  int rows, width, cluster, slices, splits, all_steps;
};

// What each role of a thread block knows. The splits take turns along the labels.
class Share {
 public:
  __device__ __forceinline__ Share(Memory& memory, const Job& job)
      : memory_(memory),
        job_(job),
        split_(blockIdx.x / job.slices),
        col_(blockIdx.x % job.slices * kTileWidth),
        steps_(ceil_div(job.all_steps - split_, job.splits)) {}

  __device__ __forceinline__ void load() const {
    memory_.x_loaded.arrive_expecting(sizeof(memory_.x));
    for (int i = 0; i < kRowBlocks * kConsumers; ++i) {
      load_box(shared_address(memory_.x[i / 2][i % 2]), job_.x, {0, i / 2 * 64, col_ + i % 2 * 64}, memory_.x_loaded);
    }
    for (int step = 0; step < steps_; ++step) {
      Memory::Slot& slot = memory_.slots[step % kSlots];
      Barrier& loaded = memory_.loaded[step % kSlots];
      memory_.consumed[step % kSlots].wait(step / kSlots % 2 ^ 1);
      loaded.arrive_expecting(sizeof(slot));
      for (int block = cluster_rank(); block < kRowBlocks; block += job_.cluster) {
        const uint32_t target = shared_address(slot.grads[block]);
        const Corner corner{0, first_label(step), 64 * block};
        job_.cluster == 1 ? load_box(target, job_.grads, corner, loaded)
                          : load_box_for_pair(target, job_.grads, corner, loaded);
      }
      for (int half : {0, 1}) load_box(shared_address(slot.weight[half]), job_.weight, corner(step, half), loaded);
    }
  }

  __device__ __forceinline__ void store() const {
    for (int step = 0; step < steps_; ++step) {
      results_free(step % 2).signal();
      results_ready(step % 2).wait();
      if (elect_one()) {
        for (int half : {0, 1}) store_box(job_.out, corner(step, half), shared_address(memory_.results[half]));
        wait_for_store_reads();
      }
      __syncwarp();
    }
  }

  template <class T>
  __device__ __forceinline__ void consume(int id) const {
    const Finish finish(job_.epilogue, job_.dtype);
    float grad_x[kMostRows / 2] = {};
    memory_.x_loaded.wait(0);
#pragma unroll 1
    for (int step = 0; step < steps_; ++step) {
      memory_.loaded[step % kSlots].wait(step / kSlots % 2);
      if (step % 2 == id) {
        take_turn<T>(grad_x, finish, step, id);
      } else {
        start_grad_x<T>(grad_x, step, id);
        release(grad_x, step);
      }
    }
    store_part(grad_x, id);
  }

 private:
  static __device__ __forceinline__ Handshake results_free(int id) { return {1 + id}; }
  static __device__ __forceinline__ Handshake results_ready(int id) { return {1 + kConsumers + id}; }

  // The last labels come first, because making their grads has left them in L2.
  __device__ __forceinline__ int first_label(int step) const {
    return (job_.all_steps - 1 - step * job_.splits - split_) * kLabels;
  }

  __device__ __forceinline__ Corner corner(int step, int half) const {
    return {0, first_label(step), col_ + 64 * half};
  }

  template <class T>
  __device__ __forceinline__ void take_turn(float (&grad_x)[kMostRows / 2], const Finish& finish, int step,
                                            int id) const {
    const Memory::Slot& slot = memory_.slots[step % kSlots];
    const uint64_t grads = describe_tile(shared_address(slot.grads)), x = describe_tile(shared_address(memory_.x));
    BlockSums sums;
    begin_products();
#pragma unroll
    for (int i = 0; i < kMostRows / kSliceDepth; ++i) {
      const int block = i / 4 * kBlockBytes / 16, slice = i % 4;
      start_product<T, kTileWidth, Major::kDepth, Major::kWidth>(
          sums, grads + block + slice * kSliceStep<Major::kDepth>,
          x + kConsumers * block + slice * kSliceStep<Major::kWidth>, i > 0);
    }
    commit_products();
    start_grad_x<T>(grad_x, step, id);
    wait_for_products<1>();
    pin(sums);
    combine<T>(sums, finish, shared_address(slot.weight));
    release(grad_x, step);

    if (finish.stochastic) round_stochastically<T>(sums, finish, first_label(step), col_);
    results_free(id).wait();
    put_sums<T>(sums, shared_address(memory_.results));
    publish_tiles();
    results_ready(id).signal();
  }

  template <class T>
  __device__ __forceinline__ void start_grad_x(float (&grad_x)[kMostRows / 2], int step, int id) const {
    const Memory::Slot& slot = memory_.slots[step % kSlots];
    const uint64_t weight = describe_tile(shared_address(slot.weight[id])),
                   grads = describe_tile(shared_address(slot.grads));
    begin_products();
#pragma unroll
    for (int slice = 0; slice < kLabels / kSliceDepth; ++slice) {
      const int offset = slice * kSliceStep<Major::kWidth>;
      start_product<T, kMostRows, Major::kWidth, Major::kWidth>(grad_x, weight + offset, grads + offset, true);
    }
    commit_products();
  }

  // Waits for that product. Then each warp tells each block of the cluster that it has done with the slot.
  __device__ __forceinline__ void release(float (&grad_x)[kMostRows / 2], int step) const {
    wait_for_products<0>();
    pin(grad_x);
    __syncwarp();
    if (own_lane() < job_.cluster) memory_.consumed[step % kSlots].arrive_at(own_lane());
  }

  __device__ __forceinline__ void store_part(const float (&grad_x)[kMostRows / 2], int id) const {
    const int first_row = own_lane() % 4 * 2, first_col = col_ + 64 * id + own_row(0);
    float* first = job_.parts + (int64_t(split_) * job_.rows + first_row) * job_.width + first_col;
#pragma unroll
    for (int i = 0; i < kMostRows / 2; ++i) {
      const int row = i / 4 * 8 + i % 2, col = i / 2 % 2 * 8;
      if (first_row + row < job_.rows && first_col + col < job_.width) first[row * job_.width + col] = grad_x[i];
    }
  }

  Memory& memory_;
  const Job& job_;
  const int split_, col_, steps_;
};

template <class T>
__global__ void __launch_bounds__(kThreads, 1) grad_products(const __grid_constant__ Job job) {
  extern __shared__ __align__(1024) char shared_memory[];
  auto& memory = *reinterpret_cast<Memory*>(shared_memory);
  const int warp = __shfl_sync(kAllLanes, threadIdx.x / kWarpSize, 0);
  if (threadIdx.x == 0) {
    memory.x_loaded.init(1);
    for (int slot = 0; slot < kSlots; ++slot) {
      memory.loaded[slot].init(1);
      memory.consumed[slot].init(job.cluster * kConsumers * kWarpsPerGroup);
    }
    publish_barriers();
  }
  cluster_sync();
  follow_previous_kernel();

  const Share share(memory, job);
  if (warp >= kWarpsPerGroup) {
    take_registers<232>();
    share.consume<T>(warp / kWarpsPerGroup - 1);
  } else {
    give_up_registers<40>();
    if (warp == kLoadingWarp && elect_one()) share.load();
    if (warp == kStoringWarp) share.store();
    __syncwarp();
  }
  cluster_sync();  // the other block may still signal this one's barriers
}

}  // namespace

bool in_one_pass(const Launcher& launch, const GradProducts& products) {
  const Factor grads(products.grads), x(products.x), weight(products.weight), out(products.out);
  const int64_t slices = ceil_div(products.x.cols, kTileWidth);
  const bool aligned = x.aligned() && weight.aligned() && out.aligned() && products.x.cols % kVectorSize == 0;
  if (!aligned || products.x.rows > kMostRows || slices > launch.multiprocessors) return false;

  constexpr int kLeastSteps = 4;  // of a split, which writes a part as large as three steps' operands
  const int all_steps = ceil_div(products.grads.rows, kLabels);
  const int splits = std::clamp<int>(all_steps / kLeastSteps, 1, launch.multiprocessors / slices);
  const Job job{.grads = map_of(grads),
                .x = map_of(x),
                .weight = map_of(weight),
                .out = map_of(out),
                .epilogue = products.epilogue,
                .dtype = products.x.dtype,
                .parts = launch.context.scratch<float>(splits * products.x.rows * products.x.cols),
                .rows = int(products.x.rows),
                .width = int(products.x.cols),
                .cluster = slices % 2 ? 1 : 2,
                .slices = int(slices),
                .splits = splits,
                .all_steps = all_steps};
  with_half_type(job.dtype, [&](auto type) {
    launch(grad_products<decltype(type)>, {slices * splits, kThreads, sizeof(Memory), job.cluster}, job);
  });
  add_splits(launch, job.parts, splits, job.dtype, products.grad_x, products.x_epilogue);
  return true;
}

}  // namespace hk::gemm::sm90
