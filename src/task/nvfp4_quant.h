// The task behind nvfp4_quant.
#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>

#include "format/elements.h"
#include "lowcast/nvfp4_quant.h"

namespace lowcast {

/// From a block's greatest magnitude to its scale, under one global scale.
struct Nvfp4Rule {
  static constexpr const FormatRow& kCodes = row_of(Format::Float4E2M1FN);
  static constexpr const FormatRow& kScales = row_of(Format::Float8E4M3FN);
  static constexpr auto kLimit = static_cast<float>(kCodes.max);
  static constexpr float kLeastScale = kScales.minifloat.finite_value(1);
  /// Between these, scale * global_scale is a normal float32, and every amax has a scale.
  static constexpr float kLeastGlobalScale = 0x1p-117F;
  static constexpr float kGreatestGlobalScale = 0x1p118F;
  /// A search moves the plain scale's code by each of these, and the first wins a tie. They map
  /// amax to between about 7.5 and 3.5, so that it may land on 6 or on 4.
  static constexpr auto kSearchSteps = std::to_array<int32_t>({0, -1, 1, -2, 2, 3, 4, 5, 6});

  float global_scale;
  /// The code of the greatest scale under which every value is finite.
  int32_t greatest_code;

  static constexpr Nvfp4Rule under(float global_scale) {
    auto code = static_cast<int32_t>(kScales.minifloat.max_code);
    while (!is_finite(kScales.minifloat.finite_value(code) * global_scale * kLimit)) --code;
    return {global_scale, code};
  }

  /// The global scale for values whose greatest finite magnitude is `amax`.
  static constexpr float global_scale_for(float amax) {
    if (amax == 0) return 1;
    const float least = std::max(amax / (kLimit * 256), kLeastGlobalScale);
    return float_from((bits_of(least) + kFractionMask) & kInfBits);
  }
};

struct Nvfp4Task {
  Source x;
  int64_t blocks;      ///< Each is whole.
  float global_scale;  ///< 0 if it is to be found.
  bool search;
  std::byte* codes;
  std::byte* scale;
};

}  // namespace lowcast
