// VNNI on the rows of a matrix that is not packed. Here x is packed instead: the lanes are tokens,
// and four codes of a row are broadcast to them. So the sums come out transposed.

/// The side of a square of sums.
inline constexpr int kSide = kLanes;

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

/// The rest is 0.
LOWCAST_INLINE Words load_at_most(const std::byte* from, int64_t bytes) {
  const __mmask64 mask = ~uint64_t{0} >> std::max<int64_t>(kVectorBytes - bytes, 0);
  return Words(_mm512_maskz_loadu_epi8(mask, from));
}

/// Memory is asked for the next rows while these are multiplied. Each pass over these, which takes
/// `in_pass` of the tokens, asks for its share of the lines, so that memory is never idle.
class Share {
 public:
  Share(int64_t token, int64_t in_pass, int64_t tokens, int64_t lines)
      : begin_(lines * (token / in_pass) / ceil_div(tokens, in_pass)),
        end_(lines * (token / in_pass + 1) / ceil_div(tokens, in_pass)) {}

  LOWCAST_INLINE void fetch(const std::byte* first, int64_t pitch) const {
    for (int64_t line = begin_; line < end_; ++line) __builtin_prefetch(first + line * pitch, 0, 2);
  }

 private:
  int64_t begin_;
  int64_t end_;
};

/// Rows often compete for one set of the cache, which has no more ways than this on some
/// processors.
inline constexpr int kRowsAtOnce = 8;
inline constexpr int kTokenPanels = 3;

/// What a row's sums start from, to make up for x's codes being unsigned.
inline uint32_t start_of_row(const std::byte* row, int64_t columns) {
  Words lanes{};
  for (int64_t at = 0; at < columns; at += kVectorBytes) {
    lanes += Dot::add(Words{}, splat(kTopBits), load_at_most(row + at, columns - at));
  }
  return -sum_of_lanes(lanes);
}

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
          r < some.count ? start_of_row(some.first + r * some.pitch, some.columns) : 0;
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
