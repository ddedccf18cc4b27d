// From a Quantization to the block grid that back ends take.
#pragma once

#include "lowcast/quantized_tensor.h"
#include "ops/call.h"
#include "ops/check.h"
#include "task/codec.h"

namespace lowcast {

/// The number of blocks along each axis. A block that spans an empty axis still has a scale.
Dims block_counts(const Dims& shape, const Dims& block);

/// `axis` counted from the front.
int resolve_axis(const Check& check, const Dims& shape, int axis);

/// The block's extent along each axis of `shape`.
Dims resolve_block(const Check& check, const Dims& shape, const Granularity& granularity);

/// Checks the types and shapes of the scales and zero points of a tensor of `shape`.
void check_quantization(const Check& check, const Dims& shape, const Quantization& quantization);

/// The same for a quantized tensor, whose unpacked shape it returns.
Dims check_quantized(const Check& check, const QuantizedView& q);

enum class ScaleValues : uint8_t {
  Positive,     ///< And finite: what can be divided by.
  NotNegative,  ///< 0, Inf and NaN too, as operators that compute scales return them.
};

void check_scale(const Check& check, float scale, int64_t index, ScaleValues allowed);

// These three pass over values that lie on a GPU, since reading them would wait for it.

void check_scales(const Check& check, const Call& call, const TensorView& view,
                  ScaleValues allowed);

/// Checks that it is finite and positive, if there is one.
void check_global_scale(const Check& check, const Call& call,
                        const std::optional<TensorView>& view);

/// Checks that each is a whole number that fits an integer format, or 0 for a float format.
void check_zero_points(const Check& check, const Call& call, const std::optional<TensorView>& view,
                       const FormatRow& format);

/// The scales and zero points of a checked Quantization, for a tensor that is walked in `layout`.
class DenseScales {
 public:
  DenseScales(const Check& check, const Call& call, const Dims& shape,
              const Quantization& quantization, Layout layout = Layout::RowMajor);

  int64_t count() const { return count_; }
  const BlockScales& scales() const { return scales_; }

 private:
  /// Gives a GPU's kernels Float32 scales that already hold the global one.
  void fold(const Call& call, const std::optional<TensorView>& global_scale);

  DenseInput scale_;
  DenseInput zero_point_;
  cpu::Scratch<float> folded_;
  int64_t count_;
  BlockScales scales_;
};

}  // namespace lowcast
