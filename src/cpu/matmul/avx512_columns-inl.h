// `fill_panels_from_columns`, four panels at a time.

/// Within each 16 bytes, `a` gets the first halves of both, interleaved, and `b` the second halves.
LOWCAST_INLINE void interleave_bytes(__m512i& a, __m512i& b) {
  const __m512i first = _mm512_unpacklo_epi8(a, b);
  b = _mm512_unpackhi_epi8(a, b);
  a = first;
}

inline void weave_panels(const CodeMatrix& codes, int64_t panel_bytes, std::byte* panels) {
  constexpr int64_t kAhead = 24;  // No processor foresees such long strides.
  const auto [data, rows, columns, pitch] = codes;
  const int64_t padded = ceil_div(columns, kStepColumns) * kStepColumns;
  for (int64_t column = 0; column < padded; column += 4) {
    for (int64_t row = 0; row < rows; row += kVectorBytes) {
      __m512i lines[4];
      LOWCAST_UNROLL for (int i = 0; i < 4; ++i) {
        const std::byte* from = data + (column + i) * pitch + row;
        __builtin_prefetch(from + kAhead * pitch, 0, 2);
        __builtin_prefetch(from + kAhead * pitch + kVectorBytes - 1, 0, 2);
        const Words line = column + i < columns ? load_at_most(from, rows - row) : Words{};
        // Each 16 bytes get four rows of each panel, so that no later shuffle has to leave them.
        lines[i] = __m512i(__builtin_shufflevector(line, line, 0, 4, 8, 12, 1, 5, 9, 13, 2, 6, 10,
                                                   14, 3, 7, 11, 15) ^
                           kTopBits);
      }
      interleave_bytes(lines[0], lines[2]);
      interleave_bytes(lines[1], lines[3]);
      interleave_bytes(lines[0], lines[1]);
      interleave_bytes(lines[2], lines[3]);
      LOWCAST_UNROLL for (int i = 0; i < 4; ++i) {
        if (row + i * kPanelRows >= rows) break;
        store(panels + (row / kPanelRows + i) * panel_bytes, column / 4, lines[i]);
      }
    }
  }
}
