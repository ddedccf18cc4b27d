// NVFP4: Float4E2M1FN codes, a Float8E4M3 scale for each 16 of them, and one global scale.
#pragma once

#include <cstdint>
#include <optional>

#include "lowcast/context.h"
#include "lowcast/quantized_tensor.h"
#include "lowcast/tensor.h"

namespace lowcast {

inline constexpr int64_t kNvfp4BlockSize = 16;

struct Nvfp4QuantOptions {
  /// From 2^-117 to 2^118. Absent means `nvfp4_global_scale` of x's greatest finite magnitude.
  std::optional<float> global_scale{};
  /// Tries each block's neighbouring scales too, and keeps the one with the least squared error.
  bool search = false;
};

/// The least power of two under which no block's plain scale passes 256, or 1 if `amax` is 0. Its
/// inverse is exact, and it leaves a search room for greater scales. `amax` is finite.
LOWCAST_API float nvfp4_global_scale(float amax);

/// The blocks lie along x's last axis, whose length is even. The last block may be partial.
LOWCAST_API QuantizedSpec nvfp4_quant_spec(const TensorSpec& x, const Nvfp4QuantOptions& options);

/// scale = the nearest positive Float8E4M3 to max|x| / 6 / global_scale, and
/// codes = sat(x / (scale * global_scale)). A block with a NaN or an Inf gets the scale NaN and
/// codes 0. It runs on the host.
LOWCAST_API void nvfp4_quant(const Context& context, const TensorView& x,
                             const Nvfp4QuantOptions& options, const MutableQuantizedView& out);

}  // namespace lowcast
