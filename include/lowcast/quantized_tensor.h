// Quantized tensors: codes, and one scale and zero point for each block of elements.
// value = (decode(code) - zero_point) * float32(scale * global_scale)
#pragma once

#include <cstdint>
#include <optional>
#include <string_view>

#include "lowcast/dims.h"
#include "lowcast/export.h"
#include "lowcast/format.h"
#include "lowcast/tensor.h"

namespace lowcast {

enum class QScheme : uint8_t { PerTensorAffine, PerChannelAffine, PerBlockAffine };

/// PyTorch's spelling, such as "per_tensor_affine".
LOWCAST_API std::string_view name(QScheme scheme);

/// Which elements share a scale. Every scheme comes down to a block shape.
struct Granularity {
  QScheme scheme = QScheme::PerTensorAffine;
  int axis = 0;  ///< Per channel. Negative counts from the end.
  Dims block{};  ///< Per block. Missing leading extents are 1, and edge blocks may be partial.

  static Granularity per_tensor() { return {}; }
  static Granularity per_channel(int axis) { return {QScheme::PerChannelAffine, axis, {}}; }
  static Granularity per_block(const Dims& block) { return {QScheme::PerBlockAffine, 0, block}; }

  friend bool operator==(const Granularity&, const Granularity&) = default;
};

/// What the codes of a tensor stand for.
struct Quantization {
  Format format = Format::Int8;
  /// Float32, Float8E8M0 or Float8E4M3, one per block. Axes along which there is one block may be
  /// left out.
  TensorView scale{};
  /// Int32 or Float32, in the scale's shape. Absent where the scheme is symmetric.
  std::optional<TensorView> zero_point{};
  Granularity granularity{};
  /// One finite, positive Float32 that multiplies every scale. Absent means 1.
  std::optional<TensorView> global_scale{};
};

/// A quantized tensor in memory that the caller owns.
struct LOWCAST_API QuantizedView {
  TensorView codes;
  Quantization quantization;

  /// The shape of the values: that of the codes, with a 4-bit format's last axis unpacked.
  Dims shape() const;
  /// The block's extent along each axis.
  Dims block() const;
  /// The channel axis, counted from the front; absent unless the scheme is per channel.
  std::optional<int> axis() const;

  /// Throws an Error unless the parts fit each other and no scale is negative.
  void validate() const;
};

/// The outputs of an operator that computes its own scales.
struct MutableQuantizedView {
  MutableTensorView codes;
  MutableTensorView scale;
  std::optional<MutableTensorView> zero_point{};
  std::optional<MutableTensorView> global_scale{};
};

struct QuantizedSpec {
  Format format = Format::Int8;
  Granularity granularity{};
  TensorSpec codes{};
  TensorSpec scale{};
  std::optional<TensorSpec> zero_point{};
  std::optional<TensorSpec> global_scale{};
};

/// A quantized tensor that owns its memory.
class LOWCAST_API QuantizedTensor {
 public:
  /// Nothing is initialised: pass `mutable_view()` to the operator that gave the spec.
  explicit QuantizedTensor(const QuantizedSpec& spec);

  Format format() const { return format_; }
  QScheme qscheme() const { return granularity_.scheme; }
  Dims shape() const { return view().shape(); }
  Dims block() const { return view().block(); }
  std::optional<int> axis() const { return view().axis(); }

  const Tensor& codes() const { return codes_; }
  const Tensor& scale() const { return scale_; }
  const std::optional<Tensor>& zero_point() const { return zero_point_; }
  const std::optional<Tensor>& global_scale() const { return global_scale_; }

  QuantizedView view() const;
  MutableQuantizedView mutable_view();

 private:
  Format format_;
  Granularity granularity_;
  Tensor codes_;
  Tensor scale_;
  std::optional<Tensor> zero_point_;
  std::optional<Tensor> global_scale_;
};

}  // namespace lowcast
