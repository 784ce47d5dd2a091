// A packed linear layer on tens of rows. Its codes go from global memory to the fragments of mma.sync, a
// strip at a time, and the rows of x pass through shared memory.
//
// A block makes a tile of 128 outputs for kRows rows. Its teams of four warps share out the strips. With few tiles,
// several blocks do too (split-K), and a second kernel adds their sums in a fixed order.
#include <algorithm>

#include "common/cuda/strip.cuh"
#include "cuda/packed_tiles.cuh"

namespace hk::gemm {
namespace {

constexpr int kWarpStrips = 2, kLaneRows = 2 * kWarpStrips;  // a warp's strips lie one above the other
constexpr int kTileOutputs = kWarpsPerGroup * kWarpStrips * kStripRows;
constexpr int kStages = 2;
constexpr int kLineVectors = kStripCols / kVectorSize, kLineBytes = 16 * kLineVectors;  // of a row of x in a stage
constexpr int kFinishThreads = 256;

// The teams that an SM's registers hold. FP8 has longer codes than the others, and NVFP4 more scales.
HK_HOST_DEVICE constexpr int most_teams(Format format, int rows) {
  return rows > 32 && (format == Format::kFp8 || format == Format::kNvfp4) ? 2 : 3;
}

// A team's memory holds its stages, and at last its sums.
HK_HOST_DEVICE constexpr int team_bytes(int rows) { return kStages * rows * kLineBytes; }
static_assert(team_bytes(1) == kTileOutputs * sizeof(float));

// Eight lanes read a vector of each of four chunks in two rows. This order puts those in different banks.
__device__ __forceinline__ uint32_t place_in_stage(int row, int vector) {
  return row * kLineBytes + (vector ^ (vector / 8 + row % 2 * 2)) * 16;
}

// The same for a team's sums, in floats.
__device__ __forceinline__ int place_of_sum(int row, int output) {
  return row * kTileOutputs + (output ^ (row / 2 % 4 * 8));
}

// Teams that don't wait for each other drift apart, so that one multiplies while another decodes. A barrier whose
// number is a variable would take all 16 of the block's.
__device__ __forceinline__ void sync_team() {
  if (threadIdx.y == 0) asm volatile("bar.sync 1, %0;" ::"n"(kWarpgroupSize) : "memory");
  if (threadIdx.y == 1) asm volatile("bar.sync 2, %0;" ::"n"(kWarpgroupSize) : "memory");
  if (threadIdx.y == 2) asm volatile("bar.sync 3, %0;" ::"n"(kWarpgroupSize) : "memory");
}

// A lane's chunk of each of its rows. Past the end of a row its last chunk is read again, and meets zeros.
template <Format kFormat>
struct LaneChunks {
  ChunkCodes<kFormat> codes[kLaneRows];
  ChunkScales scales[kLaneRows];

