// From b and c to k and q: the bias and the rotation, in 16-bit arithmetic.
//
// The angles form two bands of 32, and each warp has eight of each band, so that Mamba-3's one band is shared evenly.
#pragma once

#include "columns.cuh"

namespace hk::ssm::mimo {

constexpr int kBands = 2;

__device__ __forceinline__ int first_angle(int band) { return 32 * band + 8 * warp_in_group(); }
__device__ __forceinline__ bool turns(const Form& form, int band) {
  return 32 * band + 32 <= form.angles || (32 * band < form.angles && first_angle(band) < form.angles);
}

// The column in memory.
__device__ __forceinline__ int stored_col(const Chunk& chunk, int angle, int part) {
  return chunk.adjacent ? 2 * angle + part : angle + part * (chunk.states / 2);
}

// A warp holds its eight angles of a band as one matrix for each part and each eight rows: pair(part, 2 * n) is of
// the rows from 8 * n on. A thread has two angles of one row in it, or if kTransposed, one angle of two rows.
template <bool kTransposed>
struct BandLayout {
  static __device__ __forceinline__ int row(int i) { return kTransposed ? lane_col() + i : lane_row(); }
  static __device__ __forceinline__ int angle(int band, int i) {
    return first_angle(band) + (kTransposed ? lane_row() : lane_col() + i);
  }
};

template <class T>
using Band = Operand<T, kRows>;

__device__ __forceinline__ uint32_t band_address(const Tile<kStates>& tile, const Form& form, int band, int slice,
                                                 unsigned matrix, unsigned row) {
  const uint32_t first = tile.offset(matrix / 2 * 8 + row, form.tile_col(first_angle(0), matrix % 2));
  return tile.address() + tile.moved(first, 0, form.tile_col(32 * band, 0)) + 16 * slice * kSwizzleBytes;
}

template <class T, bool kTransposed>
__device__ __forceinline__ Band<T> read_band(const Tile<kStates>& tile, const Form& form, int band) {
  Band<T> values;
  repeat<kRows / 16>([&](int slice) {
    sm80::load_matrices<kTransposed>(values.slices[slice],
                                     band_address(tile, form, band, slice, own_lane() / 8, own_lane() % 8));
  });
  return values;
}

// The same, not transposed, from parts that are interleaved.
template <class T>
__device__ __forceinline__ Band<T> read_interleaved_band(Tile<kStates>& tile, int band) {
  Band<T> values;
  const unsigned col = 2 * (first_angle(band) + lane_col());
  repeat<kRows / 8>([&](int n) {
    const uint2 four = tile.at<uint2>(8 * n + lane_row(), col);
    values.pair(0, 2 * n) = __byte_perm(four.x, four.y, 0x5410);
    values.pair(1, 2 * n) = __byte_perm(four.x, four.y, 0x7632);
  });
  __syncwarp();
  return values;
}

template <class T>
__device__ __forceinline__ void write_band(Tile<kStates>& tile, const Form& form, int band, const Band<T>& values) {
  repeat<kRows / 16>([&](int slice) {
    write_matrices(values.slices[slice],
                   [&](unsigned matrix, unsigned row) { return band_address(tile, form, band, slice, matrix, row); });
  });
}

// A head's [ranks, states] of b_bias or c_bias, or null.
__device__ __forceinline__ const float* head_bias(const float* all, const Chunk& chunk) {
  return (chunk.known || all) ? all + unsigned(chunk.head * chunk.ranks * chunk.states) : nullptr;
}

// The thread's share of a band of that, by part. Loads start at construction.
template <bool kTransposed>
struct LoadedBias {
  using Layout = BandLayout<kTransposed>;
  float2 values[2];

  __device__ __forceinline__ LoadedBias(const float* bias, const Chunk& chunk, int band) {
    const unsigned first_row = chunk.rank(Layout::row(0));
    const float* first = bias + (first_row * chunk.states + stored_col(chunk, Layout::angle(0, 0), 0));
    const auto value = [&](int part, int i) {
      const bool exists = chunk.rank(Layout::row(i)) < chunk.ranks && 2 * Layout::angle(band, i) < chunk.states;
      const int ranks = kTransposed ? chunk.rank(i) : 0, angles = 32 * band + (kTransposed ? 0 : i);
      return (chunk.known ? chunk.biased : bias && exists)
                 ? first[ranks * chunk.states + stored_col(chunk, angles, part)]
                 : 0;
    };
    repeat<2>([&](int part) { values[part] = {value(part, 0), value(part, 1)}; });
  }
};

template <class T>
struct Bias {
  uint32_t pairs[2];

  template <bool kTransposed>
  __device__ __forceinline__ Bias(const LoadedBias<kTransposed>& loaded) {
    repeat<2>([&](int part) { pairs[part] = pack<T>(loaded.values[part].x, loaded.values[part].y); });
  }

  __device__ __forceinline__ void add_to(Band<T>& values) const {
    values.for_each_pair([&](uint32_t& pair, int part, int) { pair = Packed<T>::add(pair, pairs[part]); });
  }
};

struct Angles {
  float2 radians[kRows / 8];
};

// Reads the thread's angles of one head. Rows past the last token get that token's.
template <bool kTransposed>
class AngleReader {
  using Layout = BandLayout<kTransposed>;

 public:
  __device__ __forceinline__ explicit AngleReader(const Chunk& chunk)
      : source_(chunk.problem.phases + chunk.dense_start() * chunk.angles + Layout::angle(0, 0),
                chunk.problem.heads * chunk.angles) {}

