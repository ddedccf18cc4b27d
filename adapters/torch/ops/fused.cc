// torch.ops.lowcast: RMS norm and SwiGLU. Compiled graphs take no optional results, so one that is
// not wanted is empty.
#include "lowcast/fused.h"

#include <tuple>

#include "arguments.h"
#include "kernel.h"

namespace lowcast::pytorch {
namespace {

using at::Tensor;
using std::string_view;

std::optional<TensorView> factors(Arguments& arguments, const char* name,
                                  const OptionalTensor& tensor) {
  if (!tensor) return std::nullopt;
  return arguments.floats(name, *tensor);
}

RmsNormOptions norm_options(Arguments& arguments, const OptionalTensor& weight,
                            const OptionalTensor& bias, const OptionalTensor& residual,
                            double eps) {
  return {factors(arguments, "weight", weight), factors(arguments, "bias", bias),
          arguments.input("residual", residual), static_cast<float>(eps)};
}

SwigluOptions swiglu_options(const Arguments& arguments, string_view gate, double alpha,
                             std::optional<double> limit, double up_bias) {
  SwigluOptions options{.gate = arguments.choice(gate, parse_gate),
                        .alpha = static_cast<float>(alpha),
                        .up_bias = static_cast<float>(up_bias)};
  if (limit) options.limit = static_cast<float>(*limit);
  return options;
}

RowQuantOptions quant_options(Arguments& arguments, string_view format, string_view mode,
                              bool round_first, const OptionalTensor& smooth_scales,
                              const OptionalTensor& group_index, const OptionalTensor& scale,
                              const OptionalTensor& offset, bool divide, string_view scale_rule,
                              OptionalText rounding) {
  return {arguments.format(format),
          arguments.choice(mode, parse_row_quant_mode),
          round_first,
          factors(arguments, "smooth_scales", smooth_scales),
          group_index ? std::optional(arguments.counts("group_index", *group_index)) : std::nullopt,
          factors(arguments, "scale", scale),
          factors(arguments, "offset", offset),
          divide,
          arguments.choice(scale_rule, parse_mx_scale_rule),
          arguments.rounding(rounding, format)};
}

struct Extras {
  Extras(const Arguments& arguments, const TensorView& x, bool has_sum, bool has_rstd) {
    const RmsNormSpec spec = rms_norm_spec(x.spec());
    sum = arguments.output(has_sum ? spec.values : TensorSpec{spec.values.dtype, {0}});
    rstd = arguments.output(has_rstd ? spec.rstd : TensorSpec{spec.rstd.dtype, {0}});
    if (has_sum) views.sum = sum.view;
    if (has_rstd) views.rstd = rstd.view;
  }

  Output sum;
  Output rstd;
  RmsNormExtras views;
};

std::tuple<Tensor, Tensor, Tensor> op_rms_norm(const Tensor& x, const OptionalTensor& weight,
                                               const OptionalTensor& bias,
                                               const OptionalTensor& residual, double eps,
                                               bool return_rstd) {
  Arguments arguments("rms_norm", on_cpu("rms_norm", "x", x));
  const TensorView input = arguments.input("x", x);
  const RmsNormOptions options = norm_options(arguments, weight, bias, residual, eps);
  const Output y = arguments.output(rms_norm_spec(input.spec()).values);
  const Extras extras(arguments, input, residual.has_value(), return_rstd);
  rms_norm(arguments.context(), input, options, y.view, extras.views);
  return {y.tensor, extras.sum.tensor, extras.rstd.tensor};
}

std::tuple<Tensor, Tensor, Tensor, Tensor> op_rms_norm_quant(
    const Tensor& x, const OptionalTensor& weight, const OptionalTensor& bias,
    const OptionalTensor& residual, double eps, bool return_rstd, string_view format,
    string_view mode, bool round_first, const OptionalTensor& smooth_scales,
    const OptionalTensor& group_index, const OptionalTensor& scale, const OptionalTensor& offset,
    bool divide, string_view scale_rule, OptionalText rounding) {
  Arguments arguments("rms_norm_quant", on_cpu("rms_norm_quant", "x", x));
  const TensorView input = arguments.input("x", x);
  const RmsNormOptions options = norm_options(arguments, weight, bias, residual, eps);
  const RowQuantOptions quant =
      quant_options(arguments, format, mode, round_first, smooth_scales, group_index, scale, offset,
                    divide, scale_rule, rounding);
  const QuantizedSpec spec = rms_norm_quant_spec(input.spec(), quant);
  const Output codes = arguments.output(spec.codes, spec.format);
  const Output scales = arguments.output(spec.scale);
  const Extras extras(arguments, input, residual.has_value(), return_rstd);
  rms_norm_quant(arguments.context(), input, options, quant, {codes.view, scales.view},
                 extras.views);
  return {codes.tensor, scales.tensor, extras.sum.tensor, extras.rstd.tensor};
}

Tensor op_swiglu(const Tensor& x, string_view gate, double alpha, std::optional<double> limit,
                 double up_bias) {
  const Arguments arguments("swiglu", on_cpu("swiglu", "x", x));
  const TensorView input = arguments.input("x", x);
  const SwigluOptions options = swiglu_options(arguments, gate, alpha, limit, up_bias);
  const Output y = arguments.output(swiglu_spec(input.spec()));
  swiglu(arguments.context(), input, options, y.view);
  return y.tensor;
}

std::tuple<Tensor, Tensor> op_swiglu_quant(
    const Tensor& x, string_view gate, double alpha, std::optional<double> limit, double up_bias,
    const OptionalTensor& bias, const OptionalTensor& weight_scale,
    const OptionalTensor& token_scale, string_view format, string_view mode, bool round_first,
    const OptionalTensor& smooth_scales, const OptionalTensor& group_index,
    const OptionalTensor& scale, const OptionalTensor& offset, bool divide, string_view scale_rule,
    OptionalText rounding) {
  Arguments arguments("swiglu_quant", on_cpu("swiglu_quant", "x", x));
  const TensorView input = arguments.input("x", x);
  const SwigluOptions options = swiglu_options(arguments, gate, alpha, limit, up_bias);
  const ProductScales product{arguments.input("bias", bias),
                              factors(arguments, "weight_scale", weight_scale),
                              factors(arguments, "token_scale", token_scale)};
  const RowQuantOptions quant =
      quant_options(arguments, format, mode, round_first, smooth_scales, group_index, scale, offset,
                    divide, scale_rule, rounding);
  const QuantizedSpec spec = swiglu_quant_spec(input.spec(), quant);
  const Output codes = arguments.output(spec.codes, spec.format);
  const Output scales = arguments.output(spec.scale);
  swiglu_quant(arguments.context(), input, options, quant, {codes.view, scales.view}, product);
  return {codes.tensor, scales.tensor};
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(lowcast, library) {
  implement<op_rms_norm>(library, "rms_norm");
  implement<op_rms_norm_quant>(library, "rms_norm_quant");
  implement<op_swiglu>(library, "swiglu");
  implement<op_swiglu_quant>(library, "swiglu_quant");
}

}  // namespace lowcast::pytorch
