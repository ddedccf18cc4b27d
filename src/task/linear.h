// The tasks behind the matrix products.
//
// With int8 activations and int8, int4 or FP4 weights, sums are integers. The columns are cut into
// runs wherever the weight's scale or x's changes, and each line below is one float32 operation:
//
//   sum    = the exact sum over the run of x's code * (w's code - an integer zero point)
//   term   = float32(sum) - a float zero point * float32(the sum of x's codes)
//   total += term * (float32(w's scale * global scale) * (x's block scale * unit))
//   result = total * x's token scale + bias
//
// FP4 codes count double, and their unit is 1/2; otherwise it is 1. An absent scale is 1.
//
// In every other case sums are float32: the total adds up x * the dequantized weight in the order
// of the columns, with or without fused multiply-adds.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <span>

#include "format/elements.h"
#include "task/packed_layout.h"

namespace lowcast {

/// The columns of x that share a scale, with "int8-blocks".
inline constexpr int64_t kActivationBlock = 32;
/// No sum of this many products of int8 values leaves int32.
inline constexpr int64_t kMostExactColumns = INT32_MAX / (128 * 128);
/// The same if a zero point is taken from one of them. Longer runs are cut to this.
inline constexpr int64_t kLongRun = int64_t{1} << 16;

/// The rows of x that one weight multiplies.
struct WeightGroup {
  int64_t end;  ///< They begin where the last group's end.
  const std::byte* weight;
  float global_scale;
  Source bias;  ///< Float32, and optional.
};

struct LinearTask {
  Source x;  ///< Floats, or Int8 codes.
  int64_t tokens;
  /// Float32, for codes. Block scales come with no code of -128.
  Source token_scale;
  Source block_scale;
  PackedLayout layout;
  std::span<const WeightGroup> groups;
  Sink out;

  bool has_integer_sums() const {
    const FormatRow& format = row_of(layout.format);
    return x.dtype == DType::Int8 && (format.family == Family::Integer || format.packed());
  }
  float unit() const { return layout.format == Format::Float4E2M1FN ? 0.5F : 1; }
  int64_t blocks() const { return ceil_div(layout.columns, kActivationBlock); }

  /// Integer sums are cut at the multiples of this, and at those of the weight's group.
  int64_t run_length() const {
    if (block_scale) return kActivationBlock;
    const bool fits = layout.zero_points == ZeroPoints::None && layout.group <= kMostExactColumns;
    return fits ? kMostPackedColumns : kLongRun;
  }
};

/// Calls `visit(begin, end, group)` for each run of columns, in order.
template <class Visit>
void for_each_run(const PackedShape& weight, int64_t run_length, Visit visit) {
  int64_t group = 0;
  int64_t cut = run_length;
  for (int64_t begin = 0; begin < weight.columns;) {
    const int64_t group_end = (group + 1) * weight.group;
    const int64_t end = std::min({group_end, cut, weight.columns});
    visit(begin, end, group);
    if (end == group_end) ++group;
    if (end == cut) cut += run_length;
    begin = end;
  }
}

/// x is Float32, and the weight is [rows, columns], of a 16-bit type. Sums are in any fixed order.
struct HalfLinearTask {
  Source x;
  int64_t tokens;
  Source weight;
  int64_t rows;
  int64_t columns;
  Source bias;  ///< Float32, and optional.
  Sink out;
};

/// out[token, row] = the sum over the columns of x's code * the weight's. One of the weight's
/// strides is 1, and there are at most kMostExactColumns.
struct IntMmTask {
  const std::byte* x;
  int64_t tokens;
  const std::byte* weight;
  int64_t rows;
  int64_t columns;
  int64_t row_stride;
  int64_t column_stride;
  std::byte* out;
};

}  // namespace lowcast
