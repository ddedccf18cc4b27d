#include "harness/fused.h"

#include "harness/data.h"

namespace lowcast::test {
namespace {

struct Options {
  RmsNormOptions norm{};
  ProductScales product{};
  RowQuantOptions quant{};

  std::vector<TensorView*> given() {
    std::vector<TensorView*> views;
    for (auto* view : {&norm.weight, &norm.bias, &norm.residual, &product.bias,
                       &product.weight_scale, &product.token_scale, &quant.smooth_scales,
                       &quant.group_index, &quant.scale, &quant.offset}) {
      if (*view) views.push_back(&**view);
    }
    return views;
  }
};

std::vector<Array> inputs_of(const Array& x, Options options) {
  std::vector<Array> inputs{x};
  for (const TensorView* view : options.given()) {
    copy_elements(*view, inputs.emplace_back(view->spec()).mutable_view());
  }
  return inputs;
}

Options placed(Options options, Inputs in) {
  size_t next = 1;
  for (TensorView* view : options.given()) *view = in[next++];
  return options;
}

std::vector<TensorSpec> outputs_of(const QuantizedSpec& spec, const RowQuantOptions& quant) {
  if (quant.mode == RowQuantMode::Static) return {spec.codes};
  return {spec.codes, spec.scale};
}

MutableQuantizedView quantized(Outputs out, const RowQuantOptions& quant) {
  return {out[0], quant.mode == RowQuantMode::Static ? MutableTensorView{} : out[1]};
}

std::string words_for(const std::optional<RowQuantOptions>& quant) {
  if (!quant) return "to floats";
  return std::string(name(quant->mode)) + " " + std::string(name(quant->format)) +
         (quant->round_first ? ", rounded first" : "");
}

}  // namespace

Operation rms_norm_of(const Array& x, const RmsNormOptions& options,
                      const std::optional<RowQuantOptions>& quant) {
  const Options all{.norm = options, .quant = quant.value_or(RowQuantOptions{})};
  std::vector outputs = quant ? outputs_of(rms_norm_quant_spec(x.spec(), *quant), *quant)
                              : std::vector{rms_norm_spec(x.spec()).values};
  const RmsNormSpec spec = rms_norm_spec(x.spec());
  if (options.residual) outputs.push_back(spec.values);
  outputs.push_back(spec.rstd);
  return {quant ? "rms_norm_quant" : "rms_norm", words_for(quant), inputs_of(x, all), outputs,
          [=](const Context& context, Inputs in, Outputs out) {
            const Options given = placed(all, in);
            RmsNormExtras extras{.rstd = out.back()};
            if (given.norm.residual) extras.sum = out[out.size() - 2];
            if (!quant) return rms_norm(context, in[0], given.norm, out[0], extras);
            rms_norm_quant(context, in[0], given.norm, given.quant, quantized(out, *quant), extras);
          }};
}

Operation swiglu_of(const Array& x, const SwigluOptions& options,
                    const std::optional<RowQuantOptions>& quant, const ProductScales& product) {
  const Options all{.product = product, .quant = quant.value_or(RowQuantOptions{})};
  return {quant ? "swiglu_quant" : "swiglu",
          std::string(name(options.gate)) + " gates " + words_for(quant), inputs_of(x, all),
          quant ? outputs_of(swiglu_quant_spec(x.spec(), *quant), *quant)
                : std::vector{swiglu_spec(x.spec())},
          [=](const Context& context, Inputs in, Outputs out) {
            if (!quant) return swiglu(context, in[0], options, out[0]);
            const Options given = placed(all, in);
            swiglu_quant(context, in[0], options, given.quant, quantized(out, *quant),
                         given.product);
          }};
}

std::vector<Operation> fused_of(const Array& x) {
  using enum DType;
  const int64_t columns = x.shape().back();
  const int64_t rows = x.size() / columns;
  const Array weight = uniform(BFloat16, {columns}, -2, 2);
  const Array ends = int32s({1, static_cast<double>(rows)});
  const Array per_expert = uniform(Float32, {2, columns}, 1e-9, 1e-8);
  const Array scale = floats({0.03});
  return {
      rms_norm_of(x, {.weight = weight.view(), .bias = weight.view()}),
      rms_norm_of(x, {.residual = x.view()},
                  {{.format = Format::Float4E2M1FN, .mode = RowQuantMode::Mx}}),
      swiglu_of(x, {.gate = Gate::Even, .limit = 2},
                {{.round_first = true, .smooth_scales = scale.view()}}),
      swiglu_of(random_bits(Int32, {4099}).resized(x.shape()), {.gate = Gate::Right},
                {{.mode = RowQuantMode::Static, .group_index = ends.view(), .scale = scale.view()}},
                {.weight_scale = per_expert.view()}),
  };
}

}  // namespace lowcast::test
