// What follows a quantized matrix product: bias, scales and one cast, in a single pass.
#pragma once

#include <optional>

#include "lowcast/context.h"
#include "lowcast/tensor.h"

namespace lowcast {

/// For a product of shape [..., m, n]. Each is a vector, of any float type unless it says
/// otherwise.
struct MatmulEpilogue {
  TensorView scale{};  ///< [1] or [n].
  /// [m], or one for each row of every matrix. For float results only.
  std::optional<TensorView> pertoken_scale{};
  /// [n]. Int32 is added to an Int32 product, exactly. A float type is added last, for float
  /// results only.
  std::optional<TensorView> bias{};
  std::optional<TensorView> offset{};  ///< [1] or [n]. For Int8 results only.
};

/// `product` is Int32 or Float32, of rank 1 or more.
LOWCAST_API TensorSpec matmul_epilogue_spec(const TensorSpec& product,
                                            DType dtype = DType::Float32);

/// With acc = the product plus an Int32 bias, `out`'s type decides:
///   Float32, Float16, BFloat16: (float32(acc) * scale) * pertoken_scale + a float bias;
///   Int32: acc, of an Int32 product. One that does not fit is refused, or on a GPU clamped;
///   Int8: clamp(s9(float32(acc) * scale) + s9(offset)), where s9 is rint, then a clamp to
///         [-256, 255], and takes NaN to 0.
LOWCAST_API void matmul_epilogue(const Context& context, const TensorView& product,
                                 const MatmulEpilogue& epilogue, const MutableTensorView& out);

}  // namespace lowcast
