// The low-precision number formats and their roundings.
#pragma once

#include <cstdint>
#include <span>
#include <string_view>
#include <vector>

#include "lowcast/dtype.h"
#include "lowcast/export.h"

namespace lowcast {

/// 4-bit codes are packed along the last axis, the even element in the low nibble.
enum class Format : uint8_t {
  Int8,
  UInt8,
  Int32,
  Int4,
  Float8E4M3FN,
  Float8E5M2,
  HiFloat8,
  Float4E2M1FN,
  Float4E1M2FN,
  Float8E8M0FNU,
};

enum class Rounding : uint8_t {
  Rint,    ///< To nearest, ties to even.
  Round,   ///< To nearest, ties away from zero.
  Floor,   ///< Toward -Inf.
  Hybrid,  ///< HiFloat8's rule that takes a threshold from the value's own low bits.
};

struct FormatInfo {
  std::string_view name;
  int bits;
  DType storage;  ///< The element type of a tensor of codes.
  double min;     ///< The least finite value.
  double max;     ///< The greatest finite value.
  /// The default comes first. Empty for a format that can only be decoded.
  std::vector<Rounding> roundings;
};

LOWCAST_API std::span<const Format> formats();
/// Those that the operator of this name takes, such as "mx_quant". All, if it has no list.
LOWCAST_API std::vector<Format> formats(std::string_view op);
LOWCAST_API FormatInfo format_info(Format format);

LOWCAST_API std::string_view name(Format format);
LOWCAST_API std::string_view name(Rounding rounding);

/// The inverses of `name`. For an unknown name they throw an Error that lists the known ones.
LOWCAST_API Format parse_format(std::string_view text);
LOWCAST_API Rounding parse_rounding(std::string_view text);

/// These take, and list in their errors, only an operator's formats or a format's roundings.
LOWCAST_API Format parse_format_for(std::string_view op, std::string_view text);
LOWCAST_API Rounding parse_rounding_for(Format format, std::string_view text);

}  // namespace lowcast
