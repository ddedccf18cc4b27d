// The steps of RMS norm and SwiGLU that every back end takes in the same order.
#pragma once

#include <array>
#include <cmath>
#include <cstdint>
#include <numeric>

#include "format/float_bits.h"

namespace lowcast {

/// The square of element i goes to sum i % 16, whatever the width of a vector. A float32's square
/// is exact as a double, so it does not matter whether the addition is fused.
struct SquareSums : std::array<double, 16> {
  float rstd(int64_t count, float eps) const {
    const double mean = std::accumulate(begin(), end(), 0.0) / static_cast<double>(count);
    return canonical(static_cast<float>(1 / std::sqrt(mean + eps)));
  }
};

/// exp(u) = 2^n * exp(r), where n = rint(u / ln 2) and r = u - n ln 2.
namespace exponential {

/// Below this, 1 + exp(u) is 1.
inline constexpr float kLeast = -30;
/// Here n is 128, and 2^n is Inf.
inline constexpr float kGreatest = 89;
inline constexpr float kLog2E = 0x1.715476p+0F;
/// Adding this rounds to n, and leaves the exponent field of 2^n in the sum's low bits.
inline constexpr float kShift = 0x1.8p23F + kExponentBias;
/// ln 2 in two parts. The first is short, so its product with n is exact.
inline constexpr float kLn2High = 0x1.63p-1F;
inline constexpr float kLn2Low = -0x1.bd0106p-13F;
/// The terms of degree 2 to 5, fitted to a relative error of 1.05e-7 for |r| <= ln 2 / 2.
inline constexpr std::array kTerms{0x1.fffdfcp-2F, 0x1.5557bp-3F, 0x1.572a46p-5F, 0x1.10625ep-7F};

}  // namespace exponential

struct GateRule {
  float alpha;  ///< Finite and positive.
  float limit;
  float up_bias;  ///< -0 if there is none, since adding that changes nothing.
};

}  // namespace lowcast
