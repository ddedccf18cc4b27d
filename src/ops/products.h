// Checks that the matrix products share.
#pragma once

#include <optional>

#include "ops/check.h"

namespace lowcast {

/// The shape of x [..., K] times the transpose of a weight [N, K].
inline Dims product_shape(const Check& check, const Dims& x, const Dims& weight) {
  check.rank("x", x, 1, kMaxRank);
  if (x.back() != weight[1]) {
    check.fail("the weight's shape is ", weight, ", so x's last axis must have ", weight[1],
               " values, but its shape is ", x);
  }
  Dims shape = x;
  shape.back() = weight[0];
  check.shape("the result", shape);
  return shape;
}

inline void check_bias(const Check& check, const std::optional<TensorView>& bias,
                       const Dims& shape) {
  if (!bias) return;
  check.float_input("bias", bias->dtype);
  if (bias->shape != shape) check.fail("bias must have shape ", shape, ", not ", bias->shape);
}

}  // namespace lowcast
