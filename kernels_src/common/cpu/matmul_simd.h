// The SIMD source of matmul.h.
//
// The right factor is taken in pieces that fit the cache. Each is packed once and used for all rows, while the next
// one is prefetched.

#include "common/cpu/float16.h"
#include "common/cpu/formats_simd.h"
#include "common/cpu/matmul_pack.h"
#include "common/cpu/matmul_stream.h"
#include "common/cpu/matmul_units.h"
// This one needs the units' instructions.
#include "common/cpu/matmul_stream_codes.h"

struct Piece {
  Range cols, depth;
};

// The shape of a piece is such that its lines are long runs of memory. With few rows it is half as deep: staying in
// L1 then gains more than reloading the sums costs.
template <class Unit>
Piece first_piece(const Product& product) {
  constexpr int64_t kManyRows = 32;
  const bool depth_major = product.right.depth_major;
  const int64_t cols = depth_major ? kMaxPieceCols : kPanelCols;
  const int64_t words = (depth_major ? kMaxWords / 2 : kMaxWords) / (product.rows < kManyRows ? 2 : 1);
  return {{0, std::min(cols, product.cols)}, {0, std::min(words * Unit::kPerWord, product.depth)}};
}

// Across the columns first. After the last piece comes one without depth.
inline Piece next_piece(const Product& product, const Piece& first, const Piece& piece) {
  const int64_t col = piece.cols.first + piece.cols.count, at = piece.depth.first + piece.depth.count;
  if (col < product.cols) return {{col, std::min(first.cols.count, product.cols - col)}, piece.depth};
  return {first.cols, {at, std::min(first.depth.count, product.depth - at)}};
}

template <class T>
Prefetcher prefetcher_for(const Factor& factor, const Piece& piece, int64_t steps) {
  if (factor.index || piece.depth.count == 0) return {};
  const Range across = factor.depth_major ? piece.depth : piece.cols;
  const Range along = factor.depth_major ? piece.cols : piece.depth;
  if (const auto& [weights, matrix, row, col] = factor.packed; weights) {
    const int bits = code_bits(weights->format);
    return Prefetcher(weights->row_codes(matrix, row + across.first) + (col + along.first) * bits / 8, across.count,
                      along.count * bits / 8, weights->row_bytes(), steps);
  }
  return Prefetcher(line_of<T>(factor, across.first) + along.first, across.count, along.count * sizeof(T),
                    factor.stride * sizeof(T), steps);
}

template <class Unit, class T>
void multiply_pieces(const Product& product, Tile& tile) {
  Workspace& space = workspace();
  const Piece first = first_piece<Unit>(product);
  for (Piece piece = first, next; piece.depth.count > 0; piece = next) {
    next = next_piece(product, first, piece);
    const int64_t words = ceil_div(piece.depth.count, Unit::kPerWord), panels = ceil_div(piece.cols.count, kPanelCols);
    const int64_t steps = panels * ceil_div(product.rows, Unit::kRows) * ceil_div(words, kWordStep);
    Prefetcher prefetcher = prefetcher_for<T>(product.right, next, steps);

    if (piece.cols.first == 0) pack<T, Unit::kPerWord, false>(product.left, {0, product.rows}, piece.depth, space.left);
    if (product.right.packed.weights) {
      using Decoded = std::conditional_t<Unit::kPerWord == 2, BFloat16, float>;
      pack<Decoded, Unit::kPerWord, true>(product.right, piece.cols, piece.depth, space.right);
    } else {
      pack<T, Unit::kPerWord, true>(product.right, piece.cols, piece.depth, space.right);
    }
    for (int64_t col = 0; col < piece.cols.count; col += kPanelCols) {
      const PanelProduct panel{space.left, space.right + col * round_up(words, kLanes),
                               tile.rows[0] + piece.cols.first + col, words, piece.depth.first > 0};
      Unit::run(product.rows, panel, prefetcher);
    }
  }
}

inline void multiply_packed(const Product& product, Tile& tile) {
  if (product.dtype == Dtype::kFloat32) return multiply_pieces<VectorUnit<Fma>, float>(product, tile);
#if HK_SIMD_BITS == 512
  if (bf16_unit() == Bf16Unit::kDotProduct) return multiply_pieces<VectorUnit<DotProduct>, BFloat16>(product, tile);
  if (bf16_unit() == Bf16Unit::kAmx) {
    const amx::Session session;
    return multiply_pieces<AmxUnit, BFloat16>(product, tile);
  }
#endif
  multiply_pieces<VectorUnit<Fma>, BFloat16>(product, tile);
}

inline void decode_rows(const PackedLines& lines, int count, Dtype dtype, void* out) {
  const int cols = lines.weights->cols;
  with_type(dtype, [&]<class T>(T) HK_LAMBDA { decode(lines, count, cols, static_cast<T*>(out), cols); });
}
