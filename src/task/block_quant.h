// The tasks behind block_quant and mx_quant, and their steps from a block's amax to its scale.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>

#include "format/elements.h"
#include "task/block_grid.h"

namespace lowcast {

/// x is `matrices` of `rows` by `columns`, cut into blocks whose scales lie in row-major order.
struct BlockedMatrices {
  int64_t matrices;
  int64_t rows;
  int64_t columns;
  int64_t block_rows;
  int64_t block_columns;

  int64_t size() const { return matrices * rows * columns; }
  int64_t blocks_down() const { return ceil_div(rows, block_rows); }
  int64_t blocks_across() const { return ceil_div(columns, block_columns); }

  BlockGrid grid() const {
    return {{matrices, rows, columns},
            {1, block_rows, block_columns},
            {blocks_down() * blocks_across(), blocks_across(), 1}};
  }
};

/// Elements are divided by a float32 scale.
struct QuotientRule {
  float limit;
  float max_scale;
  DType scale_dtype;  ///< What the scale is then rounded to.
  float least_scale;  ///< That type's least positive value. Only a scale of 0 may be below it.

  constexpr float unrounded_scale(float amax) const {
    const float scale = canonical(amax / limit);
    const float capped = scale > max_scale && scale < kInf ? max_scale : scale;
    return capped > 0 && capped < least_scale ? least_scale : capped;
  }
};

/// Elements are multiplied by the inverse of an e8m0 scale. No step branches, so loops vectorise.
struct PowerRule {
  uint32_t least_amax_bits = 0;
  /// With these, amax is rounded or cut to a bfloat16.
  uint32_t rounds_amax = 0;
  uint32_t amax_mask = ~0U;
  /// The code is the exponent of amax * factor, once `carry` is added to its bits, less `bias`.
  float factor = 1;
  uint32_t carry = 0;
  int32_t bias = 0;
  /// From this amax on, an element could round up to 2^128. The code then stays `headroom` below
  /// the greatest, so that the format's limit is finite.
  uint32_t overflowing_bits = kInfBits;
  int32_t headroom = 0;

  static constexpr int32_t kGreatestCode = 254;
  static constexpr uint32_t kNaNCode = 0xFF;

  constexpr uint32_t code(uint32_t amax_bits) const {
    uint32_t bits = std::max(amax_bits, least_amax_bits);
    bits = (bits + rounds_amax * 0x7FFF + (rounds_amax & (bits >> 16))) & amax_mask;
    bits = bits_of(float_from(bits) * factor);
    // The bits of a denormal power of two are a single one, and it is not rounded up.
    const uint32_t carried = (bits & (bits - 1)) == 0 ? bits : bits + carry;
    const int32_t exponent = static_cast<int32_t>(carried >> kFractionBits) - bias;
    const int32_t lowered = amax_bits >= overflowing_bits ? headroom : 0;
    const int32_t finite = std::min(std::max(exponent, 0), kGreatestCode - lowered);
    return amax_bits >= kInfBits ? kNaNCode : finite;
  }

  /// 2^(127 - code). NaN makes every element's code 0.
  static constexpr float multiplier(uint32_t code) {
    const uint32_t finite = std::max((254 - code) << kFractionBits, bits_of(0x1p-127F));
    return float_from(code == kNaNCode ? bits_of(kNaN) : finite);
  }
};

template <class Rule>
struct BlockScaledTask {
  Source x;
  BlockedMatrices shape;
  Rule rule;
  Encoding encoding;
  std::byte* codes;
  Sink scale;
  Sink zero_point{};  ///< Int32, if the rule gives any.
};

using BlockQuantTask = BlockScaledTask<QuotientRule>;
using MxQuantTask = BlockScaledTask<PowerRule>;

}  // namespace lowcast
