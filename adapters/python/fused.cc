#include "fused.h"

#include "arguments.h"
#include "lowcast/fused.h"

namespace lowcast::python {
namespace {

using nb::handle;

/// From (weight, bias, residual, eps).
RmsNormOptions norm_options(Arguments& arguments, handle norm) {
  return {arguments.optional_input("weight", norm[0]), arguments.optional_input("bias", norm[1]),
          arguments.optional_input("residual", norm[2]), arguments.single("eps", norm[3])};
}

/// From (gate, alpha, limit, up_bias).
SwigluOptions swiglu_options(const Arguments& arguments, handle gating) {
  return {arguments.choice("gate", gating[0], parse_gate), arguments.single("alpha", gating[1]),
          arguments.single("limit", gating[2]), arguments.single("up_bias", gating[3])};
}

/// From a tuple in the order of the members.
RowQuantOptions quant_options(Arguments& arguments, handle quant) {
  return {arguments.format(quant[0]),
          arguments.choice("mode", quant[1], parse_row_quant_mode),
          arguments.flag("round_first", quant[2]),
          arguments.optional_input("smooth_scales", quant[3]),
          arguments.optional_input("group_index", quant[4]),
          arguments.optional_input("scale", quant[5]),
          arguments.optional_input("offset", quant[6]),
          arguments.flag("divide", quant[7]),
          arguments.choice("scale_rule", quant[8], parse_mx_scale_rule),
          arguments.rounding(quant[9], quant[0])};
}

/// The sum if there is a residual, and then rstd if it is wanted. `out` has an entry for each.
struct Extras {
  Extras(const Arguments& arguments, const TensorView& x, const RmsNormOptions& options,
         handle return_rstd, handle out) {
    const RmsNormSpec spec = rms_norm_spec(x.spec());
    const auto add = [&](const char* name, const TensorSpec& wanted) {
      const Output output = arguments.output(name, out[arrays.size()], wanted);
      arrays.append(output.array);
      return output.view;
    };
    if (options.residual) views.sum = add("out sum", spec.values);
    if (arguments.flag("return_rstd", return_rstd)) views.rstd = add("out rstd", spec.rstd);
  }

  nb::list arrays;
  RmsNormExtras views;
};

/// Returns the codes alone in the mode static, and otherwise what `run_scaled` does.
nb::object run_quantizer(const Arguments& arguments, const RowQuantOptions& quant,
                         const QuantizedSpec& spec, handle out,
                         const Arguments::ScaledOperator& op) {
  if (quant.mode != RowQuantMode::Static) return arguments.run_scaled(spec, out, op);
  const Output codes = arguments.output("out", out, spec.codes, spec.format);
  arguments.run([&](const Context& context) { op(context, {codes.view, {}}); });
  return codes.array;
}

nb::tuple py_rms_norm(handle x, handle norm, handle return_rstd, handle out, handle out_extras) {
  Arguments arguments("rms_norm");
  const TensorView input = arguments.input("x", x);
  const RmsNormOptions options = norm_options(arguments, norm);
  const Output y = arguments.output("out", out, rms_norm_spec(input.spec()).values);
  const Extras extras(arguments, input, options, return_rstd, out_extras);
  arguments.run(
      [&](const Context& context) { rms_norm(context, input, options, y.view, extras.views); });
  return nb::make_tuple(y.array, extras.arrays);
}

nb::tuple py_rms_norm_quant(handle x, handle norm, handle return_rstd, handle quantizer, handle out,
                            handle out_extras) {
  Arguments arguments("rms_norm_quant");
  const TensorView input = arguments.input("x", x);
  const RmsNormOptions options = norm_options(arguments, norm);
  const RowQuantOptions quant = quant_options(arguments, quantizer);
  const QuantizedSpec spec = rms_norm_quant_spec(input.spec(), quant);
  const Extras extras(arguments, input, options, return_rstd, out_extras);
  const nb::object result =
      run_quantizer(arguments, quant, spec, out, [&](const Context& context, const auto& view) {
        rms_norm_quant(context, input, options, quant, view, extras.views);
      });
  return nb::make_tuple(result, extras.arrays);
}

nb::object py_swiglu(handle x, handle gating, handle out) {
  Arguments arguments("swiglu");
  const TensorView input = arguments.input("x", x);
  const SwigluOptions options = swiglu_options(arguments, gating);
  const Output y = arguments.output("out", out, swiglu_spec(input.spec()));
  arguments.run([&](const Context& context) { swiglu(context, input, options, y.view); });
  return y.array;
}

nb::object py_swiglu_quant(handle x, handle gating, handle bias, handle weight_scale,
                           handle token_scale, handle quantizer, handle out) {
  Arguments arguments("swiglu_quant");
  const TensorView input = arguments.input("x", x);
  const SwigluOptions options = swiglu_options(arguments, gating);
  const ProductScales product{arguments.optional_input("bias", bias),
                              arguments.optional_input("weight_scale", weight_scale),
                              arguments.optional_input("token_scale", token_scale)};
  const RowQuantOptions quant = quant_options(arguments, quantizer);
  return run_quantizer(arguments, quant, swiglu_quant_spec(input.spec(), quant), out,
                       [&](const Context& context, const auto& view) {
                         swiglu_quant(context, input, options, quant, view, product);
                       });
}

}  // namespace

void bind_fused(nb::module_& module) {
  bind(module, "rms_norm", py_rms_norm);
  bind(module, "rms_norm_quant", py_rms_norm_quant);
  bind(module, "swiglu", py_swiglu);
  bind(module, "swiglu_quant", py_swiglu_quant);
}

}  // namespace lowcast::python
