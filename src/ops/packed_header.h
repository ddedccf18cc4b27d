// The header of a packed weight: from a quantized matrix, and back to its description.
#pragma once

#include "lowcast/packed_weight.h"
#include "ops/check.h"
#include "task/packed_layout.h"

namespace lowcast {

/// Checks the types and shapes. The global scale is left at 1, since no value is read.
PackedHeader header_for(const Check& check, const QuantizedView& weight);

inline const std::byte* bytes_of(const PackedView& weight) {
  return static_cast<const std::byte*>(weight.data());
}

inline PackedHeader header_of(const PackedView& weight) {
  return load_unaligned<PackedHeader>(bytes_of(weight));
}

/// For the checks of memory.
inline TensorView view_of(const PackedView& weight, const PackedLayout& layout) {
  return {weight.data(), DType::UInt8, {layout.bytes()}, Dims{1}};
}

}  // namespace lowcast
