// Matrix products with quantized weights.
#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string_view>

#include "lowcast/context.h"
#include "lowcast/export.h"
#include "lowcast/packed_weight.h"
#include "lowcast/tensor.h"

namespace lowcast {

/// What becomes of x before it is multiplied.
enum class Activations : uint8_t {
  Float,       ///< It is used as it is, and sums are float32.
  Int8,        ///< It is quantized per token, as by `dynamic_quant`.
  Int8Blocks,  ///< It is quantized to int8, with a scale for each 32 columns.
};

/// "float", "int8" or "int8-blocks".
LOWCAST_API std::string_view name(Activations activations);
LOWCAST_API Activations parse_activations(std::string_view text);

struct LinearOptions {
  std::optional<TensorView> bias{};  ///< [N], of any float type.
  Activations activations = Activations::Float;
  /// For an x that is Int8 codes already: a float scale for each token. `activations` must then be
  /// Int8, and the result may have any float type.
  std::optional<TensorView> token_scale{};
};

/// `x` is [..., K], of a float type. The result is [..., N], of the same type, or of Float32 if x
/// is Float64 or codes.
LOWCAST_API TensorSpec linear_spec(const TensorSpec& x, const PackedView& weight);

/// x * transpose(weight) + bias. A row of the result depends on neither the other rows nor the
/// threads, and with integer sums not on the instruction set. A row of x that holds a NaN or an Inf
/// gives NaN.
LOWCAST_API void linear(const Context& context, const TensorView& x, const PackedView& weight,
                        const LinearOptions& options, const MutableTensorView& out);

/// As `linear_spec`. There is one weight at least.
LOWCAST_API TensorSpec grouped_linear_spec(const TensorSpec& x,
                                           std::span<const PackedView> weights);

/// `linear` with a weight for each group of x's rows, as the experts of a mixture have. The weights
/// are alike in shape, format and scales, and the bias is [E, N]. `group_index` is Int32 or Int64:
/// each group's cumulative end over the flattened rows. Groups may be empty.
LOWCAST_API void grouped_linear(const Context& context, const TensorView& x,
                                std::span<const PackedView> weights, const TensorView& group_index,
                                const LinearOptions& options, const MutableTensorView& out);

/// `weight` is [N, K], of Float16 or BFloat16. The result is as for `linear`.
LOWCAST_API TensorSpec half_linear_spec(const TensorSpec& x, const TensorSpec& weight);

/// `linear` with float sums, for a weight that is not quantized. It is made for a few tokens.
LOWCAST_API void half_linear(const Context& context, const TensorView& x, const TensorView& weight,
                             const std::optional<TensorView>& bias, const MutableTensorView& out);

/// `a` is Int8 [M, K] and `b` is Int8 [K, N]. The result is Int32 [M, N].
LOWCAST_API TensorSpec int_mm_spec(const TensorSpec& a, const TensorSpec& b);

/// The exact product, by `linear`'s kernels, of codes that are not packed. It is fastest where `b`
/// is the transposed view of an [N, K] weight. A sum that Int32 cannot hold is refused.
LOWCAST_API void int_mm(const Context& context, const TensorView& a, const TensorView& b,
                        const MutableTensorView& out);

}  // namespace lowcast