  __device__ __forceinline__ void load(const PackedWeights& weight, const PackedRow (&rows)[kLaneRows], int strip) {
    const int col = min(strip_col(strip), weight.cols - kChunk);
    repeat<kLaneRows>([&](int i) {
      const uint4* source = reinterpret_cast<const uint4*>(rows[i].codes_at<kFormat>(col));
      repeat<ChunkCodes<kFormat>::kLoads>([&](int n) { codes[i].loads[n] = __ldg(source + n); });
    });
    with_scale_word<kFormat>(weight.scale_type, [&]<class Word>(Word) {
      repeat<kLaneRows>([&](int i) { scales[i].template load<kFormat>(weight, rows[i].scales<Word>(weight), col); });
    });
  }
};

// A team starts to copy a strip's columns of x. Rows and columns that x lacks become zeros.
template <class T, int kRows>
__device__ __forceinline__ void load_inputs(uint32_t stage, const PackedLinear& call, int first_row, int strip) {
  constexpr int kPassRows = kWarpgroupSize / kLineVectors;
  const int vector = threadIdx.x % kLineVectors, row = threadIdx.x / kLineVectors, depth = call.weight.cols;
  const int col = strip * kStripCols + vector * kVectorSize, rows = call.rows - first_row;
  const T* x = static_cast<const T*>(call.x) + int64_t(first_row) * depth + min(col, depth - kVectorSize);
  repeat<kRows / kPassRows>([&](int pass) {
    const int line = row + pass * kPassRows;
    copy_async(stage + place_in_stage(row, vector) + pass * kPassRows * kLineBytes,
               row_address(reinterpret_cast<const char*>(x), min(line, rows - 1), depth * sizeof(T)),
               line < rows && col < depth);
  });
}

template <class T, Format kFormat, int kTiles>
__device__ __forceinline__ void multiply_strips(float (&sums)[kWarpStrips][kTiles][4], const PackedWeights& weight,
                                                const LaneChunks<kFormat>& chunks, uint32_t stage) {
  ChunkFactors<T, kFormat> factors[kLaneRows];
  repeat<kLaneRows>([&](int i) { factors[i] = ChunkFactors<T, kFormat>::of(weight, chunks.scales[i]); });
  repeat<kChunkVectors>([&](int vector) {
    uint4 values[kLaneRows];
    repeat<kLaneRows>([&](int i) { values[i] = chunks.codes[i].decoded(vector, factors[i]); });
    const uint32_t inputs = stage + place_in_stage(strip_row(0), own_lane() % 4 * kChunkVectors + vector);
    repeat<kTiles>([&](int tile) {
      const uint4 x = load_shared(inputs + tile * kInputsPerMma * kLineBytes);
      repeat<kWarpStrips>([&](int i) { multiply_vectors<T>(sums[i][tile], values[2 * i], values[2 * i + 1], x); });
    });
  });
}

// `parts` is [splits, rows, outputs], or null if there is one split.
template <class T, Format kFormat, int kRows>
__global__ void __launch_bounds__(most_teams(kFormat, kRows) * kWarpgroupSize)
    packed_tiles_kernel(const __grid_constant__ PackedLinear call, int splits, float* parts) {
  constexpr int kTiles = kRows / kInputsPerMma, kStageBytes = kRows * kLineBytes;
  extern __shared__ __align__(128) float memory[];
  const PackedWeights& weight = call.weight;
  const int teams = blockDim.y, team = threadIdx.y, row_tiles = ceil_div(call.rows, kRows);
  const int split = blockIdx.x % splits, tile = blockIdx.x / splits;
  const int first_row = tile % row_tiles * kRows, first_output = tile / row_tiles * kTileOutputs;
  const auto own_output = [&](int i) { return warp_in_group() * kWarpStrips * kStripRows + strip_row(i); };
  const int strips = ceil_div(weight.cols, kStripCols), step = splits * teams;
  const uint32_t stages = shared_address(memory) + team * team_bytes(kRows);
  follow_previous_kernel();

  PackedRow rows[kLaneRows];
  repeat<kLaneRows>([&](int i) {
    rows[i] = PackedRow::at<kFormat>(weight, 0, min(first_output + int(own_output(i)), weight.rows - 1));
  });
  LaneChunks<kFormat> next;
  const auto load = [&](int strip, int stage) {
    if (strip >= strips) return;
    next.load(weight, rows, strip);
    load_inputs<T, kRows>(stages + stage * kStageBytes, call, first_row, strip);
  };
  float sums[kWarpStrips][kTiles][4] = {};
  load(split * teams + team, 0);
#pragma unroll 1
  for (int strip = split * teams + team, stage = 0; strip < strips; strip += step, stage ^= 1) {
    wait_for_copies();
    sync_team();
    const LaneChunks<kFormat> chunks = next;
    load(strip + step, stage ^ 1);
    multiply_strips<T>(sums, weight, chunks, stages + stage * kStageBytes);
  }

  __syncthreads();
  repeat<kLaneRows>([&](int i) {
    repeat<2 * kTiles>([&](int n) {
      const int row = n / 2 * kInputsPerMma + own_lane() % 4 * 2 + n % 2;
      memory[place_of_sum(team * kRows + row, own_output(i))] = sums[i / 2][n / 2][i % 2 * 2 + n % 2];
    });
  });
  __syncthreads();
  const int output = first_output + threadIdx.x;
  if (output >= weight.rows) return;
  const float bias = call.bias && split == 0 ? float(static_cast<const T*>(call.bias)[output]) : 0;
#pragma unroll 4
  for (int row = team; row < min(kRows, call.rows - first_row); row += teams) {
    float sum = bias;
    repeat<most_teams(kFormat, kRows)>([&](int other) {
      if (other < teams) sum += memory[place_of_sum(other * kRows + row, threadIdx.x)];
    });
    const int64_t at = (int64_t(split) * call.rows + first_row + row) * weight.rows + output;
    parts ? void(parts[at] = sum) : void(static_cast<T*>(call.out)[at] = T(sum));
  }
}

template <class T>
__global__ void __launch_bounds__(kFinishThreads) add_splits(const float* parts, int splits, int count, T* out) {
  follow_previous_kernel();
  const int at = blockIdx.x * kFinishThreads + threadIdx.x;
  if (at >= count) return;
  float sum = 0;
#pragma unroll 4
  for (int split = 0; split < splits; ++split) sum += parts[split * count + at];
  out[at] = T(sum);
}

template <class T, Format kFormat, int kRows>
void launch_tiles(const Launcher& launch, const PackedLinear& call) {
  const int64_t tiles = int64_t(ceil_div(call.rows, kRows)) * ceil_div(call.weight.rows, kTileOutputs);
  const int strips = ceil_div(call.weight.cols, kStripCols);
  // Where the tiles suffice, an SM's teams are separate blocks, which overlap each other's starts and ends.
  const int teams = tiles >= 2 * launch.multiprocessors ? 1 : std::min(most_teams(kFormat, kRows), strips);
  const int splits = std::clamp<int>(launch.multiprocessors / tiles, 1, strips / teams);
  const int64_t count = int64_t(call.rows) * call.weight.rows;
  float* parts = splits > 1 ? launch.context.scratch<float>(splits * count) : nullptr;
  launch(packed_tiles_kernel<T, kFormat, kRows>, {tiles * splits, kWarpgroupSize, teams * team_bytes(kRows), 1, teams},
         call, splits, parts);
  if (!parts) return;
  launch(add_splits<T>, {ceil_div(count, kFinishThreads), kFinishThreads}, parts, splits, int(count),
         static_cast<T*>(call.out));
}

}  // namespace

void packed_tiles(const Launcher& launch, const PackedLinear& call) {
  with_half_type(call.dtype, [&]<class T>(T) {
    with_format(call.weight.format, [&](auto tag) {
      (call.rows <= 32 ? launch_tiles<T, tag.value, 32> : launch_tiles<T, tag.value, 64>)(launch, call);
    });
  });
}

}  // namespace hk::gemm
