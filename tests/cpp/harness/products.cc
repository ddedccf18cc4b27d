#include "harness/products.h"

#include <algorithm>
#include <cmath>
#include <deque>
#include <sstream>

#include "harness/data.h"

namespace lowcast::test {
namespace {

using enum DType;

/// The weight, packed in memory that ends at a guard page.
class PlacedWeight {
 public:
  PlacedWeight(const Context& context, const QuantizedView& weight)
      : bytes_(pack_spec(weight), {}, std::byte{0xC3}) {
    pack(context, weight, bytes_.view());
  }

  PackedView view() const { return PackedView(bytes_.view()); }

 private:
  Placed bytes_;
};

std::string words_for(const Weight& weight, std::string_view more = "") {
  const Scales& scales = weight.scales;
  std::ostringstream text;
  text << name(scales.format) << " " << weight.view().shape() << " in blocks "
       << weight.view().block() << " of " << name(scales.scale.dtype());
  if (scales.zero_point) text << " with zero points of " << name(scales.zero_point->dtype());
  text << " " << more;
  return text.str();
}

std::vector<Array> with_any(std::vector<Array> inputs, const std::optional<Array>& last) {
  if (last) inputs.push_back(*last);
  return inputs;
}

std::optional<TensorView> any_at(Inputs inputs, size_t index) {
  return index < inputs.size() ? std::optional(inputs[index]) : std::nullopt;
}

TensorSpec result_of(const Array& x, const Weight& weight) {
  return linear_spec(x.spec(), pack({}, weight.view()).view());
}

double greatest_magnitude(const Array& values, int64_t first, int64_t count) {
  double greatest = 0;
  for (int64_t i = first; i < first + count; ++i)
    greatest = std::max(greatest, std::abs(values[i]));
  return greatest;
}

/// Either side's sum of K products is within K roundings of the sum of their magnitudes, and its
/// result within a step of its type. The weights are the most that any of several might be.
auto close_products(const std::vector<Array>& weights, double factor = 1) {
  return [=](const Operation& operation, const Results& actual,
             const Results& reference) -> Verdict {
    const Array& x = operation.inputs[0];
    const int64_t rows = weights[0].shape()[0];
    const int64_t columns = weights[0].shape()[1];
    std::vector<double> sums(rows);
    for (const Array& weight : weights) {
      for (int64_t row = 0; row < rows; ++row) {
        double sum = 0;
        for (int64_t k = 0; k < columns; ++k) sum += std::abs(weight[row * columns + k]);
        sums[row] = std::max(sums[row], sum * factor);
      }
    }
    const DType dtype = reference[0].dtype();
    const double step = dtype == Float32 ? 0x1p-23 : dtype == Float16 ? 0x1p-10 : 0x1p-7;
    const double least = dtype == Float32 ? 0x1p-149 : dtype == Float16 ? 0x1p-24 : 0x1p-133;
    const double greatest = dtype == Float16 ? 65504 : 0x1.fep127;
    const auto roundings = static_cast<double>(columns + 1);
    double amax = 0;
    for (int64_t i = 0; i < reference[0].size(); ++i) {
      if (i % rows == 0) amax = greatest_magnitude(x, i / rows * columns, columns);
      const double got = actual[0][i];
      const double expected = reference[0][i];
      const double magnitude = amax * sums[i % rows];
      const double tolerance = roundings * (0x1p-23 * magnitude + 0x1p-149 * (1 + sums[i % rows])) +
                               step * std::abs(expected) + least;
      const bool may_overflow = std::isfinite(amax) && magnitude > greatest / 2 &&
                                !(std::isfinite(got) && std::isfinite(expected));
      if (std::abs(got - expected) <= tolerance || may_overflow) continue;
      if (std::isnan(got) && std::isnan(expected)) continue;
      return testing::AssertionFailure()
             << "element " << i << " is " << got << ", not " << expected;
    }
    return testing::AssertionSuccess();
  };
}

bool has_float_sums(const Weight& weight, Activations activations) {
  const Format format = weight.scales.format;
  return activations == Activations::Float || format == Format::Float8E4M3FN ||
         format == Format::Float8E5M2;
}

}  // namespace

QuantizedView Weight::view() const {
  QuantizedView view{codes.view(), scales.view()};
  if (global_scale) view.quantization.global_scale = TensorView(&*global_scale, Float32, {});
  return view;
}

Weight weight_for(const WeightKind& kind, int64_t rows, int64_t columns, uint64_t seed) {
  const FormatInfo format = format_info(kind.format);
  Array codes = random_bits(format.storage, {rows, columns * format.bits / 8}, seed);
  const bool is_float8 = format.bits == 8 && kind.format != Format::Int8;
  const int first_special = kind.format == Format::Float8E5M2 ? 0x7C : 0x7F;
  for (int64_t i = 0; is_float8 && i < codes.size(); ++i) {
    if ((static_cast<int>(codes[i]) & 0x7F) >= first_special) codes.set(i, first_special - 1);
  }
  const Dims shape = scales_for(Format::Int8, {rows, columns}, kind.granularity).scale.shape();
  Weight weight{codes,
                {kind.format, uniform(Float32, shape, 1e-3, 1e-2, seed), {}, kind.granularity}};
  if (kind.scale_dtype != Float32) {
    const Array bits =
        whole_numbers(UInt8, shape, kind.scale_dtype == Float8E8M0 ? 118 : 0, 126, seed);
    weight.scales.scale = Array({kind.scale_dtype, shape});
    for (int64_t i = 0; i < bits.size(); ++i) {
      weight.scales.scale.set_bits(i, static_cast<uint64_t>(bits[i]));
    }
  }
  if (kind.scale_dtype == Float8E4M3) weight.global_scale = 3e-4F * static_cast<float>(seed);
  if (kind.zero_point_dtype) {
    const auto make = kind.zero_point_dtype == Int32 ? whole_numbers : uniform;
    weight.scales.zero_point = make(*kind.zero_point_dtype, shape, format.min, format.max, seed);
  }
  return weight;
}

std::vector<WeightKind> weight_kinds() {
  using enum Format;
  const auto groups = [](int64_t size) { return Granularity::per_block({1, size}); };
  const Granularity rows = Granularity::per_channel(0);
  return {{Int8, rows},
          {Int8, Granularity::per_tensor(), Float32, DType::Int32},
          {Int8, groups(64)},
          {Int8, groups(21), Float32, Float32},
          {Int4, groups(128)},
          {Int4, rows, Float32, Float32},
          {Int4, groups(32), Float32, DType::Int32},
          {Int4, groups(24)},
          {Int4, groups(3), Float32, DType::Int32},
          {Float8E4M3FN, rows},
          {Float8E4M3FN, Granularity::per_block({24, 128})},
          {Float8E4M3FN, groups(32), Float8E8M0},
          {Float8E5M2, Granularity::per_tensor()},
          {Float4E2M1FN, groups(32), Float8E8M0},
          {Float4E2M1FN, groups(16), Float8E4M3}};
}

Array values_of(const Weight& weight) {
  Array values(dequantize_spec(weight.view()));
  dequantize({}, weight.view(), values.mutable_view());
  return values;
}

Operation linear_of(const Array& x, const Weight& weight, Activations activations,
                    const std::optional<Array>& bias) {
  Operation operation{"linear",
                      words_for(weight, name(activations)),
                      with_any({x}, bias),
                      {result_of(x, weight)},
                      [=](const Context& context, Inputs in, Outputs out) {
                        const PlacedWeight packed({}, weight.view());
                        linear(context, in[0], packed.view(), {any_at(in, 1), activations}, out[0]);
                      }};
  if (has_float_sums(weight, activations)) {
    operation.close_enough = close_products({values_of(weight)});
  }
  return operation;
}

Operation linear_of_codes(const Array& x, const Array& token_scale, const Weight& weight,
                          DType dtype) {
  Operation operation{"linear",
                      words_for(weight, "of codes"),
                      {x, token_scale},
                      {{dtype, result_of(x, weight).shape}},
                      [=](const Context& context, Inputs in, Outputs out) {
                        const PlacedWeight packed({}, weight.view());
                        linear(context, in[0], packed.view(), {{}, Activations::Int8, in[1]},
                               out[0]);
                      }};
  if (has_float_sums(weight, Activations::Int8)) {
    operation.close_enough =
        close_products({values_of(weight)}, greatest_magnitude(token_scale, 0, token_scale.size()));
  }
  return operation;
}

Operation grouped_linear_of(const Array& x, const std::vector<Weight>& weights,
                            const Array& group_index, Activations activations,
                            const std::optional<Array>& bias) {
  Operation operation{"grouped_linear",
                      words_for(weights[0], name(activations)),
                      with_any({x, group_index}, bias),
                      {result_of(x, weights[0])},
                      [=](const Context& context, Inputs in, Outputs out) {
                        std::deque<PlacedWeight> packed;
                        std::vector<PackedView> views;
                        views.reserve(weights.size());
                        for (const Weight& weight : weights) {
                          views.push_back(packed.emplace_back(Context{}, weight.view()).view());
                        }
                        grouped_linear(context, in[0], views, in[1], {any_at(in, 2), activations},
                                       out[0]);
                      }};
  if (has_float_sums(weights[0], activations)) {
    std::vector<Array> values;
    std::ranges::transform(weights, std::back_inserter(values), values_of);
    operation.close_enough = close_products(values);
  }
  return operation;
}

Operation half_linear_of(const Array& x, const Array& weight, const std::optional<Array>& bias) {
  return {"half_linear",
          "",
          with_any({x, weight}, bias),
          {half_linear_spec(x.spec(), weight.spec())},
          [](const Context& context, Inputs in, Outputs out) {
            half_linear(context, in[0], in[1], any_at(in, 2), out[0]);
          },
          close_products({weight})};
}

Operation int_mm_of(const Array& a, const Array& b) {
  return {"int_mm",
          "",
          {a, b},
          {int_mm_spec(a.spec(), b.spec())},
          [](const Context& context, Inputs in, Outputs out) {
            int_mm(context, in[0], in[1], out[0]);
          }};
}

Operation weight_rows_of(const Array& indices, const Weight& weight, DType dtype) {
  return {"weight_rows",
          words_for(weight),
          {indices},
          {weight_rows_spec(pack({}, weight.view()).view(), indices.spec(), dtype)},
          [=](const Context& context, Inputs in, Outputs out) {
            weight_rows(context, PlacedWeight({}, weight.view()).view(), in[0], out[0]);
          }};
}

std::vector<Operation> products_of(const Array& x) {
  constexpr int64_t kRows = 5;
  const int64_t columns = x.shape().back();
  const int64_t tokens = x.size() / columns;
  const auto groups = Granularity::per_block({1, 32});
  const Weight int8 = weight_for({Format::Int8}, kRows, columns);
  return {
      linear_of(x, weight_for({Format::Int4, groups}, kRows, columns), Activations::Int8Blocks,
                bell(Float32, {kRows})),
      linear_of(x, weight_for({Format::Float8E4M3FN}, kRows, columns), Activations::Float),
      grouped_linear_of(x, {int8, int8}, int32s({1, static_cast<double>(tokens)}),
                        Activations::Int8),
      half_linear_of(x, bell(BFloat16, {kRows + 16, columns})),
      int_mm_of(random_bits(Int8, {4099}).resized({tokens, columns}),
                random_bits(Int8, {columns, kRows})),
  };
}

Operation repack_of(const Weight& weight) {
  const std::vector<Array> inputs =
      with_any({weight.codes, weight.scales.scale}, weight.scales.zero_point);
  std::vector<TensorSpec> outputs;
  std::ranges::transform(inputs, std::back_inserter(outputs), &Array::spec);
  return {"pack", words_for(weight), inputs, outputs,
          [=](const Context& context, Inputs in, Outputs out) {
            QuantizedView placed = weight.view();
            placed.codes = in[0];
            placed.quantization.scale = in[1];
            placed.quantization.zero_point = any_at(in, 2);
            const PlacedWeight packed(context, placed);

            float global_scale = 0;
            MutableQuantizedView result{out[0], out[1]};
            if (out.size() > 2) result.zero_point = out[2];
            if (weight.global_scale)
              result.global_scale = MutableTensorView(&global_scale, Float32, {});
            unpack(context, packed.view(), result);
            EXPECT_TRUE(global_scale == weight.global_scale.value_or(0));
            EXPECT_TRUE(unpack_spec(packed.view()).granularity == weight.scales.granularity);
          }};
}

}  // namespace lowcast::test
