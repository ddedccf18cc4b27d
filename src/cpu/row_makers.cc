#include "cpu/row_makers.h"

#include "cpu/off_stack.h"
#include "cpu/traffic.h"

namespace lowcast::cpu {
namespace {

/// The `count` elements to fetch while those from `first` on are read: the same ones of a later
/// row, unless rows are too long for the cache. `input` has `rows` of `length`.
Source ahead_of(Source input, int64_t rows, int64_t length, int64_t first, int64_t count) {
  if (!input) return {};
  const int64_t distance = length <= 2 * kLongestKeptRow ? std::max(length, kTile) : kTile;
  return input + std::min(first + distance, rows * length - count);
}

Source from(Source values, int64_t first) { return values ? values + first : values; }

}  // namespace

NormMaker::NormMaker(const Kernels& kernels, const RmsNormTask& task)
    : kernels_(kernels),
      norm_(task.prologue),
      result_(task.result),
      encoder_fetches_(result_.quantizer && result_.quantizer->mode != RowQuantMode::Mx) {}

void NormMaker::begin(int64_t row) {
  const int64_t columns = result_.columns;
  first_ = row * columns;
  const Sink sum = norm_.sum ? norm_.sum + first_ : norm_.sum;
  const bool stream = is_worth_streaming(result_.rows * columns * size_of(sum.dtype));
  rstd_ = kernels_.sum_squares(row_from(0), columns, stream, sum).rstd(columns, norm_.eps);
  if (norm_.rstd) norm_.rstd.store(row, rstd_);
}

Range NormMaker::write(Span columns, bool stream, Sink out) {
  NormRow row = row_from(columns.begin);
  row.ahead = {ahead(norm_.x, columns),
               encoder_fetches_ ? Source{} : ahead(norm_.residual, columns)};
  return kernels_.normalize(row, columns.size(), stream, out);
}

Source NormMaker::left_to_fetch(Span columns) const { return ahead(norm_.residual, columns); }

NormRow NormMaker::row_from(int64_t column) const {
  return {norm_.x + (first_ + column),
          from(norm_.residual, first_ + column),
          from(norm_.weight, column),
          from(norm_.bias, column),
          rstd_,
          {}};
}

Source NormMaker::ahead(Source input, Span columns) const {
  return ahead_of(input, result_.rows, result_.columns, first_ + columns.begin, columns.size());
}

Range SwigluMaker::write(Span columns, bool stream, Sink out) {
  if (swiglu_.x.dtype != DType::Int32 && swiglu_.x.dtype != DType::Float64) {
    return write_tile(columns, nullptr, stream, out);
  }
  const OffStackArray<float, 2 * kTile> room;
  Range range;
  columns.for_each_tile(kTile, [&](Span tile) {
    range.merge(write_tile(tile, room->data(), stream, out + (tile.begin - columns.begin)));
  });
  return range;
}

/// With `room`, the input becomes float32 there first.
Range SwigluMaker::write_tile(Span columns, float* room, bool stream, Sink out) const {
  const int64_t n = columns.size();
  const int64_t length = 2 * result_.columns;
  const int64_t gates = swiglu_.gate_of(columns.begin, result_.columns);
  const int64_t ups = swiglu_.up_of(columns.begin, result_.columns);
  const bool interleaved = swiglu_.gate == Gate::Even;
  const auto ahead = [&](int64_t column) {
    return ahead_of(swiglu_.x, result_.rows, length, row_ * length + column, n);
  };
  const GateRow row{read(gates, interleaved ? 2 * n : n, room),
                    interleaved ? Source{} : read(ups, n, room != nullptr ? room + kTile : nullptr),
                    swiglu_.rule,
                    {ahead(gates), ahead(interleaved ? gates + n : ups)}};
  return kernels_.gate(row, n, stream, out);
}

Source SwigluMaker::read(int64_t column, int64_t count, float* room) const {
  const Source x = swiglu_.x + (2 * row_ * result_.columns + column);
  if (room == nullptr) return x;
  if (x.dtype == DType::Float64) return as_float32(kernels_, x, count, room);
  const int64_t expert = result_.expert_of(row_);
  const EpilogueRow scales{operand_of<int32_t>(swiglu_.bias, expert, column, 0),
                           operand_of<float>(swiglu_.weight_scale, expert, column, 1),
                           swiglu_.token_scale ? swiglu_.token_scale[row_] : 1};
  kernels_.epilogue(x, count, scales, /*stream=*/false, Sink::of(room));
  return Source::of(room);
}

}  // namespace lowcast::cpu
