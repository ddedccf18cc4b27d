// Tiles with integer sums. Included once by each instruction set.

/// What a step's bytes stand for. `quad` gives four columns of each row, as unsigned bytes: the
/// first or the second four that a token has for the step.
template <Format kFormat, class Dot>
struct IntegerDecoder {
  static constexpr bool kIsPacked = row_of(kFormat).packed();
  static constexpr int64_t kStepBytes = kPanelRows * row_of(kFormat).bytes(kStepColumns);
  static constexpr int32_t kOffset = kFormat == Format::Int4   ? 8
                                     : kFormat != Format::Int8 ? 12
                                     : Dot::kIsSigned          ? 0
                                                               : 128;
  static constexpr Table kFloat4 = doubled_float4(12);

  LOWCAST_INLINE static Words quad(const std::byte* step, int half, int vector) {
    if constexpr (kIsPacked) {
      const auto bytes = load<Words>(step, vector);
      const Words nibbles = half == 0 ? low_nibbles(bytes) : high_nibbles(bytes);
      return kFormat == Format::Int4 ? nibbles : look_up(kFloat4, nibbles);
    } else {
      const auto bytes = load<Words>(step, half * kVectors + vector);
      return Dot::kIsSigned ? bytes ^ kTopBits : bytes;
    }
  }
};

enum class Totals : uint8_t { Scaled, WithZeroPoints, Exact };

template <Format kFormat, class Dot, Totals kTotals>
struct IntegerTiles {
  using Decoder = IntegerDecoder<kFormat, Dot>;

  template <int kTokens, int kPanels>
  LOWCAST_INLINE static void add_step(const std::byte* step, int64_t panel_bytes,
                                      const std::byte* x, Words (*sums)[kTokens][kVectors]) {
    constexpr int kWidth = kPanels * kVectors;
    LOWCAST_UNROLL for (int half = 0; half < 2; ++half) {
      Words weights[kWidth];
      LOWCAST_UNROLL for (int v = 0; v < kWidth; ++v) {
        weights[v] = Decoder::quad(step + v / kVectors * panel_bytes, half, v % kVectors);
      }
      LOWCAST_UNROLL for (int t = 0; t < kTokens; ++t) {
        const Words codes = splat(load<uint32_t>(x, 2 * t + half));
        LOWCAST_UNROLL for (int v = 0; v < kWidth; ++v) {
          Words& sum = sums[v / kVectors][t][v % kVectors];
          sum = Dot::add(sum, weights[v], codes);
        }
      }
    }
  }

  /// Returns the first that is of a later run.
  LOWCAST_INLINE static const Leftover* add_leftovers(const std::byte* steps, int64_t run,
                                                      const Leftover* next,
                                                      Words (&sums)[kVectors]) {
    for (; next->run == run; ++next) {
      const std::byte* quad = steps + int64_t{next->quad} * kPanelRows * 4;
      const Words codes = splat(static_cast<uint32_t>(next->codes));
      LOWCAST_UNROLL for (int v = 0; v < kVectors; ++v) {
        sums[v] = Dot::add(sums[v], load<Words>(quad, v), codes);
      }
    }
    return next;
  }

  LOWCAST_INLINE static Floats term(Words sum, Floats zero_point, bool is_float, Words sum_of_x) {
    if (!is_float) return to_floats(sum - (to_words(zero_point) + Decoder::kOffset) * sum_of_x);
    return to_floats(sum - Decoder::kOffset * sum_of_x) - zero_point * to_floats(sum_of_x);
  }

