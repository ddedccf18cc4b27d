// Tiles with float sums. Included once by each instruction set. All of them add a row's products in
// the same order and with the same operations, so a token's result does not depend on its tile.

/// What a step's bytes stand for. A column's `code`, less its zero point, times `kUnit` times its
/// scale, is the weight.
template <Format kFormat>
struct FloatDecoder {
  static constexpr int64_t kStepBytes = kPanelRows * row_of(kFormat).bytes(kStepColumns);
  /// An e4m3 code is read as the float16 with the same fields, whose bias is 8 greater.
  static constexpr float kUnit = kFormat == Format::Float4E2M1FN   ? 0.5F
                                 : kFormat == Format::Float8E4M3FN ? 256
                                                                   : 1;
  static constexpr Table kFloat4 = doubled_float4(0);

  LOWCAST_INLINE static Floats code(const std::byte* step, int column, int vector) {
    if constexpr (kFormat == Format::Int4) {
      return to_floats(signed_field(load<Words>(step, vector) ^ 0x88888888, column * 4, 4));
    } else if constexpr (kFormat == Format::Int8) {
      const Words bytes = load<Words>(step, column / 4 * kVectors + vector) ^ kTopBits;
      return to_floats(signed_field(bytes, column % 4 * 8, 8));
    } else if constexpr (kFormat == Format::Float4E2M1FN) {
      const auto bytes = load<Words>(step, vector);
      const Words nibbles = column % 2 == 0 ? low_nibbles(bytes) : high_nibbles(bytes);
      return to_floats(signed_field(look_up(kFloat4, nibbles), column / 2 * 8, 8));
    } else {
      const auto pairs = load<Halves>(step, column / 2 * kVectors + vector);
      const Halves top = column % 2 == 0 ? pairs << 8 : pairs;
      if constexpr (kFormat == Format::Float8E5M2) return widen_halves(top & 0xFF00);
      return widen_halves(Halves(SignedHalves(top) >> 1) & 0xBF80);
    }
  }
};

/// The scales of one run, for kWidth vectors of rows: those of one panel, or of several.
template <Format kFormat, bool kHasZeroPoints, int kWidth>
class ScaledCodes {
 public:
  using Decoder = FloatDecoder<kFormat>;

  LOWCAST_INLINE ScaledCodes(const Tile& tile, const Run& run) : panel_bytes_(tile.panel_bytes) {
    const int64_t group = run.group - tile.runs[tile.first_run].group;
    LOWCAST_UNROLL for (int v = 0; v < kWidth; ++v) {
      scales_[v] = scales_of(tile, v / kVectors, group, v % kVectors) * Decoder::kUnit;
      zero_points_[v] =
          kHasZeroPoints ? zero_points_of(tile, v / kVectors, group, v % kVectors) : Floats{};
    }
  }

  LOWCAST_INLINE Floats value(const std::byte* step, int column, int v) const {
    const Floats code = Decoder::code(step + v / kVectors * panel_bytes_, column, v % kVectors);
    return (kHasZeroPoints ? code - zero_points_[v] : code) * scales_[v];
  }

 private:
  int64_t panel_bytes_;
  Floats scales_[kWidth];
  Floats zero_points_[kWidth];
};

struct ExpandedCodes {
  LOWCAST_INLINE static Floats value(const std::byte* step, int column, int v) {
    return load<Floats>(step, column * kVectors + v);
  }
};

/// A tile's totals while they are in registers.
template <int kTokens, int kWidth>
class FloatSums {
 public:
  LOWCAST_INLINE explicit FloatSums(const std::byte* totals) {
    LOWCAST_UNROLL for (int t = 0; t < kTokens; ++t) {
      LOWCAST_UNROLL for (int v = 0; v < kWidth; ++v) sums_[t][v] = load<Floats>(totals, at(t, v));
    }
  }

