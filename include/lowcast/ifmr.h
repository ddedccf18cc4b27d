// Input feature map reconstruction: the clipping range with the least squared quantization error.
#pragma once

#include <optional>

#include "lowcast/context.h"
#include "lowcast/tensor.h"

namespace lowcast {

/// What Ascend's operator takes beside the data.
struct IfmrHistogram {
  float data_min = 0;
  float data_max = 0;
  /// Int32 or Int64: the cumulative counts of equal bins over [data_min, data_max].
  TensorView cumsum{};
};

struct IfmrOptions {
  /// Where the starting range comes from. Absent means the data's own order statistics.
  std::optional<IfmrHistogram> histogram{};
  double min_percentile = 0.999999;  ///< In (0.5, 1].
  double max_percentile = 0.999999;
  /// The candidates for the upper end, as factors of the starting one. At most 4,096 of them.
  float search_start = 0.7F;
  float search_end = 1.3F;
  float search_step = 0.01F;
  bool with_offset = true;
  int bits = 8;  ///< 2 to 16.
  /// Ascend's operator replaces a scale below float32's epsilon with 1, which makes such data 0.
  /// Without this, only a scale of 0 is replaced.
  bool ascend_epsilon = false;
};

/// The spec of the scale and of the offset: Float32, of shape [1].
LOWCAST_API TensorSpec ifmr_spec();

/// Finds the scale and offset for `quantize` to a signed integer of `bits`. `data` is finite and
/// not empty.
LOWCAST_API void ifmr(const Context& context, const TensorView& data, const IfmrOptions& options,
                      const MutableTensorView& scale, const MutableTensorView& offset);

}  // namespace lowcast
