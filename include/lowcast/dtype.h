// The element types of tensors in memory.
#pragma once

#include <cstdint>
#include <string_view>

#include "lowcast/export.h"

namespace lowcast {

/// Operators read Float64 as the nearest float32. Codes of the 8-bit float formats and of the
/// packed 4-bit formats are UInt8. Float8E8M0 and Float8E4M3 are for scales.
enum class DType : uint8_t {
  Float32,
  Float16,
  BFloat16,
  Float64,
  Int8,
  UInt8,
  Int32,
  Int64,
  Float8E8M0,
  Float8E4M3,
};

/// The bytes in one element.
constexpr int64_t size_of(DType dtype) {
  switch (dtype) {
    case DType::Float64:
    case DType::Int64:
      return 8;
    case DType::Float32:
    case DType::Int32:
      return 4;
    case DType::Float16:
    case DType::BFloat16:
      return 2;
    default:
      return 1;
  }
}

/// NumPy's name for the type, such as "bfloat16".
LOWCAST_API std::string_view name(DType dtype);

}  // namespace lowcast
