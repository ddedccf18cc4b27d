#include "ops/row_results.h"

namespace lowcast {
namespace {

constexpr Check kSwiglu("swiglu");
constexpr Check kQuant("swiglu_quant");

TensorSpec values_of(const Check& check, const TensorSpec& x, DType dtype) {
  check.rank("x", x.shape, 1, kMaxRank);
  if (x.shape.back() % 2 != 0) {
    check.fail("each gate has a value, so the last axis must be even, but the shape is ", x.shape);
  }
  TensorSpec values{dtype, x.shape};
  values.shape.back() /= 2;
  return values;
}

TensorSpec values_to_quantize(const TensorSpec& x) {
  using enum DType;
  kQuant.dtype("x", x.dtype, {Float32, Float16, BFloat16, Float64, Int32});
  return values_of(kQuant, x, x.dtype == Int32 ? Float32 : result_dtype(x.dtype));
}

GateRule gate_rule(const Check& check, const SwigluOptions& options) {
  const auto [gate, alpha, limit, up_bias] = options;
  if (gate > Gate::Even) check.fail("there is no gate number ", static_cast<int>(gate));
  if (!(alpha > 0 && is_finite(alpha)))
    check.fail("alpha must be finite and positive, not ", alpha);
  if (!(limit > 0)) check.fail("limit must be positive, not ", limit);
  if (!is_finite(up_bias)) check.fail("up_bias must be finite, not ", up_bias);
  return {alpha, limit, up_bias == 0 ? -0.0F : up_bias};
}

void check_token_scale(const Dims& x, const TensorView& scale) {
  kQuant.float_input("token_scale", scale.dtype);
  const Dims leading(std::span(x.begin(), x.end() - 1));
  Dims kept = x;
  kept.back() = 1;
  if (scale.shape == leading || scale.shape == kept || scale.shape == Dims{token_count(x)}) return;
  kQuant.fail("token_scale must have shape ", leading, ", a value for each row, not ", scale.shape);
}

void check_product(const TensorView& x, const ProductScales& product,
                   const std::optional<TensorView>& group_index) {
  const auto& [bias, weight_scale, token_scale] = product;
  if (x.dtype != DType::Int32) {
    if (!bias && !weight_scale && !token_scale) return;
    kQuant.fail("bias, weight_scale and token_scale need an x of int32, not ", x.dtype);
  }
  if (!weight_scale) kQuant.fail("an x of int32 needs a weight_scale");
  kQuant.float_input("weight_scale", weight_scale->dtype);
  check_columns(kQuant, "weight_scale", weight_scale, x.shape.back(), group_index);
  if (bias) kQuant.dtype("bias", bias->dtype, {DType::Int32});
  check_columns(kQuant, "bias", bias, x.shape.back(), group_index);
  if (token_scale) check_token_scale(x.shape, *token_scale);
}

void run(const Check& check, const Context& context, const TensorView& x,
         const SwigluOptions& options, const RowOutputs& outputs, const ProductScales& product) {
  const cpu::DefaultFloatMode float_mode;
  const GateRule rule = gate_rule(check, options);
  check_on_host(check, context);
  const RowQuantOptions& quant = outputs.quant;
  const Call call(check, context, {{"x", x}},
                  {{"bias", product.bias},
                   {"weight_scale", product.weight_scale},
                   {"token_scale", product.token_scale},
                   {"smooth_scales", quant.smooth_scales},
                   {"group_index", quant.group_index},
                   {"scale", quant.scale},
                   {"offset", quant.offset}},
                  {outputs.first(), {"out.scale", outputs.scale}});

  const RowResults results(check, call, outputs);
  const DenseInput input(call, x);
  const DenseInput bias(call, product.bias);
  const DenseColumns weight_scale(call, product.weight_scale);
  const DenseInput token_scale(call, product.token_scale);
  results.fill<SwigluTask>(Swiglu{input.source(), options.gate, rule,
                                  column_values(product.bias, bias.source()), weight_scale.values(),
                                  token_scale.source()});
}

}  // namespace

TensorSpec swiglu_spec(const TensorSpec& x) {
  kSwiglu.float_input("x", x.dtype);
  return values_of(kSwiglu, x, result_dtype(x.dtype));
}

void swiglu(const Context& context, const TensorView& x, const SwigluOptions& options,
            const MutableTensorView& out) {
  run(kSwiglu, context, x, options, RowOutputs::floats(kSwiglu, swiglu_spec(x.spec()), out), {});
}

QuantizedSpec swiglu_quant_spec(const TensorSpec& x, const RowQuantOptions& quant) {
  return row_quant_spec(kQuant, values_to_quantize(x), quant);
}

void swiglu_quant(const Context& context, const TensorView& x, const SwigluOptions& options,
                  const RowQuantOptions& quant, const MutableQuantizedView& out,
                  const ProductScales& product) {
  const RowOutputs outputs =
      RowOutputs::quantized(kQuant, values_to_quantize(x.spec()), quant, out);
  check_product(x, product, quant.group_index);
  run(kQuant, context, x, options, outputs, product);
}

}  // namespace lowcast
