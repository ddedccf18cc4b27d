// A prologue writes a row into the thread's cache, and the usual row kernels quantize it there.
#include "cpu/backend.h"
#include "cpu/row_makers.h"
#include "cpu/scratch.h"
#include "cpu/traffic.h"

namespace lowcast::cpu {
namespace {

/// One for each thread. A row that is too long to keep goes in tiles, which are made twice if a
/// scale depends on them all.
class RowEncoder {
 public:
  /// In floats. There are none without a quantizer.
  static int64_t room_for(const FusedRows& result) {
    if (!result.quantizer) return 0;
    return tile_length(result) * (result.quantizer->smooth ? 2 : 1);
  }

  RowEncoder(const Runtime& runtime, const FusedRows& result, RowMaker& maker, float* room)
      : runtime_(runtime),
        kernels_(*runtime.kernels),
        result_(result),
        quantizer_(*result.quantizer),
        maker_(maker),
        room_(room),
        stream_(
            is_worth_streaming(quantizer_.encoding.format->bytes(result.rows * result.columns))) {}

  void run(int64_t row) {
    maker_.begin(row);
    row_ = row;
    expert_ = result_.expert_of(row);
    if (quantizer_.mode == RowQuantMode::PerToken) return encode_per_token();
    for_each_tile([&](Span tile) {
      make(tile);
      quantizer_.mode == RowQuantMode::Mx ? encode_mx(tile) : encode(tile, static_scaling(tile));
    });
  }

 private:
  static int64_t tile_length(const FusedRows& result) {
    return std::min(ceil_div(result.columns, kSplitUnit) * kSplitUnit, kLongestKeptRow);
  }

  template <class Visit>
  void for_each_tile(Visit visit) const {
    Span{0, result_.columns}.for_each_tile(kLongestKeptRow, visit);
  }

  /// Sets `values_`. Returns their range if the prologue has measured it.
  std::optional<Range> make(Span tile) {
    const Sink made{Sink::of(room_).data, quantizer_.rounded_to};
    const Range range = maker_.write(tile, /*stream=*/false, made);
    values_ = {made.data, made.dtype};
    if (!quantizer_.smooth) {
      return made.dtype == DType::Float32 ? std::optional(range) : std::nullopt;
    }
    float* smoothed = room_ + tile_length(result_);
    kernels_.convert(values_, tile.size(), {true, operand(quantizer_.smooth, tile, 1)},
                     /*stream=*/false, Sink::of(smoothed));
    values_ = Source::of(smoothed);
    return std::nullopt;
  }

  void encode_per_token() {
    Range range;
    for_each_tile([&](Span tile) {
      const std::optional<Range> known = make(tile);
      range.merge(known ? *known : kernels_.range(values_, tile.size(), /*magnitudes=*/true));
    });
    const Affine affine = quantizer_.token_rule(range);
    quantizer_.scales.store(row_, affine.scale);
    for_each_tile([&](Span tile) {
      if (tile.size() < result_.columns) make(tile);
      encode(tile, {.scale = {affine.divisor()}, .divide = true});
    });
  }

  /// A tile is too small to be shared, so this stays on the calling thread.
  void encode_mx(Span tile) const {
    cpu::run(runtime_, quantizer_.mx_task(values_, tile.size(), row_, tile.begin, result_.columns));
  }

  Scaling static_scaling(Span tile) const {
    return {operand(quantizer_.scale, tile, 1), quantizer_.divide,
            operand(quantizer_.offset, tile, -0.0F)};
  }

  Operand<float> operand(const ColumnValues& given, Span tile, float otherwise) const {
    return operand_of(given, expert_, tile.begin, otherwise);
  }

  void encode(Span tile, const Scaling& scaling) const {
    kernels_.encode(values_, tile.size(), scaling, quantizer_.encoding,
                    {maker_.left_to_fetch(tile), stream_},
                    quantizer_.codes_at(row_ * result_.columns + tile.begin));
  }

  const Runtime& runtime_;
  const Kernels& kernels_;
  const FusedRows& result_;
  const RowQuantizer& quantizer_;
  RowMaker& maker_;
  float* room_;
  bool stream_;
  int64_t row_ = 0;
  int64_t expert_ = 0;
  Source values_;
};

void store_rows(const FusedRows& result, RowMaker& maker, Span rows) {
  const bool stream = is_worth_streaming(result.rows * result.columns * size_of(result.out.dtype));
  for (int64_t row = rows.begin; row < rows.end; ++row) {
    maker.begin(row);
    maker.write({0, result.columns}, stream, result.out + row * result.columns);
  }
}

template <class Maker, class Task>
void run_rows(const Runtime& runtime, const Task& task) {
  const FusedRows& result = task.result;
  // A prologue takes at least twice as long on an element as a quantizer does.
  const int64_t parts = std::min(runtime.parts_for(2 * result.rows * result.columns), result.rows);
  const int64_t room = RowEncoder::room_for(result);
  const auto rooms = room > 0 ? Scratch<float>(runtime.scratch, parts * room) : Scratch<float>();
  runtime.for_each_part(parts, [&](int64_t part) {
    Maker maker(*runtime.kernels, task);
    const Span rows = Span{0, result.rows}.piece(part, parts);
    if (!result.quantizer) return store_rows(result, maker, rows);
    RowEncoder encoder(runtime, result, maker, &rooms[part * room]);
    for (int64_t row = rows.begin; row < rows.end; ++row) encoder.run(row);
  });
}

}  // namespace

void run(const Runtime& runtime, const RmsNormTask& task) { run_rows<NormMaker>(runtime, task); }
void run(const Runtime& runtime, const SwigluTask& task) { run_rows<SwigluMaker>(runtime, task); }

}  // namespace lowcast::cpu
