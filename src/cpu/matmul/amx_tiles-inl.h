// Integer sums on AMX. A tile is a whole band, and goes through the registers 32 tokens by two
// panels at a time.

/// The registers take kSteps of a run at once.
template <Format kFormat, Totals kTotals, int kSteps>
class AmxTiles {
  using Vectors = IntegerTiles<kFormat, Dot, kTotals>;
  using Decoder = Vectors::Decoder;
  static constexpr int64_t kDepth = kSteps * kStepColumns;

 public:
  static constexpr Arrangement kArrangement{
      .offset = Decoder::kOffset, .splits_parity = Decoder::kIsPacked, .steps_together = kSteps};

  static void multiply(const Tile& tile) {
    const MatrixRegisters registers(kDepth);
    for (int panel = 0; panel < tile.panels; panel += 2) {
      for (int64_t token = 0; token < tile.tokens; token += 2 * kSide) {
        with_squares(
            tile.tokens - token, (tile.panels - panel) * kPanelRows,
            [&]<int kLefts, int kPanels>() { multiply_part<kLefts, kPanels>(tile, token, panel); });
      }
    }
  }

 private:
  /// Steps that are missing keep what the room had, which meets the zeros that x is padded with.
  template <int kPanels>
  LOWCAST_INLINE static Matrices weights_at(const std::byte* codes, int64_t panel_bytes, int steps,
                                            Words (&room)[kPanels][2 * kSteps]) {
    if (!Decoder::kIsPacked && steps >= kSteps) return {codes, kVectorBytes, panel_bytes};
    LOWCAST_UNROLL for (int p = 0; p < kPanels; ++p) {
      LOWCAST_UNROLL for (int step = 0; step < kSteps; ++step) {
        if (step >= steps) break;
        const std::byte* from = codes + p * panel_bytes + step * Decoder::kStepBytes;
        const Words first = Decoder::quad(from, 0, 0);
        room[p][2 * step + 1] = Decoder::quad(from, 1, 0);
        room[p][2 * step] = first;
      }
    }
    return {reinterpret_cast<const std::byte*>(room), kVectorBytes, sizeof room[0]};
  }

  template <int kLefts, int kPanels>
  static void multiply_part(const Tile& given, int64_t token, int panel) {
    using Registers = Squares<kLefts, kPanels, false>;
    const Tile tile = given;  // Stores to the totals cannot change a copy.
    const Run first = tile.runs[tile.first_run];
    const int64_t tokens = std::min<int64_t>(tile.tokens - token, kLefts * kSide);
    const Share share(token, 2 * kSide, tile.tokens, kSteps * Decoder::kStepBytes / kVectorBytes);
    Words room[kPanels][2 * kSteps];
    typename Registers::Sums sums;

    const std::byte* x = tile.x;
    const std::byte* last_headers = nullptr;
    for (int64_t index = tile.first_run;; ++index) {
      const std::byte* headers = x + token * sizeof(RunHeader);
      if (index < tile.end_run) {
        const Run run = tile.runs[index];
        const std::byte* codes = tile.codes + panel * tile.panel_bytes +
                                 (run.first_step - first.first_step) * Decoder::kStepBytes;
        x += tile.tokens * kDepth;
        Registers::clear();
        for (int steps = run.steps; steps > 0; steps -= kSteps) {
          share.fetch(codes + 2 * tile.panel_bytes, kVectorBytes);
          share.fetch(codes + 3 * tile.panel_bytes, kVectorBytes);
          Registers::add({x + token * kDepth, kDepth, kSide * kDepth},
                         weights_at(codes, tile.panel_bytes, steps, room));
          x += tile.tokens * kDepth;
          codes += kSteps * Decoder::kStepBytes;
        }
      }
      // The last run is scaled while the registers are busy with this one.
      if (last_headers != nullptr) {
        const int64_t group = tile.runs[index - 1].group - first.group;
        for (int64_t t = 0; t < tokens; ++t) {
          const std::byte* header = last_headers + t * sizeof(RunHeader);
          const uint32_t start = kTotals == Totals::WithZeroPoints ? 0 : load<uint32_t>(header);
          LOWCAST_UNROLL for (int p = 0; p < kPanels; ++p) {
            Vectors::add_to_totals(tile, panel + p, group, header,
                                   {sums[t / kSide][p][t % kSide] + start},
                                   tile.totals + (token + t) * kStripRows * sizeof(float));
          }
        }
      }
      if (index == tile.end_run) return;
      Registers::save(sums);
      last_headers = headers;
    }
  }
};

template <class Tiles>
constexpr IntegerKernels kOnAmx{Tiles::kArrangement,
                                {.most_tokens = kBandTokens,
                                 .by_tokens = {},
                                 .paired = {},
                                 .wide = Tiles::multiply,
                                 .wide_panels = kMostPanels}};

inline IntegerKernels integers_on_amx(Format format, bool has_zero_points, bool in_blocks) {
  return with_totals(format, has_zero_points, [&]<Format kFormat, Totals kTotals>() {
    return in_blocks ? kOnAmx<AmxTiles<kFormat, kTotals, kActivationBlock / kStepColumns>>
                     : kOnAmx<AmxTiles<kFormat, kTotals, kAmxDepth / kStepColumns>>;
  });
}
