#include "cpu/matmul/packing.h"

#include <cstring>

#include "cpu/matmul/panels.h"

namespace lowcast::cpu::matmul {
namespace {

template <class From, class To>
void move_values(const std::byte* from, int64_t from_step, std::byte* to, int64_t to_step,
                 int64_t count) {
  for (int64_t i = 0; i < count; ++i) {
    store_unaligned(to, i * to_step, static_cast<To>(load_unaligned<From>(from, i * from_step)));
  }
}

auto mover_of_scales(const PackedLayout& layout) {
  return size_of(layout.scale_dtype) == 1 ? move_values<uint8_t, uint8_t>
                                          : move_values<uint32_t, uint32_t>;
}

void pack_scales(const PackedLayout& layout, const PlainWeight<const std::byte>& from, int64_t row,
                 std::byte* panel) {
  const int64_t lane = row % kPanelRows;
  const int64_t first = row / from.block_rows * layout.groups;
  const int64_t size = size_of(layout.scale_dtype);
  mover_of_scales(layout)(from.scales + first * size, 1, panel + lane * size, kPanelRows,
                          layout.groups);
  if (layout.zero_points == ZeroPoints::None) return;
  const auto move = layout.zero_points == ZeroPoints::Float ? move_values<uint32_t, uint32_t>
                                                            : move_values<int32_t, int8_t>;
  move(from.zero_points + first * 4, 1,
       panel + layout.zero_points_at + lane * layout.zero_point_bytes(), kPanelRows, layout.groups);
}

void unpack_scales(const PackedLayout& layout, const std::byte* packed, int64_t row,
                   const PlainWeight<std::byte>& to, int64_t to_row) {
  const int64_t panel = row / kPanelRows;
  const int64_t lane = row % kPanelRows;
  const int64_t first = to_row * layout.groups;
  mover_of_scales(layout)((layout.scales_of(packed, panel) + lane).data, kPanelRows,
                          to.scales + first * size_of(layout.scale_dtype), 1, layout.groups);
  if (layout.zero_points == ZeroPoints::None) return;
  const auto move = layout.zero_points == ZeroPoints::Float ? move_values<uint32_t, uint32_t>
                                                            : move_values<int8_t, int32_t>;
  move((layout.zero_points_of(packed, panel) + lane).data, kPanelRows, to.zero_points + first * 4,
       1, layout.groups);
}

}  // namespace

void pack_panels(const Runtime& runtime, const PackedLayout& layout,
                 const PlainWeight<const std::byte>& from, std::byte* packed) {
  const FormatRow& format = row_of(layout.format);
  const int64_t pitch = format.bytes(layout.columns);
  runtime.split(layout.rows, kPanelRows, layout.bytes(), [&](Span some) {
    some.for_each_tile(kPanelRows, [&](Span rows) {
      std::byte* panel = packed + layout.panel_at(rows.begin / kPanelRows);
      std::memset(panel, 0, layout.codes_at);
      for (int64_t row = rows.begin; row < rows.end; ++row) pack_scales(layout, from, row, panel);
      fill_panel(format, {from.codes + rows.begin * pitch, rows.size(), layout.columns, pitch},
                 panel + layout.codes_at);
    });
  });
}

void unpack_rows(const Runtime& runtime, const PackedLayout& layout, const std::byte* packed,
                 Source rows, int64_t count, const PlainWeight<std::byte>& to) {
  const FormatRow& format = row_of(layout.format);
  runtime.split(count, kPanelRows, count * layout.columns, [&](Span some) {
    for (int64_t i = some.begin; i < some.end; ++i) {
      const int64_t row = rows ? rows.integer(i) : i;
      read_row(format, layout.codes_of(packed, row / kPanelRows), row % kPanelRows, layout.columns,
               to.codes + i * format.bytes(layout.columns));
      if (i % to.block_rows == 0) unpack_scales(layout, packed, row, to, i / to.block_rows);
    }
  });
}

}  // namespace lowcast::cpu::matmul
