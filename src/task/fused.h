// The tasks behind RMS norm and SwiGLU: a prologue makes each row, which is stored or quantized.
#pragma once

#include <algorithm>
#include <optional>
#include <span>

#include "lowcast/fused.h"
#include "task/block_quant.h"
#include "task/dynamic_quant.h"
#include "task/prologues.h"

namespace lowcast {

/// One value, one for each column, or such a row for each expert.
struct ColumnValues {
  Source values{};  ///< Optional. Float32, but for a product's Int32 bias.
  bool is_single = false;
  int64_t expert_stride = 0;

  explicit operator bool() const { return static_cast<bool>(values); }
  Source at(int64_t expert, int64_t column) const {
    return is_single ? values : values + (expert * expert_stride + column);
  }
};

struct RmsNorm {
  Source x;
  // All but eps are optional. The weight and the bias are Float32.
  Source residual;
  Source weight;
  Source bias;
  float eps;
  Sink sum;
  Sink rstd;
};

struct Swiglu {
  Source x;  ///< Its rows are twice as long as the task's.
  Gate gate;
  GateRule rule;
  // For an Int32 x, which always has the weight's scales.
  ColumnValues bias;
  ColumnValues weight_scale;
  Source token_scale;

  /// Where a column's gate and its value lie in a row of x that gives `columns` results.
  int64_t gate_of(int64_t column, int64_t columns) const {
    if (gate == Gate::Even) return 2 * column;
    return gate == Gate::Left ? column : columns + column;
  }
  int64_t up_of(int64_t column, int64_t columns) const {
    if (gate == Gate::Even) return 2 * column + 1;
    return gate == Gate::Left ? columns + column : column;
  }
};

struct RowQuantizer {
  static constexpr int64_t kMxBlock = 32;

  RowQuantMode mode;
  DType rounded_to;  ///< The type that rows take before they are smoothed.
  ColumnValues smooth;
  ScaleRule token_rule;
  ColumnValues scale;
  ColumnValues offset;
  bool divide;
  PowerRule mx_rule;
  Encoding encoding;
  std::byte* codes;
  Sink scales;  ///< Absent for Static.

  std::byte* codes_at(int64_t element) const { return codes + encoding.format->bytes(element); }

  /// The MX task for `count` values of a row, from a column at which a block begins.
  MxQuantTask mx_task(Source values, int64_t count, int64_t row, int64_t column,
                      int64_t columns) const {
    return {values,
            {1, 1, count, 1, std::min(count, kMxBlock)},
            mx_rule,
            encoding,
            codes_at(row * columns + column),
            scales + (row * ceil_div(columns, kMxBlock) + column / kMxBlock)};
  }
};

/// The rows that a prologue makes, and where they go: to the quantizer, or else to `out`.
struct FusedRows {
  int64_t rows;
  int64_t columns;
  /// Each expert's cumulative end over the rows. Empty means one expert.
  std::span<const int64_t> expert_ends{};
  std::optional<RowQuantizer> quantizer{};
  Sink out{};

  int64_t expert_of(int64_t row) const {
    return std::ranges::upper_bound(expert_ends, row) - expert_ends.begin();
  }
};

struct RmsNormTask {
  RmsNorm prologue;
  FusedRows result;
};

struct SwigluTask {
  Swiglu prologue;
  FusedRows result;
};

}  // namespace lowcast
