// The arguments of the kernels of RMS norm and SwiGLU.
#pragma once

#include <array>

#include "format/elements.h"
#include "task/prologues.h"

namespace lowcast::cpu {

/// Up to two optional rows to prefetch, of the input's type and as long as the result.
using RowsAhead = std::array<Source, 2>;

struct NormRow {
  Source x;
  Source residual;  ///< Optional, and of x's type.
  Source weight;    ///< Optional, and Float32.
  Source bias;      ///< The same.
  float rstd;
  RowsAhead ahead;
};

/// Of any float type but Float64.
struct GateRow {
  Source gates;
  Source ups;  ///< If absent, each lies just after its gate.
  GateRule rule;
  RowsAhead ahead;
};

}  // namespace lowcast::cpu
