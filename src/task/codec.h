// Tasks that turn floats into codes and back, with scales that are given.
//
// A task is an operator's call once it has been validated: dense, not empty, and free of overlap.
#pragma once

#include <cstddef>

#include "format/codec.h"
#include "format/elements.h"
#include "task/block_grid.h"

namespace lowcast {

struct BlockScales {
  BlockGrid grid;
  Source scale{};       ///< Absent in a plain cast or decode.
  Source zero_point{};  ///< Optional.
  /// Multiplies every scale. A GPU is given the products instead, and no Float8E4M3.
  float global_scale = 1;
};

/// codes = encode(x / scale, zero_point). Zero points are Int32.
struct EncodeTask {
  Source x;
  BlockScales scales;
  Encoding encoding;
  std::byte* codes;

  /// Whether x is Float64 that must reach the format in one rounding, not by way of the nearest
  /// float32. Hybrid rounding is defined on the bits of that float32.
  bool rounds_from_double() const {
    return x.dtype == DType::Float64 && !scales.scale && encoding.rounding != Rounding::Hybrid;
  }
};

/// value = (decode(code) - zero_point) * scale.
struct Codes {
  const std::byte* data;
  const FormatRow* format;
  BlockScales scales;
};

struct DecodeTask {
  Codes codes;
  Sink out;
};

struct SquaredErrorTask {
  Source x;
  Codes codes;
};

}  // namespace lowcast
