#include "cpu/matmul/panels.h"

#include <algorithm>
#include <array>
#include <cstring>

#include "task/packed_layout.h"

namespace lowcast::cpu::matmul {
namespace {

// Every processor has vectors of this size, and moving codes needs no wider ones.
using Bytes = uint8_t __attribute__((vector_size(16)));
using Pairs = uint16_t __attribute__((vector_size(16)));
using Quads = uint32_t __attribute__((vector_size(16)));

constexpr int64_t kLine = 64;
constexpr int64_t kQuadsOfPanel = kPanelRows * 4;

uint32_t flipped_bits(const FormatRow& format) {
  return flipped_bit(format) * (format.packed() ? 0x11111111 : 0x01010101);
}

/// Moves 16 bytes of each of 4 rows.
void transpose_quads(const std::byte* from, int64_t pitch, uint32_t flip, std::byte* to) {
  std::array<Quads, 4> rows;
  for (int i = 0; i < 4; ++i) rows[i] = load_unaligned<Quads>(from + i * pitch) ^ flip;
  const Quads low01 = __builtin_shufflevector(rows[0], rows[1], 0, 4, 1, 5);
  const Quads low23 = __builtin_shufflevector(rows[2], rows[3], 0, 4, 1, 5);
  const Quads high01 = __builtin_shufflevector(rows[0], rows[1], 2, 6, 3, 7);
  const Quads high23 = __builtin_shufflevector(rows[2], rows[3], 2, 6, 3, 7);
  store_unaligned(to, 0, __builtin_shufflevector(low01, low23, 0, 1, 4, 5));
  store_unaligned(to, 4, __builtin_shufflevector(low01, low23, 2, 3, 6, 7));
  store_unaligned(to, 8, __builtin_shufflevector(high01, high23, 0, 1, 4, 5));
  store_unaligned(to, 12, __builtin_shufflevector(high01, high23, 2, 3, 6, 7));
}

/// The same in lanes of 2 bytes.
void transpose_pairs(const std::byte* from, int64_t pitch, std::byte* to) {
  for (int64_t row = 0; row < 4; ++row) {
    for (int64_t i = 0; i < 8; ++i) {
      store_unaligned(to, i * kPanelRows + row, load_unaligned<uint16_t>(from + row * pitch, i));
    }
  }
}

/// Moves 16 bytes of each of 4 columns.
void weave_columns(const std::byte* from, int64_t pitch, std::byte* to) {
  std::array<Pairs, 2> low;
  std::array<Pairs, 2> high;
  for (int i = 0; i < 2; ++i) {
    const Bytes a = load_unaligned<Bytes>(from + 2 * i * pitch) ^ 0x80;
    const Bytes b = load_unaligned<Bytes>(from + (2 * i + 1) * pitch) ^ 0x80;
    low[i] = Pairs(
        __builtin_shufflevector(a, b, 0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23));
    high[i] = Pairs(__builtin_shufflevector(a, b, 8, 24, 9, 25, 10, 26, 11, 27, 12, 28, 13, 29, 14,
                                            30, 15, 31));
  }
  store_unaligned(to, 0, __builtin_shufflevector(low[0], low[1], 0, 8, 1, 9, 2, 10, 3, 11));
  store_unaligned(to, 1, __builtin_shufflevector(low[0], low[1], 4, 12, 5, 13, 6, 14, 7, 15));
  store_unaligned(to, 2, __builtin_shufflevector(high[0], high[1], 0, 8, 1, 9, 2, 10, 3, 11));
  store_unaligned(to, 3, __builtin_shufflevector(high[0], high[1], 4, 12, 5, 13, 6, 14, 7, 15));
}

/// Fills the lanes from byte `first` of each row on.
template <class Lane>
void fill_lanes(const FormatRow& format, uint32_t flip, const CodeMatrix& codes, int64_t first,
                std::byte* panel) {
  constexpr int64_t kSize = sizeof(Lane);
  const int64_t given = format.bytes(codes.columns);
  const int64_t padded = format.bytes(ceil_div(codes.columns, kStepColumns) * kStepColumns);
  for (int64_t at = first; at < padded; at += kSize) {
    for (int64_t row = 0; row < kPanelRows; ++row) {
      Lane lane = 0;
      if (row < codes.rows && at + kSize <= given) {
        lane = load_unaligned<Lane>(codes.data + row * codes.pitch + at);
      } else if (row < codes.rows && at < given) {
        std::memcpy(&lane, codes.data + row * codes.pitch + at, given - at);
      }
      store_unaligned<Lane>(panel + at * kPanelRows, row, static_cast<Lane>(lane ^ flip));
    }
  }
}

template <class Lane>
void read_lanes(const FormatRow& format, const std::byte* panel, int64_t row, int64_t bytes,
                std::byte* codes) {
  constexpr int64_t kSize = sizeof(Lane);
  const auto flip = static_cast<Lane>(flipped_bits(format));
  const int64_t whole = bytes / kSize;
  for (int64_t i = 0; i < whole; ++i) {
    store_unaligned<Lane>(codes, i, load_unaligned<Lane>(panel, i * kPanelRows + row) ^ flip);
  }
  if (bytes == whole * kSize) return;
  const Lane last = load_unaligned<Lane>(panel, whole * kPanelRows + row) ^ flip;
  std::memcpy(codes + whole * kSize, &last, bytes - whole * kSize);
}

void fill_flipped(const FormatRow& format, uint32_t flip, const CodeMatrix& codes,
                  std::byte* panel) {
  const int64_t lane = lane_bytes(format);
  const int64_t pitch = codes.pitch;
  const int64_t whole = codes.rows < kPanelRows ? 0 : format.bytes(codes.columns) / kLine * kLine;
  // Whole cache lines of four rows at a time, since the rows often compete for one cache set.
  for (int64_t line = 0; line < whole; line += kLine) {
    for (int64_t row = 0; row < kPanelRows; row += 4) {
      for (int64_t at = line; at < line + kLine; at += sizeof(Quads)) {
        const std::byte* from = codes.data + row * pitch + at;
        std::byte* to = panel + at * kPanelRows + row * lane;
        lane == 2 ? transpose_pairs(from, pitch, to) : transpose_quads(from, pitch, flip, to);
      }
    }
  }
  (lane == 2 ? fill_lanes<uint16_t> : fill_lanes<uint32_t>)(format, flip, codes, whole, panel);
}

}  // namespace

void fill_panel(const FormatRow& format, const CodeMatrix& codes, std::byte* panel) {
  fill_flipped(format, flipped_bits(format), codes, panel);
}

void fill_signed_panel(const CodeMatrix& codes, std::byte* panel) {
  fill_flipped(row_of(Format::Int8), 0, codes, panel);
}

void fill_panels_from_columns(const CodeMatrix& codes, int64_t panel_bytes, std::byte* panels) {
  const auto [data, rows, columns, pitch] = codes;
  const int64_t padded = ceil_div(columns, kStepColumns) * kStepColumns;
  for (int64_t column = 0; column < padded; column += 4) {
    // No processor foresees such long strides.
    constexpr int64_t kAhead = 24;
    for (int64_t next = column + kAhead; next < std::min(column + kAhead + 4, columns); ++next) {
      for (int64_t row = 0; row < rows + kLine - 1; row += kLine) {
        __builtin_prefetch(data + next * pitch + std::min(row, rows - 1), 0, 2);
      }
    }
    for (int64_t row = 0; row < rows; row += kPanelRows) {
      std::byte* to = panels + row / kPanelRows * panel_bytes + column * kPanelRows;
      if (row + kPanelRows <= rows && column + 4 <= columns) {
        weave_columns(data + column * pitch + row, pitch, to);
        continue;
      }
      std::array<std::byte, kQuadsOfPanel> edge{};
      for (int64_t i = 0; i < std::min<int64_t>(4, columns - column); ++i) {
        std::memcpy(&edge[i * kPanelRows], data + (column + i) * pitch + row,
                    std::min(kPanelRows, rows - row));
      }
      weave_columns(edge.data(), kPanelRows, to);
    }
  }
}

void read_row(const FormatRow& format, const std::byte* panel, int64_t row, int64_t columns,
              std::byte* codes) {
  const auto read = lane_bytes(format) == 2 ? read_lanes<uint16_t> : read_lanes<uint32_t>;
  read(format, panel, row, format.bytes(columns), codes);
}

}  // namespace lowcast::cpu::matmul
