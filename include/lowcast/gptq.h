// The steps of GPTQ on one panel of a weight's columns: the scale search, the sweep and the
// descent. The caller factors the Hessian, and makes the products between panels with a BLAS.
#pragma once

#include <cstdint>
#include <optional>

#include "lowcast/context.h"
#include "lowcast/format.h"
#include "lowcast/tensor.h"

namespace lowcast {

inline constexpr int64_t kMaxPanelColumns = 128;

/// P columns of a weight of N rows, in the order in which they are rounded. Each lies in a row of
/// these tensors, which are Float32. With the Hessian H = L^T L and L lower triangular, column j is
/// rounded, with e = weight - code * scale, from the target
///   t[j] = weight[j] + (carried[j] + the sum over i < j of factor[j][i] * e[i]) / factor[j][j].
struct GptqPanel {
  TensorView weight{};   ///< [P, N], with P from 1 to kMaxPanelColumns.
  TensorView carried{};  ///< [P, N]: the same sum over the columns of all earlier panels.
  /// [P, P]: the panel's block of L, whose diagonal is positive. What lies above it is not used.
  TensorView factor{};
  Format format = Format::Int4;  ///< Int8, Int4, either FP8 or either FP4.
};

/// `candidates` is [C, N], and so are the losses.
LOWCAST_API TensorSpec gptq_search_spec(const TensorSpec& candidates);

/// Sweeps each row once with each of its candidate scales. A loss is what the panel then adds to
/// the row's e H e^T: the sum of (factor[j][j] * (t[j] - code * scale))^2.
///
/// `zero_points` is as for `gptq_sweep`, in the candidates' shape.
LOWCAST_API void gptq_search(const Context& context, const GptqPanel& panel,
                             const TensorView& candidates, const MutableTensorView& losses,
                             const std::optional<TensorView>& zero_points = std::nullopt);

/// The codes' values, as Float32 in the weight's shape.
LOWCAST_API TensorSpec gptq_sweep_spec(const TensorSpec& weight);

/// code = the format's nearest value to t / scale, with a scale for each weight. Scales are finite
/// and not negative. A scale of 0 gives the code 0, and a NaN the least code.
///
/// This is also a pass of coordinate descent. For that, `weight` holds the rounded values,
/// `carried` the panel's rows of H times their errors, and `factor` the panel's block of H.
///
/// An integer format may have `zero_points`: Float32 whole numbers that fit it, in the scale's
/// shape. Each code is then given less its zero point, so that its value is still code * scale.
LOWCAST_API void gptq_sweep(const Context& context, const GptqPanel& panel, const TensorView& scale,
                            const MutableTensorView& codes,
                            const std::optional<TensorView>& zero_points = std::nullopt);

}  // namespace lowcast
