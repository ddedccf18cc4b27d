// AMX on the rows of a matrix that is not packed, which are the left matrices as they lie.

template <int kLefts, int kRights>
void multiply_squares(const PlainRows rows, const std::byte* x, const Share share, int32_t* sums) {
  using Registers = Squares<kLefts, kRights, true>;
  const int64_t panel_bytes = token_panel_bytes(rows.columns);
  const std::byte* next_rows = rows.first + 2 * kSide * rows.pitch;
  Registers::clear();
  for (int64_t at = 0; at < rows.columns; at += kAmxDepth) {
    share.fetch(next_rows + at, rows.pitch);
    Matrices lefts{rows.first + at, rows.pitch, kSide * rows.pitch};
    Words edge[kLefts * kSide];  // The sums of any rows that it lacks are not used.
    if (rows.count < kLefts * kSide || rows.columns - at < kAmxDepth) {
      for (int64_t row = 0; row < rows.count; ++row) {
        edge[row] = load_at_most(lefts.first + row * rows.pitch, rows.columns - at);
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

inline void multiply_rows_on_amx(const PlainRows& rows, const std::byte* x, int64_t tokens,
                                 int32_t* sums) {
  const MatrixRegisters registers(kAmxDepth);
  for (int64_t row = 0; row < rows.count; row += 2 * kSide) {
    const PlainRows some = rows.part(row, 2 * kSide);
    for (int64_t token = 0; token < tokens; token += 2 * kSide) {
      with_squares(some.count, tokens - token, [&]<int kLefts, int kRights>() {
        multiply_squares<kLefts, kRights>(
            some, x + token / kPanelRows * token_panel_bytes(rows.columns),
            Share(token, 2 * kSide, tokens, 2 * kSide), sums + token * kStripRows + row);
      });
    }
  }
}
