// The task behind gptq_search and gptq_sweep.
#pragma once

#include <cstdint>

#include "format/elements.h"

namespace lowcast {

/// Every tensor is Float32, and holds each column of the weight in a row.
struct SweepTask {
  Source weight;
  Source carried;
  Source factor;
  int64_t columns;
  int64_t rows;
  const FormatRow* format;
  /// For a search, a row for each trial, which serves every column. Otherwise one for each column.
  Source scale;
  bool is_search;
  int64_t trials;       ///< 1 unless it is a search.
  Sink out;             ///< The losses or the codes, in the shape of `scale`.
  Source zero_point{};  ///< Optional, in the shape of `scale`.
};

}  // namespace lowcast
