#include "ops/row_results.h"

namespace lowcast {
namespace {

constexpr Check kNorm("rms_norm");
constexpr Check kQuant("rms_norm_quant");

RmsNormSpec spec_of(const Check& check, const TensorSpec& x) {
  check.float_input("x", x.dtype);
  check.rank("x", x.shape, 1, kMaxRank);
  RmsNormSpec spec{{result_dtype(x.dtype), x.shape}, {DType::Float32, x.shape}};
  spec.rstd.shape.back() = 1;
  return spec;
}

void check_options(const Check& check, const TensorView& x, const RmsNormOptions& options) {
  for (const auto& [name, view] :
       {Argument{"weight", options.weight}, Argument{"bias", options.bias}}) {
    if (!view) continue;
    check.float_input(name, view->dtype);
    if (view->shape != Dims{x.shape.back()}) {
      check.fail(name, " must have shape [", x.shape.back(), "] for x of shape ", x.shape, ", not ",
                 view->shape);
    }
  }
  if (const auto& residual = options.residual) {
    check.dtype("residual, like x,", residual->dtype, {x.dtype});
    if (residual->shape != x.shape) {
      check.fail("residual must have x's shape ", x.shape, ", not ", residual->shape);
    }
  }
  if (!(options.eps >= 0 && is_finite(options.eps))) {
    check.fail("eps must be finite and not negative, not ", options.eps);
  }
}

void run(const Check& check, const Context& context, const TensorView& x,
         const RmsNormOptions& options, const RowOutputs& outputs, const RmsNormExtras& extras) {
  const cpu::DefaultFloatMode float_mode;
  check_options(check, x, options);
  const RmsNormSpec spec = spec_of(check, x.spec());
  if (extras.sum && !options.residual) check.fail("a sum needs a residual");
  if (extras.sum) check.output("out sum", *extras.sum, spec.values);
  if (extras.rstd) check.output("out rstd", *extras.rstd, spec.rstd);
  check_on_host(check, context);
  const RowQuantOptions& quant = outputs.quant;
  const Call call(check, context, {{"x", x}, {"residual", options.residual}},
                  {{"weight", options.weight},
                   {"bias", options.bias},
                   {"smooth_scales", quant.smooth_scales},
                   {"group_index", quant.group_index},
                   {"scale", quant.scale},
                   {"offset", quant.offset}},
                  {outputs.first(),
                   {"out.scale", outputs.scale},
                   {"out sum", extras.sum},
                   {"out rstd", extras.rstd}});

  const RowResults results(check, call, outputs);
  const DenseInput input(call, x);
  const DenseInput residual(call, options.residual);
  const FloatParameters weight(call, options.weight, x.shape.back());
  const FloatParameters bias(call, options.bias, x.shape.back());
  const DenseOutput sum(call, extras.sum);
  const DenseOutput rstd(call, extras.rstd);
  results.fill<RmsNormTask>(RmsNorm{input.source(), residual.source(), weight.source(),
                                    bias.source(), options.eps, sum.sink(), rstd.sink()});
  sum.commit();
  if (extras.rstd && x.size() == 0) return fill_zero(call, *extras.rstd);
  rstd.commit();
}

}  // namespace

RmsNormSpec rms_norm_spec(const TensorSpec& x) { return spec_of(kNorm, x); }

void rms_norm(const Context& context, const TensorView& x, const RmsNormOptions& options,
              const MutableTensorView& out, const RmsNormExtras& extras) {
  const TensorSpec values = spec_of(kNorm, x.spec()).values;
  run(kNorm, context, x, options, RowOutputs::floats(kNorm, values, out), extras);
}

QuantizedSpec rms_norm_quant_spec(const TensorSpec& x, const RowQuantOptions& quant) {
  return row_quant_spec(kQuant, spec_of(kQuant, x).values, quant);
}

void rms_norm_quant(const Context& context, const TensorView& x, const RmsNormOptions& options,
                    const RowQuantOptions& quant, const MutableQuantizedView& out,
                    const RmsNormExtras& extras) {
  const TensorSpec values = spec_of(kQuant, x.spec()).values;
  run(kQuant, context, x, options, RowOutputs::quantized(kQuant, values, quant, out), extras);
}

}  // namespace lowcast
