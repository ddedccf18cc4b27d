// OCP microscaling: a power-of-two scale for each short run of elements.
#pragma once

#include <cstdint>
#include <optional>
#include <string_view>

#include "lowcast/context.h"
#include "lowcast/quantized_tensor.h"
#include "lowcast/tensor.h"

namespace lowcast {

/// How a block's greatest magnitude, amax, becomes its scale.
enum class MxScaleRule : uint8_t {
  Floor,  ///< amax's exponent less the format's greatest: the OCP standard.
  Ceil,   ///< amax / Q rounded up to a power of two, so that nothing saturates.
  Even,   ///< As Floor, after rounding amax up from a significand of 1.75.
};

/// "floor", "ceil" or "even".
LOWCAST_API std::string_view name(MxScaleRule rule);
LOWCAST_API MxScaleRule parse_mx_scale_rule(std::string_view text);

struct MxQuantOptions {
  Format format = Format::Float8E4M3FN;  ///< Either FP8 or either FP4.
  int axis = -1;
  int64_t block_size = 32;
  MxScaleRule scale_rule = MxScaleRule::Floor;
  std::optional<Rounding> rounding{};  ///< Absent means the format's default.

  // Ascend's variants of the Ceil rule. With another rule they must keep these values.
  float dst_type_max = 0;  ///< Q, if not 0.
  float min_amax = 0;      ///< A smaller amax counts as this.
  /// Reads amax as a bfloat16: rounded if x is Float16, and truncated otherwise.
  bool bfloat16_amax = false;
};

/// The scales are Float8E8M0, in x's shape with `axis` divided by the block size, rounded up.
LOWCAST_API QuantizedSpec mx_quant_spec(const TensorSpec& x, const MxQuantOptions& options);

/// codes = sat(x / scale). A block with a NaN or an Inf gets the scale NaN and codes 0. Any other
/// dequantizes to finite float32 values: where need be, its scale is lowered to Floor's greatest.
LOWCAST_API void mx_quant(const Context& context, const TensorView& x,
                          const MxQuantOptions& options, const MutableQuantizedView& out);

}  // namespace lowcast
