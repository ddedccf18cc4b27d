#include "lowcast/dynamic_quant.h"

#include "ops/cumulative.h"
#include "ops/layout.h"

namespace lowcast {
namespace {

constexpr Check kCheck("dynamic_quant");

void check_smoothing(const Dims& x, const DynamicQuantOptions& options) {
  Dims expected{options.mode == QuantMode::PerChannel ? x[x.rank() - 2] : x.back()};
  if (options.group_index) {
    if (options.mode != QuantMode::PerToken) {
      kCheck.fail("group_index needs the mode pertoken, not ", options.mode);
    }
    if (!options.smooth_scales) kCheck.fail("group_index needs smooth_scales");
    expected = {check_cumulative(kCheck, "group_index", options.group_index->spec()), x.back()};
  }
  if (!options.smooth_scales) return;
  kCheck.float_input("smooth_scales", options.smooth_scales->dtype);
  if (options.smooth_scales->shape != expected) {
    kCheck.fail("smooth_scales must have shape ", expected, " for x of shape ", x, " in mode ",
                options.mode, options.group_index ? " with" : " without", " group_index, not ",
                options.smooth_scales->shape);
  }
}

/// One scale for each line of x along `reduced`.
void reduce_axis(const Dims& x, int reduced, QuantizedSpec& spec) {
  Dims block = Dims::filled(x.rank(), 1);
  block[reduced] = x[reduced];
  for (int axis = 0; axis < x.rank(); ++axis) {
    if (axis != reduced) spec.scale.shape.push_back(x[axis]);
  }
  if (x.rank() == 2) spec.granularity = Granularity::per_channel(1 - reduced);
  if (x.rank() > 2) spec.granularity = Granularity::per_block(block);
}

QuantMode transposed(QuantMode mode) {
  if (mode == QuantMode::PerTensor) return mode;
  return mode == QuantMode::PerToken ? QuantMode::PerChannel : QuantMode::PerToken;
}

ScaleRule scale_rule(const FormatRow& format, const DynamicQuantOptions& options) {
  const float limit = kCheck.limit(format, options.dst_type_max);
  const float range =
      format.family == Family::Integer ? static_cast<float>(format.max - format.min) : 2 * limit;
  return {options.symmetric, limit, 1 / (options.symmetric ? limit : range)};
}

}  // namespace

QuantizedSpec dynamic_quant_spec(const TensorSpec& x, const DynamicQuantOptions& options) {
  kCheck.float_input("x", x.dtype);
  kCheck.rank("x", x.shape, 1, kMaxRank);
  const int rank = x.shape.rank();
  if (options.mode > QuantMode::PerTensor) {
    kCheck.fail("there is no mode number ", static_cast<int>(options.mode));
  }
  if (options.mode == QuantMode::PerChannel && rank < 2) {
    kCheck.fail("the mode perchannel needs x of rank 2 or more, but its shape is ", x.shape);
  }
  check_smoothing(x.shape, options);

  const FormatRow& format = kCheck.format(options.format);
  kCheck.limit(format, options.dst_type_max);
  QuantizedSpec spec{options.format, Granularity::per_tensor(),
                     kCheck.codes_for(format, x.shape, Layout::RowMajor)};
  if (options.mode == QuantMode::PerTensor) {
    spec.scale.shape = {1};
  } else {
    reduce_axis(x.shape, options.mode == QuantMode::PerToken ? rank - 1 : rank - 2, spec);
  }
  if (!options.symmetric) spec.zero_point = spec.scale;
  return spec;
}

void dynamic_quant(const Context& context, const TensorView& x, const DynamicQuantOptions& options,
                   const MutableQuantizedView& out) {
  kCheck.outputs(out, dynamic_quant_spec(x.spec(), options));
  const Call call(
      kCheck, context, {{"x", x}},
      {{"smooth_scales", options.smooth_scales}, {"group_index", options.group_index}},
      {{"out.codes", out.codes}, {"out.scale", out.scale}, {"out.zero_point", out.zero_point}});

  const int64_t all_rows = token_count(x.shape);
  const GroupEnds experts(kCheck, call, "group_index", options.group_index, all_rows,
                          x.shape.back());

  if (x.size() == 0) {
    fill_zero(call, out.scale);
    if (out.zero_point) fill_zero(call, *out.zero_point);
    return;
  }

  const FormatRow& format = row_of(options.format);
  const bool by_columns = !options.group_index && encodes_by_columns(x, format) &&
                          !(options.smooth_scales && options.mode == QuantMode::PerTensor);
  const Layout layout = by_columns ? kColumnMajor : Layout::RowMajor;
  const QuantMode mode = by_columns ? transposed(options.mode) : options.mode;
  const Dims shape = in_memory_order(x.shape, layout);
  const int64_t rows =
      mode == QuantMode::PerChannel ? shape[x.rank() - 2] : x.size() / shape.back();
  const DenseInput input(call, x, layout);
  const DenseInput smooth(call, options.smooth_scales);
  const DenseOutput codes(call, out.codes, layout);
  const DenseOutput scale(call, out.scale);
  const DenseOutput offset(call, out.zero_point);
  call.run(DynamicQuantTask{.x = input.source(),
                            .matrices = x.size() / (rows * shape.back()),
                            .rows = rows,
                            .columns = shape.back(),
                            .mode = mode,
                            .smooth = smooth.source(),
                            .expert_ends = experts.values(),
                            .rule = scale_rule(format, options),
                            .encoding = Encoding::sat(format, format.default_rounding()),
                            .codes = codes.sink().data,
                            .scale = scale.sink(),
                            .offset = offset.sink(),
                            .experts = experts.list()});
  codes.commit();
  scale.commit();
  offset.commit();
}

}  // namespace lowcast
