// Dot products with the rows of a matrix that is not packed, which for a token or two is faster
// than packing them. Included once by each instruction set.

/// The last row stands in for any that are missing.
LOWCAST_INLINE void find_rows(const PlainRows& rows, const std::byte* (&starts)[kPlainRows]) {
  for (int64_t r = 0; r < kPlainRows; ++r) {
    starts[r] = rows.first + std::min(r, rows.count - 1) * rows.pitch;
  }
}

template <class Vector>
LOWCAST_INLINE Vector load_part(const void* from, int64_t bytes) {
  Vector vector{};
  std::memcpy(&vector, from, bytes);
  return vector;
}

template <class Vector>
LOWCAST_INLINE auto sum_of_lanes(Vector vector) {
  auto sum = vector[0];
  for (int lane = 1; lane < kLanes; ++lane) sum += vector[lane];
  return sum;
}

inline void dot_token(const PlainRows& rows, const std::byte* x, int32_t* sums) {
  const std::byte* starts[kPlainRows];
  find_rows(rows, starts);
  const int64_t ahead = kPlainRows * rows.pitch;
  Words lanes[kPlainRows] = {};
  int64_t at = 0;
  for (; at + kVectorBytes <= rows.columns; at += kVectorBytes) {
    const auto codes = load<Words>(x + at);
    LOWCAST_UNROLL for (int r = 0; r < kPlainRows; ++r) {
      __builtin_prefetch(starts[r] + at + ahead, 0, 2);
      lanes[r] = add_signed_products(lanes[r], load<Words>(starts[r] + at), codes);
    }
  }
  const int64_t rest = rows.columns - at;
  LOWCAST_UNROLL for (int r = 0; r < kPlainRows; ++r) {
    if (rest > 0) {
      lanes[r] = add_signed_products(lanes[r], load_part<Words>(starts[r] + at, rest),
                                     load_part<Words>(x + at, rest));
    }
    sums[r] = static_cast<int32_t>(sum_of_lanes(lanes[r]));
  }
}

inline void dot_codes(const PlainRows& rows, const std::byte* x, int64_t tokens, int32_t* sums) {
  for (int64_t row = 0; row < rows.count; row += kPlainRows) {
    for (int64_t t = 0; t < tokens; ++t) {
      dot_token(rows.part(row, kPlainRows), x + t * rows.columns, sums + t * kStripRows + row);
    }
  }
}

template <DType kType>
LOWCAST_INLINE Floats widen(Halves halves) {
  return kType == DType::Float16 ? widen_halves(halves) : Floats(extend(halves) << 16);
}

template <DType kType, int kTokens>
void dot_halves_of(const PlainRows& rows, const float* x, float* sums) {
  const std::byte* starts[kPlainRows];
  find_rows(rows, starts);
  const int64_t columns = rows.columns;
  const int64_t ahead = kPlainRows * rows.pitch;
  Floats lanes[kTokens][kPlainRows] = {};
  int64_t at = 0;
  for (; at + kLanes <= columns; at += kLanes) {
    LOWCAST_UNROLL for (int r = 0; r < kPlainRows; ++r) {
      __builtin_prefetch(starts[r] + 2 * at + ahead, 0, 2);
      const Floats weights = widen<kType>(load<Halves>(starts[r] + 2 * at));
      LOWCAST_UNROLL for (int t = 0; t < kTokens; ++t) {
        lanes[t][r] = multiply_add(load<Floats>(x + t * columns + at), weights, lanes[t][r]);
      }
    }
  }
  const int64_t rest = columns - at;
  LOWCAST_UNROLL for (int r = 0; r < kPlainRows; ++r) {
    LOWCAST_UNROLL for (int t = 0; t < kTokens; ++t) {
      if (rest > 0) {
        lanes[t][r] = multiply_add(load_part<Floats>(x + t * columns + at, rest * 4),
                                   widen<kType>(load_part<Halves>(starts[r] + 2 * at, rest * 2)),
                                   lanes[t][r]);
      }
      sums[t * kStripRows + r] = sum_of_lanes(lanes[t][r]);
    }
  }
}

inline void dot_halves(const PlainRows& rows, DType dtype, const float* x, int64_t tokens,
                       float* sums) {
  using enum DType;
  const auto one = dtype == Float16 ? dot_halves_of<Float16, 1> : dot_halves_of<BFloat16, 1>;
  const auto two = dtype == Float16 ? dot_halves_of<Float16, 2> : dot_halves_of<BFloat16, 2>;
  (tokens == 1 ? one : two)(rows, x, sums);
}
