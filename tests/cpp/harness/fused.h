// RMS norm and SwiGLU as Operations. The tensors that the options point to are copied, and become
// the inputs after x.
#pragma once

#include <optional>
#include <vector>

#include "harness/operators.h"

namespace lowcast::test {

/// Its outputs are the floats or the codes, any scale, the sum if there is a residual, and rstd.
Operation rms_norm_of(const Array& x, const RmsNormOptions& options = {},
                      const std::optional<RowQuantOptions>& quant = {});

Operation swiglu_of(const Array& x, const SwigluOptions& options = {},
                    const std::optional<RowQuantOptions>& quant = {},
                    const ProductScales& product = {});

/// Their part of `one_of_each`.
std::vector<Operation> fused_of(const Array& x);

}  // namespace lowcast::test
