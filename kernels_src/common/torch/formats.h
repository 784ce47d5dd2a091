// The checked conversion from the tensors of a packed weight to PackedWeights.
#pragma once

#include <algorithm>

#include "common/formats.h"
#include "common/torch/glue.h"

// What follows a weight in a schema. All three are None unless the weight is packed, and then it holds the codes.
#define HK_PACKING(prefix) "Tensor? " prefix "scales, Tensor? " prefix "global_scale, int[]? " prefix "packing"

namespace hk {

using MaybeNumbers = std::optional<std::vector<int64_t>>;

struct Packing {
  const MaybeTensor &scales, &global_scale;
  const MaybeNumbers& numbers;  // see Packing in python/_runtime/formats.py

  explicit operator bool() const { return scales || global_scale || numbers; }
  bool is_transposed() const { return numbers->at(4) != 0; }
};

inline ScaleType scale_type_of(const Tensor& scales, Format format) {
  const ScalarType dtype = scales.scalar_type();
  if (format == Format::kNvfp4) {
    HK_CHECK(dtype == ScalarType::Float8_e4m3fn, "expected scales in float8_e4m3fn, got ", toString(dtype));
    return ScaleType::kE4M3;
  }
  if (dtype == ScalarType::Byte) return ScaleType::kE8M0;
  HK_CHECK(format != Format::kMxfp4, "expected scales in uint8, got ", toString(dtype));
  switch (dtype_of(scales, "scales")) {
    case Dtype::kFloat32: return ScaleType::kFloat32;
    case Dtype::kBFloat16: return ScaleType::kBFloat16;
    default: return ScaleType::kFloat16;
  }
}

// The codes are [matrices, rows, words] if is_stack, and else [rows, words].
inline PackedWeights packed_of(Call& call, const Tensor& codes, const Packing& packing, bool is_stack) {
  HK_CHECK(packing.scales && packing.numbers && packing.numbers->size() == 5,
           "expected scales and five numbers with a packed weight");
  const std::vector<int64_t>& numbers = *packing.numbers;
  HK_CHECK(numbers[0] >= 0 && numbers[0] <= int(Format::kFp8) && numbers[1] > 0 && numbers[2] > 0,
           "expected a known format and a block of positive sizes, got ", shape_text(numbers));
  const Format format = Format(numbers[0]);
  const auto sizes = sizes_of(codes, "codes", 2 + is_stack);
  const auto check = [&](const Tensor& tensor, const char* name, int64_t rows, int64_t cols, ScalarType dtype) {
    is_stack ? call.check(tensor, name, {sizes[0], rows, cols}, dtype) : call.check(tensor, name, {rows, cols}, dtype);
  };
  check(codes, "codes", kAny, kAny,
        format == Format::kInt4 ? ScalarType::Int
                                : (format == Format::kFp8 ? ScalarType::Float8_e4m3fn : ScalarType::Byte));
  const int64_t rows = sizes[is_stack], cols = sizes[is_stack + 1] * codes.element_size() * 8 / code_bits(format);
  const int64_t block_rows = std::min(numbers[1], rows), block_cols = std::min(numbers[2], cols);
  HK_CHECK(std::max(rows, cols) <= kMostPackedWidth && cols % kChunk == 0 &&
               block_cols % (kChunk / scales_per_chunk(format)) == 0,
           "expected a packed weight with widths up to 2^24, and rows and blocks of whole chunks, got ", rows, " by ",
           cols, " in blocks of ", block_cols);

  PackedWeights weights{};
  weights.format = format;
  weights.rows = rows, weights.cols = cols;
  weights.block_rows = Divisor(block_rows), weights.block_cols = Divisor(block_cols);
  weights.scale_rows = ceil_div(rows, block_rows), weights.scale_cols = ceil_div(cols, block_cols);
  weights.scale_type = scale_type_of(*packing.scales, format);
  check(*packing.scales, "scales", weights.scale_rows, weights.scale_cols, packing.scales->scalar_type());
  weights.parts = 1;
  if (const MaybeTensor& global = packing.global_scale) {
    HK_CHECK(format == Format::kNvfp4, "expected a global scale only with NVFP4");
    const int64_t parts = sizes_of(*global, "global_scale", 1 + is_stack).back();
    is_stack ? call.check(*global, "global_scale", {sizes[0], parts}, ScalarType::Float)
             : call.check(*global, "global_scale", {parts}, ScalarType::Float);
    HK_CHECK(rows % parts == 0, "expected a global scale with parts that divide ", rows, " rows, got ", parts);
    weights.parts = parts;
    weights.global_scale = static_cast<const float*>(call.dense(*global));
    weights.global_divides = numbers[3] != 0;
  }
  weights.part_rows = Divisor(rows / weights.parts);
  weights.scales = call.dense(*packing.scales);
  weights.codes = static_cast<const uint8_t*>(call.aligned(codes));
  return weights;
}

}  // namespace hk
