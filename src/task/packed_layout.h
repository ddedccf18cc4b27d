// The bytes of a packed weight: a header, and then a panel for each 16 rows.
//
// A panel has its scales [groups, 16], its zero points alike, and then its codes. These come in
// steps of 8 columns. A step is cut into lanes of 4 bytes, or of 2 for FP8, and each lane of the
// 16 rows lies side by side, so that a vector holds many outputs. No vector's width shapes this.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>

#include "format/elements.h"
#include "lowcast/quantized_tensor.h"
#include "task/block_grid.h"

namespace lowcast {

inline constexpr int64_t kPanelRows = 16;
inline constexpr int64_t kStepColumns = 8;
/// So that a place in a panel fits 32 bits.
inline constexpr int64_t kMostPackedColumns = int64_t{1} << 26;

enum class ZeroPoints : uint8_t { None, Integer, Float };

/// What weights must share in order to be multiplied in one call.
struct PackedShape {
  int64_t rows;
  int64_t columns;
  int64_t group;  ///< The columns that share a scale: from 1 to `columns`, or 1 if there are none.
  Format format;
  DType scale_dtype;
  ZeroPoints zero_points;

  friend bool operator==(const PackedShape&, const PackedShape&) = default;
};

/// Exported programs hold it, so its fields keep their places, and its enums their numbers.
struct PackedHeader {
  /// Its last character is the layout's version.
  static constexpr std::array<char, 8> kMagic{'l', 'o', 'w', 'p', 'a', 'c', 'k', '1'};
  static constexpr int64_t kBytes = 128;

  std::array<char, 8> magic;
  PackedShape shape;
  float global_scale;  ///< 1 if there is none.

  // The rest is what `unpack` needs to give back the very same tensor.
  int32_t axis;
  int64_t block_rows;
  std::array<int64_t, 2> block;
  std::array<int64_t, 2> scale_shape;  ///< Its first two extents. Any others are 1.
  QScheme scheme;
  int8_t block_rank;
  int8_t scale_rank;
  int8_t global_scale_rank;  ///< -1 if there is none.
};

static_assert(sizeof(PackedHeader) <= PackedHeader::kBytes);

/// Integer codes are stored with this bit flipped, which makes them unsigned.
constexpr uint32_t flipped_bit(const FormatRow& format) {
  return format.family == Family::Integer ? uint32_t{1} << (format.bits - 1) : 0;
}

constexpr int64_t lane_bytes(const FormatRow& format) {
  return format.family == Family::Minifloat && format.bits == 8 ? 2 : 4;
}

/// Where the parts of a panel lie.
struct PackedLayout : PackedShape {
  int64_t groups;
  int64_t step_bytes;
  int64_t zero_points_at;
  int64_t codes_at;
  int64_t panel_bytes;

  explicit PackedLayout(const PackedShape& shape)
      : PackedShape(shape),
        groups(columns == 0 ? 1 : ceil_div(columns, group)),
        step_bytes(kPanelRows * row_of(format).bytes(kStepColumns)),
        zero_points_at(groups * kPanelRows * size_of(scale_dtype)),
        codes_at(whole_lines(zero_points_at + groups * kPanelRows * zero_point_bytes())),
        panel_bytes(codes_at + ceil_div(columns, kStepColumns) * step_bytes) {}

  int64_t panels() const { return ceil_div(rows, kPanelRows); }
  int64_t panel_at(int64_t panel) const { return PackedHeader::kBytes + panel * panel_bytes; }
  int64_t bytes() const { return panel_at(panels()); }

  DType zero_point_dtype() const {
    return zero_points == ZeroPoints::Float ? DType::Float32 : DType::Int8;
  }
  int64_t zero_point_bytes() const {
    return zero_points == ZeroPoints::None ? 0 : size_of(zero_point_dtype());
  }

  Source scales_of(const std::byte* weight, int64_t panel) const {
    return {weight + panel_at(panel), scale_dtype};
  }
  Source zero_points_of(const std::byte* weight, int64_t panel) const {
    return {weight + panel_at(panel) + zero_points_at, zero_point_dtype()};
  }
  const std::byte* codes_of(const std::byte* weight, int64_t panel) const {
    return weight + panel_at(panel) + codes_at;
  }

 private:
  static int64_t whole_lines(int64_t bytes) { return ceil_div(bytes, 64) * 64; }
};

}  // namespace lowcast
