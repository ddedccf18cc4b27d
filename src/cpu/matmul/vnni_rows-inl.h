// VNNI on the rows of a matrix that is not packed.

/// What the sums with these codes start from, to make up for the other side's being unsigned.
inline uint32_t start_for(const std::byte* codes, int64_t columns) {
  Words lanes{};
  int64_t at = 0;
  for (; columns - at > kVectorBytes; at += kVectorBytes) {
    lanes += Dot::add(Words{}, splat(kTopBits), load<Words>(codes + at));
  }
  return -sum_of_lanes(Dot::add(lanes, splat(kTopBits), load_at_most(codes + at, columns - at)));
}

// For a few tokens the lanes are columns, and are added up at the end.

inline constexpr int kDotTokens = kSide / kPlainRows;

template <int kTokens>
void dot_tokens(const PlainRows& rows, const std::byte* x, const uint32_t* starts,
                const Share share, int32_t* sums) {
  const std::byte* firsts[kPlainRows];
  find_rows(rows, firsts);
  const int64_t columns = rows.columns;
  Words lanes[kSide] = {};
  const auto add = [&](int64_t at, auto read) __attribute__((always_inline)) {
    share.fetch(rows.first + kPlainRows * rows.pitch + at, rows.pitch);
    Words weights[kPlainRows];
    LOWCAST_UNROLL for (int r = 0; r < kPlainRows; ++r) weights[r] =
        read(firsts[r] + at) ^ kTopBits;
    LOWCAST_UNROLL for (int t = 0; t < kTokens; ++t) {
      const Words codes = read(x + t * columns + at);
      LOWCAST_UNROLL for (int r = 0; r < kPlainRows; ++r) {
        lanes[t * kPlainRows + r] = Dot::add(lanes[t * kPlainRows + r], weights[r], codes);
      }
    }
  };
  int64_t at = 0;
  for (; at + kVectorBytes <= columns; at += kVectorBytes) {
    add(at, [](const std::byte* from) { return load<Words>(from); });
  }
  if (at < columns)
    add(at, [&](const std::byte* from) { return load_at_most(from, columns - at); });
  const Words totals = sums_of_rows(lanes);
  LOWCAST_UNROLL for (int i = 0; i < kTokens * kPlainRows; ++i) {
    sums[i / kPlainRows * kStripRows + i % kPlainRows] =
        static_cast<int32_t>(totals[i] + starts[i / kPlainRows]);
  }
}

inline void dot_few_tokens(const PlainRows& rows, const std::byte* x, int64_t tokens,
                           int32_t* sums) {
  constexpr std::array kByTokens{dot_tokens<1>, dot_tokens<2>, dot_tokens<3>,
                                 dot_tokens<kDotTokens>};
  std::array<uint32_t, kBandTokens> starts;
  for (int64_t t = 0; t < tokens; ++t) starts[t] = start_for(x + t * rows.columns, rows.columns);
  for (int64_t row = 0; row < rows.count; row += kPlainRows) {
    for (int64_t t = 0; t < tokens; t += kDotTokens) {
      kByTokens[std::min<int64_t>(tokens - t, kDotTokens) - 1](
          rows.part(row, kPlainRows), x + t * rows.columns, &starts[t],
          Share(t, kDotTokens, tokens, kPlainRows), sums + t * kStripRows + row);
    }
  }
}

// For more, x is packed: the lanes are tokens, and four codes of a row are broadcast to them. So
// the sums come out transposed.

/// Rows often compete for one set of the cache, which has no more ways than this on some
/// processors.
inline constexpr int kRowsAtOnce = 8;
inline constexpr int kTokenPanels = 3;

/// Adds to kRowsAtOnce rows of each square, from `first` on.
template <int kPanels>
void multiply_token_panels(const PlainRows& rows, int64_t first, const std::byte* x,
                           const Share share, Words (*squares)[kSide]) {
  const int64_t columns = rows.columns;
  const int64_t panel_bytes = token_panel_bytes(columns);
  const std::byte* starts[kRowsAtOnce];
  Words sums[kRowsAtOnce][kPanels];
  LOWCAST_UNROLL for (int r = 0; r < kRowsAtOnce; ++r) {
    starts[r] = rows.first + std::min(first + r, rows.count - 1) * rows.pitch;
    LOWCAST_UNROLL for (int p = 0; p < kPanels; ++p) sums[r][p] = squares[p][first + r];
  }
  Words edge[kRowsAtOnce];
  for (int64_t line = 0; line < columns; line += kVectorBytes) {
    share.fetch(rows.first + (first + kSide) * rows.pitch + line, rows.pitch);
    int64_t at = line;
    if (columns - line < kVectorBytes) {
      LOWCAST_UNROLL for (int r = 0; r < kRowsAtOnce; ++r) {
        edge[r] = load_at_most(starts[r] + line, columns - line);
        starts[r] = reinterpret_cast<const std::byte*>(&edge[r]);
      }
      at = 0;
    }
    for (const int64_t end = at + kVectorBytes; at < end; at += 4, x += kVectorBytes) {
      Words codes[kPanels];
      LOWCAST_UNROLL for (int p = 0; p < kPanels; ++p) codes[p] = load<Words>(x + p * panel_bytes);
      LOWCAST_UNROLL for (int r = 0; r < kRowsAtOnce; ++r) {
        const Words weights = splat(load<uint32_t>(starts[r] + at));
        LOWCAST_UNROLL for (int p = 0; p < kPanels; ++p) {
          sums[r][p] = Dot::add(sums[r][p], codes[p], weights);
        }
      }
    }
  }
  LOWCAST_UNROLL for (int r = 0; r < kRowsAtOnce; ++r) {
    LOWCAST_UNROLL for (int p = 0; p < kPanels; ++p) squares[p][first + r] = sums[r][p];
  }
}

inline void multiply_rows(const PlainRows& rows, const std::byte* x, int64_t tokens,
                          int32_t* sums) {
  constexpr std::array kByPanels{multiply_token_panels<1>, multiply_token_panels<2>,
                                 multiply_token_panels<kTokenPanels>};
  const int64_t panels = ceil_div(tokens, kPanelRows);
  Words squares[kBandTokens / kPanelRows][kSide];
  for (int64_t row = 0; row < rows.count; row += kSide) {
    const PlainRows some = rows.part(row, kSide);
    for (int64_t r = 0; r < kSide; ++r) {
      const uint32_t start =
          r < some.count ? start_for(some.first + r * some.pitch, some.columns) : 0;
      for (int64_t p = 0; p < panels; ++p) squares[p][r] = splat(start);
    }
    for (int64_t first = 0; first < some.count; first += kRowsAtOnce) {
      for (int64_t p = 0; p < panels; p += kTokenPanels) {
        kByPanels[std::min<int64_t>(panels - p, kTokenPanels) - 1](
            some, first, x + p * token_panel_bytes(rows.columns),
            Share(p, kTokenPanels, panels, kRowsAtOnce), squares + p);
      }
    }
    for (int64_t p = 0; p < panels; ++p) {
      store_transposed(squares[p], sums + p * kSide * kStripRows + row);
    }
  }
}
