// Squares of 16 by 16 sums, and the reading of rows, for both VNNI and AMX.

/// The side of a square of sums.
inline constexpr int kSide = kLanes;

LOWCAST_INLINE Words interleave_low(Words a, Words b) {
  return __builtin_shufflevector(a, b, 0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23);
}

LOWCAST_INLINE Words interleave_high(Words a, Words b) {
  return __builtin_shufflevector(a, b, 8, 24, 9, 25, 10, 26, 11, 27, 12, 28, 13, 29, 14, 30, 15,
                                 31);
}

/// Interleaving the first half of the rows with the second, again and again, sorts the lanes.
LOWCAST_INLINE void store_transposed(const Words (&square)[kSide], int32_t* sums) {
  Words rows[kSide];
  LOWCAST_UNROLL for (int i = 0; i < kSide; ++i) rows[i] = square[i];
  LOWCAST_UNROLL for (int sorted = 1; sorted < kSide; sorted *= 2) {
    Words mixed[kSide];
    LOWCAST_UNROLL for (int i = 0; i < kSide / 2; ++i) {
      mixed[2 * i] = interleave_low(rows[i], rows[i + kSide / 2]);
      mixed[2 * i + 1] = interleave_high(rows[i], rows[i + kSide / 2]);
    }
    LOWCAST_UNROLL for (int i = 0; i < kSide; ++i) rows[i] = mixed[i];
  }
  LOWCAST_UNROLL for (int i = 0; i < kSide; ++i) store(sums + i * kStripRows, 0, rows[i]);
}

/// Lane i of the result is the sum of row i.
LOWCAST_INLINE Words sums_of_rows(Words (&rows)[kSide]) {
  LOWCAST_UNROLL for (int half = kSide / 2; half > 0; half /= 2) {
    LOWCAST_UNROLL for (int i = 0; i < half; ++i) {
      rows[i] = interleave_low(rows[i], rows[i + half]) + interleave_high(rows[i], rows[i + half]);
    }
  }
  return rows[0];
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
