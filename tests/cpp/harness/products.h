// The matrix products as Operations. Each call packs its weight anew, from inputs that the harness
// has placed, into memory that ends at a guard page.
#pragma once

#include <optional>
#include <vector>

#include "harness/operators.h"

namespace lowcast::test {

/// A quantized matrix that owns its tensors.
struct Weight {
  Array codes;
  Scales scales;
  std::optional<float> global_scale{};

  QuantizedView view() const;
};

struct WeightKind {
  Format format = Format::Int4;
  Granularity granularity = Granularity::per_channel(0);
  DType scale_dtype = DType::Float32;  ///< Float8E4M3 comes with a global scale.
  std::optional<DType> zero_point_dtype{};
};

/// With any finite codes, the extreme ones included.
Weight weight_for(const WeightKind& kind, int64_t rows, int64_t columns, uint64_t seed = 1);

/// Every format, with each kind of scale and zero point that users give it.
std::vector<WeightKind> weight_kinds();

Operation linear_of(const Array& x, const Weight& weight, Activations activations,
                    const std::optional<Array>& bias = {});
/// `x` is Int8.
Operation linear_of_codes(const Array& x, const Array& token_scale, const Weight& weight,
                          DType dtype = DType::Float32);
Operation grouped_linear_of(const Array& x, const std::vector<Weight>& weights,
                            const Array& group_index, Activations activations,
                            const std::optional<Array>& bias = {});
Operation half_linear_of(const Array& x, const Array& weight,
                         const std::optional<Array>& bias = {});
Operation int_mm_of(const Array& a, const Array& b);

Operation weight_rows_of(const Array& indices, const Weight& weight, DType dtype = DType::Float32);
/// Packs and unpacks. Its outputs are its inputs: the codes, the scale and any zero point.
Operation repack_of(const Weight& weight);

/// The products' part of `one_of_each`.
std::vector<Operation> products_of(const Array& x);

/// The weight's values, in Float32.
Array values_of(const Weight& weight);

}  // namespace lowcast::test