  __device__ __forceinline__ Angles read(const Chunk& chunk, int band) const {
    Angles angles{};
    if (!turns(chunk, band)) return angles;
    const int first = chunk.first_token() + chunk.token(Layout::row(0));
    const auto source = [&](int tokens) {
      return source_.at(min(first + tokens, chunk.problem.length - 1)) + 32 * band;
    };
    repeat<kRows / 8>([&](int n) {
      float2& both = angles.radians[n];
      if constexpr (kTransposed) {
        both.x = *source(chunk.token(8 * n));
        both.y = chunk.rank_shift > 0 ? both.x : *source(8 * n + 1);
      } else {
        both = *reinterpret_cast<const float2*>(source(chunk.token(8 * n)));
      }
    });
    return angles;
  }

  // Brings the first band's angles to L2.
  __device__ __forceinline__ void announce(const Chunk& chunk) const {
    const int token = chunk.first_token() + threadIdx.x;
    if (threadIdx.x < chunk.token(kRows) && token < chunk.problem.length && chunk.angles) prefetch(source_.at(token));
  }

  __device__ __forceinline__ void next_head(const Form& form) { source_.move(form.angles); }

 private:
  Cursor<const float> source_;
};

// In a paired form, the cosines and the sines of each warp's eight angles, by token.
struct RotationTable {
  uint4 rows[kWarps][2][kMimoTokens];
};

// Makes that table. A lane takes four angles of one token.
class TableAngles {
 public:
  __device__ __forceinline__ explicit TableAngles(const Chunk& chunk)
      : source_(chunk.problem.phases + chunk.dense_start() * chunk.angles + first_angle(0) + own_lane() % 2 * 4,
                chunk.problem.heads * chunk.angles) {}

  __device__ __forceinline__ void load(const Chunk& chunk) {
    const int token = min(chunk.first_token() + int(own_lane() / 2), chunk.problem.length - 1);
    radians_ = *reinterpret_cast<const float4*>(source_.at(token));
  }

  template <class T>
  __device__ __forceinline__ void fill(RotationTable& table) const {
    const auto [a, b, c, d] = radians_;
    reinterpret_cast<uint2*>(table.rows[warp_in_group()][0])[own_lane()] = {pack<T>(__cosf(a), __cosf(b)),
                                                                            pack<T>(__cosf(c), __cosf(d))};
    reinterpret_cast<uint2*>(table.rows[warp_in_group()][1])[own_lane()] = {pack<T>(__sinf(a), __sinf(b)),
                                                                            pack<T>(__sinf(c), __sinf(d))};
  }

  __device__ __forceinline__ void next_head(const Form& form) { source_.move(form.angles); }

 private:
  Cursor<const float> source_;
  float4 radians_;
};

template <class T>
struct Rotation {
  uint32_t cos[kRows / 8], sin[kRows / 8];

  Rotation() = default;

  __device__ __forceinline__ explicit Rotation(const Angles& angles) {
    repeat<kRows / 8>([&](int n) {
      const auto [first, second] = angles.radians[n];
      cos[n] = pack<T>(__cosf(first), __cosf(second)), sin[n] = pack<T>(__sinf(first), __sinf(second));
    });
  }

  template <bool kTransposed>
  static __device__ __forceinline__ Rotation read(const RotationTable& table) {
    Rotation rotation;
    repeat<4>([&](int n) {
      const int sines = n / 2, upper = n % 2;
      uint32_t* four = (sines ? rotation.sin : rotation.cos) + 4 * upper;
      sm80::load_matrices<kTransposed>(reinterpret_cast<uint32_t (&)[4]>(*four),
                                       shared_address(&table.rows[warp_in_group()][sines][8 * upper + own_lane() / 4]));
    });
    return rotation;
  }

  __device__ __forceinline__ void turn(Band<T>& values) const {
    using Math = Packed<T>;
    repeat<kRows / 8>([&](int n) {
      const uint32_t e = values.pair(0, 2 * n), f = values.pair(1, 2 * n);
      values.pair(0, 2 * n) = Math::fma(e, cos[n], Math::neg(Math::mul(f, sin[n])));
      values.pair(1, 2 * n) = Math::fma(f, cos[n], Math::mul(e, sin[n]));
    });
  }

  __device__ __forceinline__ void turn_back(Columns& grads, const Form& form) const {
    repeat<kRows / 4>([&](int i) {
      const float2 cosines = unpack<T>(cos[i / 2]), sines = unpack<T>(sin[i / 2]);
      const bool second = i % 2 && !form.paired;
      const float c = second ? cosines.y : cosines.x, s = second ? sines.y : sines.x;
      const float e = grads.at(0, i), f = grads.at(1, i);
      grads.at(0, i) = fmaf(e, c, f * s), grads.at(1, i) = fmaf(f, c, -e * s);
    });
  }
};

// The bias and the rotation in fp32. A norm magnifies the error of a small o, so its forward sweeps round only once.
template <class T>
__device__ __forceinline__ void prepare_in_fp32(Band<T>& values, const float* bias, const Angles& angles,
                                                const Chunk& chunk, int band) {
  const auto [offsets] = LoadedBias<false>(bias, chunk, band);
  repeat<kRows / 8>([&](int n) {
    const auto turned = [&](int i, float angle, float e_offset, float f_offset) {
      const float e = values.at(0, i) + e_offset, f = values.at(1, i) + f_offset;
      return float2{e * __cosf(angle) - f * __sinf(angle), f * __cosf(angle) + e * __sinf(angle)};
    };
    const float2 first = turned(2 * n, angles.radians[n].x, offsets[0].x, offsets[1].x);
    const float2 second = turned(2 * n + 1, angles.radians[n].y, offsets[0].y, offsets[1].y);
    values.pair(0, 2 * n) = pack<T>(first.x, second.x), values.pair(1, 2 * n) = pack<T>(first.y, second.y);
  });
}

}  // namespace hk::ssm::mimo
