// The prologues. Each makes any span of a row's columns, as often as it is asked to, and fetches
// what comes next meanwhile.
#pragma once

#include "cpu/runtime.h"
#include "cpu/simd/prologue_rows.h"
#include "task/fused.h"

namespace lowcast::cpu {

/// A row of up to this many columns stays in the cache between its passes.
inline constexpr int64_t kLongestKeptRow = 16 * kTile;

template <class T>
Operand<T> operand_of(const ColumnValues& given, int64_t expert, int64_t column, T otherwise) {
  if (!given) return {otherwise};
  const std::byte* data = given.at(expert, column).data;
  return given.is_single ? Operand<T>{load_unaligned<T>(data)} : Operand<T>{.each = data};
}

/// One for each thread.
class RowMaker {
 public:
  virtual void begin(int64_t row) = 0;
  /// `out` is Float32 or of x's type. For Float32, returns the range from 0 to its amax.
  virtual Range write(Span columns, bool stream, Sink out) = 0;
  /// What `write` leaves for the encoder to fetch, if anything, so that memory is never idle.
  virtual Source left_to_fetch(Span /*columns*/) const { return {}; }

 protected:
  ~RowMaker() = default;
};

class NormMaker final : public RowMaker {
 public:
  NormMaker(const Kernels& kernels, const RmsNormTask& task);

  void begin(int64_t row) override;
  Range write(Span columns, bool stream, Sink out) override;
  Source left_to_fetch(Span columns) const override;

 private:
  NormRow row_from(int64_t column) const;
  Source ahead(Source input, Span columns) const;

  const Kernels& kernels_;
  const RmsNorm& norm_;
  const FusedRows& result_;
  bool encoder_fetches_;
  int64_t first_ = 0;  ///< The row's first element.
  float rstd_ = 0;
};

class SwigluMaker final : public RowMaker {
 public:
  SwigluMaker(const Kernels& kernels, const SwigluTask& task)
      : kernels_(kernels), swiglu_(task.prologue), result_(task.result) {}

  void begin(int64_t row) override { row_ = row; }
  Range write(Span columns, bool stream, Sink out) override;

 private:
  Range write_tile(Span columns, float* room, bool stream, Sink out) const;
  Source read(int64_t column, int64_t count, float* room) const;

  const Kernels& kernels_;
  const Swiglu& swiglu_;
  const FusedRows& result_;
  int64_t row_ = 0;
};

}  // namespace lowcast::cpu