  template <class Codes>
  LOWCAST_INLINE void add_step(const Codes& codes, const std::byte* step, const std::byte* x) {
    LOWCAST_UNROLL for (int column = 0; column < kStepColumns; ++column) {
      Floats weights[kWidth];
      LOWCAST_UNROLL for (int v = 0; v < kWidth; ++v) weights[v] = codes.value(step, column, v);
      LOWCAST_UNROLL for (int t = 0; t < kTokens; ++t) {
        const Floats value = splat(load<float>(x, t * kStepColumns + column));
        LOWCAST_UNROLL for (int v = 0; v < kWidth; ++v) {
          sums_[t][v] = multiply_add(value, weights[v], sums_[t][v]);
        }
      }
    }
  }

  LOWCAST_INLINE void save(std::byte* totals) const {
    LOWCAST_UNROLL for (int t = 0; t < kTokens; ++t) {
      LOWCAST_UNROLL for (int v = 0; v < kWidth; ++v) store(totals, at(t, v), sums_[t][v]);
    }
  }

  static constexpr int64_t kStepOfX = kTokens * kStepColumns * sizeof(float);

 private:
  static constexpr int64_t at(int token, int v) { return token * kStripRows / kLanes + v; }

  Floats sums_[kTokens][kWidth];
};

template <Format kFormat, bool kHasZeroPoints>
struct DecodingTiles {
  static constexpr int64_t kStepBytes = FloatDecoder<kFormat>::kStepBytes;

  LOWCAST_INLINE static const std::byte* codes_of(const Tile& tile, const Run& run) {
    return tile.codes + (run.first_step - tile.runs[tile.first_run].first_step) * kStepBytes;
  }

  template <int kTokens, int kPanels = 1>
  static void multiply(const Tile& tile) {
    FloatSums<kTokens, kPanels * kVectors> sums(tile.totals);
    const std::byte* x = tile.x;
    for (int64_t index = tile.first_run; index < tile.end_run; ++index) {
      const Run& run = tile.runs[index];
      const ScaledCodes<kFormat, kHasZeroPoints, kPanels * kVectors> codes(tile, run);
      const std::byte* step = codes_of(tile, run);
      for (int32_t i = 0; i < run.steps; ++i, step += kStepBytes, x += sums.kStepOfX) {
        for (int p = 0; p < kPanels; ++p)
          fetch_ahead<kPanels>(step + p * tile.panel_bytes, kStepBytes);
        sums.add_step(codes, step, x);
      }
    }
    sums.save(tile.totals);
  }

  static void expand(const Tile& tile, float* values) {
    for (int64_t index = tile.first_run; index < tile.end_run; ++index) {
      const Run run = tile.runs[index];
      const ScaledCodes<kFormat, kHasZeroPoints, kVectors> codes(tile, run);
      const std::byte* from = codes_of(tile, run);
      for (int32_t i = 0; i < run.steps; ++i, from += kStepBytes) {
        // The same columns of the next panel come next.
        for (int64_t at = 0; at < kStepBytes; at += 64) {
          __builtin_prefetch(from + tile.panel_bytes + at, 0, 2);
        }
        std::byte step[kStepBytes];  // No store can change a copy, so it is decoded only once.
        std::memcpy(step, from, kStepBytes);
        LOWCAST_UNROLL for (int column = 0; column < kStepColumns; ++column) {
          LOWCAST_UNROLL for (int v = 0; v < kVectors; ++v) {
            store(values, column * kVectors + v, codes.value(step, column, v));
          }
        }
        values += kStepColumns * kPanelRows;
      }
    }
  }
};

struct ExpandedTiles {
  template <int kTokens>
  static void multiply(const Tile& tile) {
    FloatSums<kTokens, kVectors> sums(tile.totals);
    const Run& last = tile.runs[tile.end_run - 1];
    const int64_t steps = last.steps_before + last.steps - tile.runs[tile.first_run].steps_before;
    const std::byte* values = tile.codes;
    const std::byte* x = tile.x;
    for (int64_t i = 0; i < steps; ++i, x += sums.kStepOfX) {
      sums.add_step(ExpandedCodes{}, values, x);
      values += kStepColumns * kPanelRows * sizeof(float);
    }
    sums.save(tile.totals);
  }
};