  /// `group` counts from the tile's first.
  LOWCAST_INLINE static void add_to_totals(const Tile& tile, int panel, int64_t group,
                                           const std::byte* header, const Words (&sums)[kVectors],
                                           std::byte* totals) {
    const Words sum_of_x = splat(load<uint32_t>(header, 0));
    const Floats scale = splat(load<float>(header, 1));
    LOWCAST_UNROLL for (int v = 0; v < kVectors; ++v) {
      const Words sum = Dot::finish(sums[v]);
      const int at = panel * kVectors + v;
      if constexpr (kTotals == Totals::Exact) {
        store(totals, at, load<Words>(totals, at) + sum);
      } else {
        Floats value = to_floats(sum);
        if constexpr (kTotals == Totals::WithZeroPoints) {
          value = term(sum, zero_points_of(tile, panel, group, v), tile.has_float_zero_points,
                       sum_of_x);
        }
        const Floats scales = scales_of(tile, panel, group, v) * scale;
        store(totals, at, load<Floats>(totals, at) + value * scales);
      }
    }
  }

  template <int kTokens, int kPanels = 1>
  static void multiply(const Tile& given) {
    const Tile tile = given;  // Stores to the totals cannot change a copy.
    const Leftover* leftovers[kTokens] = {};
    if constexpr (Dot::kNeedsLeftovers) {
      for (int t = 0; t < kTokens; ++t) {
        leftovers[t] = tile.leftovers + t * tile.leftovers_pitch;
        while (leftovers[t]->run < tile.first_run) ++leftovers[t];
      }
    }
    const Run first = tile.runs[tile.first_run];
    const std::byte* x = tile.x;
    constexpr bool kFetchesNextPanels = kTokens == kIntegerTile && kPanels == 2;
    const std::byte* next = tile.codes + kPanels * tile.panel_bytes + tile.share_at;
    for (int64_t index = tile.first_run; index < tile.end_run; ++index) {
      const Run& run = tile.runs[index];
      const std::byte* headers = x;
      x += kTokens * sizeof(RunHeader);

      Words sums[kPanels][kTokens][kVectors];
      LOWCAST_UNROLL for (int i = 0; i < kPanels * kTokens; ++i) {
        const int t = i % kTokens;
        const uint32_t start =
            kTotals == Totals::WithZeroPoints ? 0 : load<uint32_t>(headers, 2 * t);
        LOWCAST_UNROLL for (Words& sum : sums[i / kTokens][t]) sum = splat(start);
      }
      const std::byte* const codes =
          tile.codes + (run.first_step - first.first_step) * Decoder::kStepBytes;
      const std::byte* const end = codes + run.steps * Decoder::kStepBytes;
      const std::byte* step = codes;
      do {
        LOWCAST_UNROLL for (int p = 0; p < kPanels; ++p) {
          fetch_ahead<kPanels>(step + p * tile.panel_bytes, Decoder::kStepBytes);
          if constexpr (kTokens == 1) add_step<1, 1>(step + p * tile.panel_bytes, 0, x, sums + p);
          if constexpr (kFetchesNextPanels) __builtin_prefetch(next + p * tile.panel_bytes, 0, 2);
        }
        if constexpr (kTokens > 1) add_step<kTokens, kPanels>(step, tile.panel_bytes, x, sums);
        next += tile.share_of_step;
        x += kTokens * kStepColumns;
      } while ((step += Decoder::kStepBytes) != end);

      const int64_t group = run.group - first.group;
      LOWCAST_UNROLL for (int t = 0; t < kTokens; ++t) {
        const Leftover* const own = leftovers[t];
        LOWCAST_UNROLL for (int p = 0; p < kPanels; ++p) {
          if constexpr (Dot::kNeedsLeftovers) {
            leftovers[t] = add_leftovers(codes + p * tile.panel_bytes, index, own, sums[p][t]);
          }
          add_to_totals(tile, p, group, headers + t * sizeof(RunHeader), sums[p][t],
                        tile.totals + t * kStripRows * sizeof(float));
        }
      }
    }
  }

  static constexpr Arrangement kArrangement{Decoder::kOffset, Decoder::kIsPacked,
                                            Dot::kStartsInHalves, Dot::kNeedsLeftovers};
};
