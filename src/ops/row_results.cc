#include "ops/row_results.h"

#include "lowcast/dynamic_quant.h"
#include "ops/mx_rule.h"
#include "ops/operator_formats.h"

namespace lowcast {
namespace {

using enum RowQuantMode;

/// The operator that each mode ends in.
constexpr auto kQuantizers =
    std::to_array<std::string_view>({"dynamic_quant", "scale_cast", "mx_quant"});

MxQuantOptions mx_options(const RowQuantOptions& options) {
  return {.format = options.format,
          .block_size = RowQuantizer::kMxBlock,
          .scale_rule = options.scale_rule,
          .rounding = options.rounding};
}

const FormatRow& checked_format(const Check& check, const RowQuantOptions& options) {
  if (options.mode > Mx) check.fail("there is no mode number ", static_cast<int>(options.mode));
  const FormatRow& format = check.format(options.format);
  const std::string_view quantizer = kQuantizers[static_cast<size_t>(options.mode)];
  if (!takes_format(quantizer, format)) {
    check.fail("format must be ", alternatives(formats(quantizer)), " in mode ", options.mode,
               ", not ", options.format);
  }
  return format;
}

void check_mode_options(const Check& check, const RowQuantOptions& options) {
  const auto only_in = [&](RowQuantMode mode, std::string_view name, bool is_given) {
    if (is_given && options.mode != mode) {
      check.fail(name, " needs the mode ", mode, ", not ", options.mode);
    }
  };
  only_in(Static, "scale", options.scale.has_value());
  only_in(Static, "offset", options.offset.has_value());
  only_in(Static, "divide", options.divide);
  only_in(Mx, "scale_rule", options.scale_rule != MxScaleRule::Floor);
  only_in(Mx, "rounding", options.rounding.has_value());
  if (options.mode == Static && !options.scale) check.fail("the mode static needs a scale");
  if (options.scale_rule > MxScaleRule::Even) {
    check.fail("there is no scale_rule number ", static_cast<int>(options.scale_rule));
  }
}

}  // namespace

void check_columns(const Check& check, std::string_view name, const std::optional<TensorView>& view,
                   int64_t columns, const std::optional<TensorView>& group_index) {
  if (!view) return;
  check.shape(name, view->shape);
  if (view->size() == 1 || view->shape == Dims{columns}) return;
  if (!group_index) {
    check.fail(name, " must be one value or have shape [", columns, "] without group_index, not ",
               view->shape);
  }
  const Dims per_expert{group_index->size(), columns};
  if (view->shape == per_expert) return;
  check.fail(name, " must be one value, or have shape [", columns, "] or ", per_expert, ", not ",
             view->shape);
}

ColumnValues column_values(const std::optional<TensorView>& view, Source dense) {
  if (!view) return {};
  return {dense, view->size() == 1, view->rank() == 2 ? view->shape[1] : 0};
}

QuantizedSpec row_quant_spec(const Check& check, const TensorSpec& values,
                             const RowQuantOptions& options) {
  const FormatRow& format = checked_format(check, options);
  check_mode_options(check, options);
  check.rounding(format, options.rounding);
  if (options.group_index) check_cumulative(check, "group_index", options.group_index->spec());
  for (const auto& [name, view] : {Argument{"smooth_scales", options.smooth_scales},
                                   {"scale", options.scale},
                                   {"offset", options.offset}}) {
    if (view) check.float_input(name, view->dtype);
    check_columns(check, name, view, values.shape.back(), options.group_index);
  }

  const TensorSpec codes = check.codes_for(format, values.shape, Layout::RowMajor);
  if (options.mode == PerToken) return dynamic_quant_spec(values, {.format = options.format});
  if (options.mode == Mx) return mx_quant_spec(values, mx_options(options));
  return {options.format, Granularity::per_tensor(), codes, {DType::Float32, {0}}};
}

RowOutputs RowOutputs::floats(const Check& check, const TensorSpec& values,
                              const MutableTensorView& out) {
  check.output("out", out, values);
  return {values, out};
}

RowOutputs RowOutputs::quantized(const Check& check, const TensorSpec& values,
                                 const RowQuantOptions& quant, const MutableQuantizedView& out) {
  const QuantizedSpec spec = row_quant_spec(check, values, quant);
  if (quant.mode == Static) {
    check.output("out.codes", out.codes, spec.codes);
    return {values, out.codes, true, quant};
  }
  check.outputs(out, spec);
  return {values, out.codes, true, quant, out.scale};
}

RowResults::RowResults(const Check& check, const Call& call, const RowOutputs& outputs)
    : call_(call),
      outputs_(outputs),
      experts_(check, call, "group_index", outputs.quant.group_index,
               token_count(outputs.values.shape), outputs.values.shape.back()),
      smooth_(call, outputs.quant.smooth_scales),
      scale_(call, outputs.quant.scale),
      offset_(call, outputs.quant.offset),
      rows_(call, outputs.rows),
      scales_(call, outputs.scale) {}

FusedRows RowResults::rows() const {
  FusedRows rows{token_count(outputs_.values.shape), outputs_.values.shape.back(),
                 experts_.values()};
  if (outputs_.is_quantized) {
    rows.quantizer = quantizer();
  } else {
    rows.out = rows_.sink();
  }
  return rows;
}

RowQuantizer RowResults::quantizer() const {
  const RowQuantOptions& options = outputs_.quant;
  const FormatRow& format = row_of(options.format);
  const auto limit = static_cast<float>(format.max);
  return {
      .mode = options.mode,
      .rounded_to = options.round_first ? outputs_.values.dtype : DType::Float32,
      .smooth = smooth_.values(),
      .token_rule = {true, limit, 1 / limit},
      .scale = scale_.values(),
      .offset = offset_.values(),
      .divide = options.divide,
      .mx_rule = options.mode == Mx ? mx_rule(mx_options(options), DType::Float32) : PowerRule{},
      .encoding = Encoding::sat(format, options.rounding.value_or(format.default_rounding())),
      .codes = rows_.sink().data,
      .scales = scales_.sink()};
}

}  // namespace lowcast
