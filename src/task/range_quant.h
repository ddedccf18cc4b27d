// The task behind block_quant where it gives zero points or searches.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <limits>

#include "task/block_quant.h"
#include "task/range.h"

namespace lowcast {

/// From a block's range, which holds 0, to its scale and zero point.
struct RangeRule {
  /// A search narrows the range by a fortieth at a time.
  static constexpr int kSearchTrials = 12;
  /// It adds a row's errors in this many sums, by column, whatever the width of a vector.
  static constexpr int64_t kSums = 16;
  static constexpr Range kZeros{-1, 0};

  QuotientRule quotient;  ///< Without symmetry, its limit is the number of steps.
  float least_code;
  float greatest_code;
  bool symmetric;
  int trials;  ///< 1 unless it is a search.

  constexpr float unrounded_scale(Range range, int trial) const {
    return quotient.unrounded_scale(span(range) * share(trial));
  }

  /// A whole number. `scale` is the trial's, once it is rounded.
  constexpr float zero_point(Range range, int trial, float scale) const {
    if (symmetric || !(scale > 0 && scale < kInf)) return 0;
    float steps = -range.min() * share(trial) / scale;
    // Under a scale that was lowered, both ends saturate alike.
    if (span(range) * share(trial) / quotient.limit >= quotient.max_scale) {
      steps = quotient.limit / (1 + range.max() / -range.min());
    }
    constexpr float kRounder = 0x1.8p23F;
    return std::min(least_code + steps, greatest_code) + kRounder - kRounder;
  }

  /// What turns a trial's squared steps into those of the first trial, so that none overflows.
  static constexpr float weight(float scale, float first_scale) {
    return (scale / first_scale) * (scale / first_scale);
  }

  static constexpr float total(const std::array<float, kSums>& sums) {
    const auto quarter = [&](int i) {
      return (sums[i] + sums[i + 8]) + (sums[i + 4] + sums[i + 12]);
    };
    return (quarter(0) + quarter(2)) + (quarter(1) + quarter(3));
  }

 private:
  static constexpr float share(int trial) { return 1 - static_cast<float>(trial) / 40; }

  constexpr float span(Range range) const {
    const float amax = range.amax();
    if (symmetric || !is_finite(amax)) return amax;
    return std::min(range.max() - range.min(), std::numeric_limits<float>::max());
  }
};

using RangeQuantTask = BlockScaledTask<RangeRule>;

}  // namespace lowcast
