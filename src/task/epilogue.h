// The task behind matmul_epilogue.
#pragma once

#include <cstdint>

#include "format/elements.h"

namespace lowcast {

/// The limits of the 9-bit integers that an Int8 result is made from.
inline constexpr float kLeastS9 = -256;
inline constexpr float kGreatestS9 = 255;

/// All but the scale are optional. On the host, the sums of an Int32 result are known to fit.
struct EpilogueTask {
  Source product;  ///< Int32 or Float32.
  int64_t rows;
  int64_t columns;
  Source integer_bias;  ///< Int32, one per column.
  // The rest are Float32.
  Source scale;  ///< One per column.
  Source row_scale;
  int64_t row_scales;  ///< They repeat after this many rows.
  /// One per column: the bias of a float result, or the offset of an Int8 one.
  Source addend;
  Sink out;
};

}  // namespace lowcast
