// Quantization with a scale for each block of a matrix, taken from the data.
#pragma once

#include <cstdint>
#include <limits>

#include "lowcast/context.h"
#include "lowcast/quantized_tensor.h"
#include "lowcast/tensor.h"

namespace lowcast {

struct BlockQuantOptions {
  Format format = Format::Float8E4M3FN;  ///< Int8, Int4, either FP8, or HiFloat8.
  /// The block's extents over the last two axes. Edge blocks may be partial.
  int64_t block_rows = 1;
  int64_t block_columns = 128;
  /// Scales are rounded to this type before they are used, but never down to 0. They are returned
  /// as Float32.
  DType scale_dtype = DType::Float32;
  /// For HiFloat8, the magnitude that the largest value maps to. 0 means the format's limit.
  float dst_type_max = 0;
  /// A finite scale above this is lowered to it.
  float max_scale = std::numeric_limits<float>::infinity();

  // These two are for Int8 and Int4, on the host.
  /// False gives each block an Int32 zero point.
  bool symmetric = true;
  /// Tries narrower ranges too, and keeps the one with the least squared error.
  bool search = false;
};

/// `x` has rank 2 or more.
LOWCAST_API QuantizedSpec block_quant_spec(const TensorSpec& x, const BlockQuantOptions& options);

/// scale = max|x| / Q, and codes = sat(x / scale). A scale of 0 gives codes 0.
///
/// If not symmetric, with a block's range widened to hold 0, and codes from L to G:
/// scale = (max - min) / (G - L), zero_point = sat(L - min / scale), and
/// codes = sat(x / scale + zero_point).
LOWCAST_API void block_quant(const Context& context, const TensorView& x,
                             const BlockQuantOptions& options, const MutableQuantizedView& out);

}  // namespace lowcast
