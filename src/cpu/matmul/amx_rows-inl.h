// AMX on the rows of a matrix that is not packed. They are the left matrices as they lie, and x is
// packed instead. So the sums come out transposed.

/// Interleaving the first half of the rows with the second, again and again, sorts the lanes.
LOWCAST_INLINE void store_transposed(const Words (&square)[kSide], int32_t* sums) {
  Words rows[kSide];
  LOWCAST_UNROLL for (int i = 0; i < kSide; ++i) rows[i] = square[i];
  LOWCAST_UNROLL for (int sorted = 1; sorted < kSide; sorted *= 2) {
    Words mixed[kSide];
    LOWCAST_UNROLL for (int i = 0; i < kSide / 2; ++i) {
      const Words a = rows[i];
      const Words b = rows[i + kSide / 2];
      mixed[2 * i] =
          __builtin_shufflevector(a, b, 0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23);
      mixed[2 * i + 1] = __builtin_shufflevector(a, b, 8, 24, 9, 25, 10, 26, 11, 27, 12, 28, 13, 29,
                                                 14, 30, 15, 31);
    }
    LOWCAST_UNROLL for (int i = 0; i < kSide; ++i) rows[i] = mixed[i];
  }
  LOWCAST_UNROLL for (int i = 0; i < kSide; ++i) store(sums + i * kStripRows, 0, rows[i]);
}

template <int kLefts, int kRights>
void multiply_some_rows(const PlainRows rows, const std::byte* x, const Share share, int32_t* sums) {
  using Registers = Squares<kLefts, kRights, true>;
  const int64_t panel_bytes = amx_panel_bytes(rows.columns);
  const std::byte* next_rows = rows.first + 2 * kSide * rows.pitch;
  Registers::clear();
  for (int64_t at = 0; at < rows.columns; at += kAmxDepth) {
    share.fetch(next_rows + at, rows.pitch);
    Matrices lefts{rows.first + at, rows.pitch, kSide * rows.pitch};
    // At an edge, what else the copy holds meets zeros of x, or makes sums that are not used.
    Words edge[kLefts * kSide];
    if (rows.count < kLefts * kSide || rows.columns - at < kAmxDepth) {
      const __mmask64 mask = ~uint64_t{0} >> std::max<int64_t>(at + kAmxDepth - rows.columns, 0);
      for (int64_t row = 0; row < rows.count; ++row) {
        edge[row] = Words(_mm512_maskz_loadu_epi8(mask, lefts.first + row * rows.pitch));
      }
      lefts = {reinterpret_cast<const std::byte*>(edge), kVectorBytes, kSide * kVectorBytes};
    }
    Registers::add(lefts, {x + at * kPanelRows, kVectorBytes, panel_bytes});
  }
  typename Registers::Sums squares;
  Registers::save(squares);
  for (int left = 0; left < kLefts; ++left) {
    for (int right = 0; right < kRights; ++right) {
      store_transposed(squares[left][right], sums + (right * kStripRows + left) * kSide);
    }
  }
}

inline void multiply_rows(const PlainRows& rows, const std::byte* x, int64_t tokens,
                          int32_t* sums) {
  const MatrixRegisters registers(kAmxDepth);
  for (int64_t row = 0; row < rows.count; row += 2 * kSide) {
    const PlainRows some{rows.first + row * rows.pitch, rows.pitch,
                         std::min<int64_t>(rows.count - row, 2 * kSide), rows.columns};
    for (int64_t token = 0; token < tokens; token += 2 * kSide) {
      with_squares(some.count, tokens - token, [&]<int kLefts, int kRights>() {
        multiply_some_rows<kLefts, kRights>(
            some, x + token / kPanelRows * amx_panel_bytes(rows.columns),
            Share(token, tokens, 2 * kSide), sums + token * kStripRows + row);
      });
    }
  }
}
