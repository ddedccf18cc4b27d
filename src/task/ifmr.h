// The task behind ifmr, and the steps of its search that all back ends share.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <limits>
#include <optional>

#include "format/elements.h"

namespace lowcast {

/// Finishes a float32 step that was computed in float64. One that would overflow stays in float64.
constexpr double float32_step(double exact) {
  const auto rounded = static_cast<float>(exact);
  return is_finite(rounded) ? rounded : exact;
}

struct ClipRange {
  double lo = 0;
  double hi = 0;
};

/// One way to quantize: x stands as level * scale, for a whole level in [lowest, highest].
struct Candidate {
  float scale;
  float offset;
  float lowest;
  float highest;

  constexpr double value_of(double level) const { return float32_step(level * scale); }

  LOWCAST_HOST_DEVICE double squared_error(float x) const {
    const double error = value_of(std::clamp(std::nearbyint(x / scale), lowest, highest)) - x;
    return error * error;
  }
};

struct IfmrSearch {
  float start;
  float step;
  int count;
  int bits;
  bool with_offset;
  bool ascend_epsilon = false;

  Candidate candidate(const ClipRange& range, int index) const {
    const double lo = std::min(range.lo, 0.0);
    const double hi =
        with_offset ? std::max(range.hi, 0.0) : std::max(std::abs(range.hi), std::abs(range.lo));
    const double factor = float32_step(start + float32_step(static_cast<double>(index) * step));
    const double clip = float32_step(factor * hi);

    const auto half = static_cast<float>(1 << (bits - 1));
    const double exact = with_offset ? float32_step(clip - lo) / (2 * half - 1) : clip / (half - 1);
    float scale = std::min(static_cast<float>(exact), std::numeric_limits<float>::max());
    if (scale == 0 || (ascend_epsilon && scale < std::numeric_limits<float>::epsilon())) scale = 1;

    // A denormal scale can be rounded so far down that the codes would no longer reach 0.
    const float below_zero =
        std::min(-std::nearbyint(static_cast<float>(lo / scale)), 2 * half - 1);
    const float offset = with_offset ? below_zero - half : 0;
    return {scale, offset, -half - offset, half - 1 - offset};
  }
};

struct IfmrTask {
  Source data;
  int64_t size;
  /// The starting range, if a histogram gave it. Otherwise it runs from the `low_rank`-th smallest
  /// value to the `high_rank`-th largest.
  std::optional<ClipRange> range;
  int64_t low_rank;
  int64_t high_rank;
  IfmrSearch search;
};

/// The best candidate; absent if the data is not finite.
using IfmrResult = std::optional<Candidate>;

}  // namespace lowcast
