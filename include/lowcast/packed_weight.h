// A quantized matrix, rearranged for `linear`.
#pragma once

#include <cstdint>

#include "lowcast/context.h"
#include "lowcast/export.h"
#include "lowcast/quantized_tensor.h"
#include "lowcast/tensor.h"

namespace lowcast {

/// The bytes that `pack` wrote, in memory that the caller owns. They describe themselves and may be
/// copied, but their layout is private. To keep a weight, store the quantized tensor.
class LOWCAST_API PackedView {
 public:
  /// Throws an Error unless `bytes` is a whole packed weight: UInt8, of rank 1, with no gaps.
  explicit PackedView(const TensorView& bytes);

  const void* data() const { return data_; }
  /// [N, K].
  Dims shape() const;
  Format format() const;

 private:
  const void* data_;
};

/// A packed weight that owns its memory.
class LOWCAST_API PackedWeight {
 public:
  PackedWeight(const Context& context, const QuantizedView& weight);

  const Tensor& bytes() const { return bytes_; }
  PackedView view() const { return PackedView(bytes_.view()); }

 private:
  Tensor bytes_;
};

/// `weight` is a matrix [N, K] of Int8, Int4, either FP8 or Float4E2M1FN, with a scale for the
/// tensor, for each row, or for each group or block. Only integers may have zero points, and no
/// value may be NaN or Inf. The result is UInt8, of rank 1, and about as large as the codes and
/// scales. It is read fastest from an address that is a multiple of 64.
LOWCAST_API TensorSpec pack_spec(const QuantizedView& weight);
LOWCAST_API void pack(const Context& context, const QuantizedView& weight,
                      const MutableTensorView& out);
inline PackedWeight pack(const Context& context, const QuantizedView& weight) {
  return {context, weight};
}

/// Gives back the tensor that was packed.
LOWCAST_API QuantizedSpec unpack_spec(const PackedView& weight);
LOWCAST_API void unpack(const Context& context, const PackedView& weight,
                        const MutableQuantizedView& out);

/// The values of some rows, as `dequantize` gives them: an embedding's lookup. `indices` is Int32
/// or Int64, of any shape, and the result has one more axis, of K.
LOWCAST_API TensorSpec weight_rows_spec(const PackedView& weight, const TensorSpec& indices,
                                        DType dtype = DType::Float32);
LOWCAST_API void weight_rows(const Context& context, const PackedView& weight,
                             const TensorView& indices, const MutableTensorView& out);

}  // namespace lowcast
