// Moves codes between the rows of a matrix and the panels of task/packed_layout.h.
#pragma once

#include <cstddef>
#include <cstdint>

#include "format/table.h"

namespace lowcast::cpu::matmul {

/// Some rows and columns of a matrix of codes. `pitch` is in bytes.
struct CodeMatrix {
  const std::byte* data;
  int64_t rows;
  int64_t columns;
  int64_t pitch;
};

/// Fills a panel's codes from at most 16 rows that are `pitch` apart. Its padding stands for 0.
void fill_panel(const FormatRow& format, const CodeMatrix& codes, std::byte* panel);

/// The same for int8 codes that stay signed.
void fill_signed_panel(const CodeMatrix& codes, std::byte* panel);

/// Fills neighbouring panels, `panel_bytes` apart, from int8 codes whose columns are `pitch` apart.
void fill_panels_from_columns(const CodeMatrix& codes, int64_t panel_bytes, std::byte* panels);

/// The inverse of `fill_panel`, for one row.
void read_row(const FormatRow& format, const std::byte* panel, int64_t row, int64_t columns,
              std::byte* codes);

}  // namespace lowcast::cpu::matmul
