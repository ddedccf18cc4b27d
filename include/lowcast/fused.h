// RMS norm and SwiGLU, alone or as the step before a quantizer, so that a row is read from memory
// once. A row is the last axis. They run on the host alone.
#pragma once

#include <cstdint>
#include <limits>
#include <optional>
#include <string_view>

#include "lowcast/context.h"
#include "lowcast/mx_quant.h"
#include "lowcast/quantized_tensor.h"
#include "lowcast/tensor.h"

namespace lowcast {

struct RmsNormOptions {
  std::optional<TensorView> weight{};    ///< One for each column, of any float type.
  std::optional<TensorView> bias{};      ///< The same.
  std::optional<TensorView> residual{};  ///< Of x's type and shape.
  float eps = 1e-6F;
};

/// What a norm can give besides its result. Either may be left out.
struct RmsNormExtras {
  std::optional<MutableTensorView> sum{};  ///< x + residual, which needs a residual.
  std::optional<MutableTensorView> rstd{};
};

struct RmsNormSpec {
  TensorSpec values{};  ///< The result, and also the sum.
  TensorSpec rstd{};    ///< Float32, in x's shape with a last extent of 1.
};

LOWCAST_API RmsNormSpec rms_norm_spec(const TensorSpec& x);

/// With s = x + residual, which stays a float32, and rstd = 1 / sqrt(mean(s * s) + eps):
///   out = s * rstd * weight + bias.
LOWCAST_API void rms_norm(const Context& context, const TensorView& x,
                          const RmsNormOptions& options, const MutableTensorView& out,
                          const RmsNormExtras& extras = {});

/// Which of a row's elements are the gates. The others are the values that they let through.
enum class Gate : uint8_t {
  Left,   ///< The first half.
  Right,  ///< The second half.
  Even,   ///< Elements 0, 2, 4 and so on.
};

/// "left", "right" or "even".
LOWCAST_API std::string_view name(Gate gate);
LOWCAST_API Gate parse_gate(std::string_view text);

struct SwigluOptions {
  Gate gate = Gate::Left;
  float alpha = 1;
  float limit = std::numeric_limits<float>::infinity();
  float up_bias = 0;
};

/// The result's rows are half as long as those of x.
LOWCAST_API TensorSpec swiglu_spec(const TensorSpec& x);

/// With g = min(gate, limit): out = g * sigmoid(alpha * g) * (clamp(up, -limit, limit) + up_bias).
LOWCAST_API void swiglu(const Context& context, const TensorView& x, const SwigluOptions& options,
                        const MutableTensorView& out);

enum class RowQuantMode : uint8_t {
  PerToken,  ///< As `dynamic_quant`, symmetric and with a scale for each row.
  Static,    ///< As `scale_cast` along the last axis.
  Mx,        ///< As `mx_quant` along the last axis, in blocks of 32.
};

/// "pertoken", "static" or "mx".
LOWCAST_API std::string_view name(RowQuantMode mode);
LOWCAST_API RowQuantMode parse_row_quant_mode(std::string_view text);

/// How the float32 rows of a norm or a SwiGLU become codes. `smooth_scales`, `scale` and `offset`
/// are each one value, one for each column, or with `group_index` such a row for each expert.
struct RowQuantOptions {
  Format format = Format::Int8;
  RowQuantMode mode = RowQuantMode::PerToken;
  /// Rounds the rows to x's type, which gives the bytes of two separate calls.
  bool round_first = false;
  /// Factors for the rows, after any such rounding.
  std::optional<TensorView> smooth_scales{};
  /// Int32 or Int64: each expert's cumulative end over the flattened rows.
  std::optional<TensorView> group_index{};

  // For Static, which needs the scale.
  std::optional<TensorView> scale{};
  std::optional<TensorView> offset{};
  bool divide = false;

  // For Mx.
  MxScaleRule scale_rule = MxScaleRule::Floor;
  std::optional<Rounding> rounding{};
};

/// Static computes no scales. Its spec has an empty `scale`, and `out.scale` is not looked at.
LOWCAST_API QuantizedSpec rms_norm_quant_spec(const TensorSpec& x, const RowQuantOptions& quant);

LOWCAST_API void rms_norm_quant(const Context& context, const TensorView& x,
                                const RmsNormOptions& options, const RowQuantOptions& quant,
                                const MutableQuantizedView& out, const RmsNormExtras& extras = {});

/// An Int32 x holds the sums of a matrix product, and stands for
/// (x + bias) * weight_scale * token_scale. A float x takes none of these.
struct ProductScales {
  /// Int32 and optional. It and `weight_scale` are shaped as `smooth_scales`, for x's columns.
  std::optional<TensorView> bias{};
  std::optional<TensorView> weight_scale{};
  std::optional<TensorView> token_scale{};  ///< Optional: one for each row.
};

LOWCAST_API QuantizedSpec swiglu_quant_spec(const TensorSpec& x, const RowQuantOptions& quant);

LOWCAST_API void swiglu_quant(const Context& context, const TensorView& x,
                              const SwigluOptions& options, const RowQuantOptions& quant,
                              const MutableQuantizedView& out, const ProductScales& product = {});

}  // namespace lowcast
