// Writes and reads the panels of a packed weight. It only moves bytes, so it has no reference.
#pragma once

#include "cpu/runtime.h"
#include "task/packed_layout.h"

namespace lowcast::cpu::matmul {

/// A dense quantized matrix. Its zero points are Int32 or Float32, and null if it has none.
template <class Byte>
struct PlainWeight {
  Byte* codes;
  Byte* scales;
  Byte* zero_points;
  int64_t block_rows;  ///< The rows that share a row of scales.
};

void pack_panels(const Runtime& runtime, const PackedLayout& layout,
                 const PlainWeight<const std::byte>& from, std::byte* packed);

/// Row i of `to` becomes the weight's row `rows[i]`, or its row i if there are no `rows`.
void unpack_rows(const Runtime& runtime, const PackedLayout& layout, const std::byte* packed,
                 Source rows, int64_t count, const PlainWeight<std::byte>& to);

}  // namespace lowcast::cpu::matmul
