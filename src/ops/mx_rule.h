// The step from mx_quant's options to its scales, for the operators that end in it.
#pragma once

#include "lowcast/mx_quant.h"
#include "task/block_quant.h"

namespace lowcast {

/// The options have been checked.
PowerRule mx_rule(const MxQuantOptions& options, DType input);

}  // namespace lowcast
