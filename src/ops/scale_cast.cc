#include "lowcast/scale_cast.h"

#include "ops/blocks.h"
#include "ops/cumulative.h"
#include "ops/float_parameters.h"
#include "ops/layout.h"

namespace lowcast {
namespace {

constexpr Check kCast("scale_cast");
constexpr Check kGrouped("grouped_scale_cast");
constexpr Check kDecode("scale_decode");

/// The axis along which the scale or the offset varies; absent if both are single values.
std::optional<int> varying_axis(const Check& check, const Dims& shape, const ScaleShift& shift,
                                int axis) {
  std::optional<int> varying;
  for (const auto& [name, view] :
       {Argument{"scale", shift.scale}, Argument{"offset", shift.offset}}) {
    if (!view) continue;
    check_real(check, name, *view);
    if (view->size() == 1) continue;
    varying = resolve_axis(check, shape, axis);
    Dims kept = Dims::filled(shape.rank(), 1);
    kept[*varying] = shape[*varying];
    if (view->shape != kept && view->shape != Dims{shape[*varying]}) {
      check.fail(name, " must be one value, or of shape [", shape[*varying], "] for axis ", axis,
                 " of ", shape, ", not ", view->shape);
    }
  }
  return varying;
}

/// A ScaleShift as float32 arrays of one length, for a tensor that is walked in `layout`.
class DenseShift {
 public:
  DenseShift(const Call& call, const Dims& shape, const ScaleShift& shift, std::optional<int> axis,
             Layout layout, bool negate_offset)
      : scale_(call, shift.scale, axis ? shape[*axis] : 1),
        offset_(call, shift.offset, axis ? shape[*axis] : 1, negate_offset) {
    Dims block = shape;
    Dims strides = Dims::filled(shape.rank(), 0);
    if (axis) block[*axis] = strides[*axis] = 1;
    grid_ = {in_memory_order(shape, layout), in_memory_order(block, layout),
             in_memory_order(strides, layout)};
  }

  BlockScales scales() const { return {grid_, scale_.source(), offset_.source()}; }

 private:
  FloatParameters scale_;
  FloatParameters offset_;
  BlockGrid grid_;
};

TensorSpec codes_of(const Check& check, const TensorSpec& x, Format format) {
  check.float_input("x", x.dtype);
  check.shape("x", x.shape);
  return check.codes_for(check.format(format), x.shape, x.layout);
}

Encoding sat_of(Format format) {
  return Encoding::sat(row_of(format), row_of(format).default_rounding());
}

}  // namespace

TensorSpec scale_cast_spec(const TensorSpec& x, Format format) {
  return codes_of(kCast, x, format);
}

void scale_cast(const Context& context, const TensorView& x, const ScaleShift& shift,
                const ScaleCastOptions& options, const MutableTensorView& codes) {
  kCast.output("out", codes, scale_cast_spec(x.spec(), options.format));
  const std::optional<int> axis = varying_axis(kCast, x.shape, shift, options.axis);
  const Call call(kCast, context, {{"x", x}}, {{"scale", shift.scale}, {"offset", shift.offset}},
                  {{"out", codes}});
  if (x.size() == 0) return;

  const Layout layout = encoding_layout(x, codes, row_of(options.format));
  const DenseShift dense(call, x.shape, shift, axis, layout, /*negate_offset=*/false);
  const DenseInput input(call, x, layout);
  const DenseOutput output(call, codes, layout);
  call.run(ScaleCastTask{input.source(), dense.scales(), options.divide, sat_of(options.format),
                         output.sink().data});
  output.commit();
}

TensorSpec grouped_scale_cast_spec(const TensorSpec& x, Format format) {
  kGrouped.rank("x", x.shape, 2, 2);
  return codes_of(kGrouped, x, format);
}

void grouped_scale_cast(const Context& context, const TensorView& x, const ScaleShift& shift,
                        const TensorView& group_index, Format format,
                        const MutableTensorView& codes) {
  kGrouped.output("out", codes, grouped_scale_cast_spec(x.spec(), format));
  const Dims scales{check_cumulative(kGrouped, "group_index", group_index.spec()), x.shape[1]};
  kGrouped.float_input("scale", shift.scale.dtype);
  if (shift.scale.shape != scales) {
    kGrouped.fail("scale must have shape ", scales, ", a row for each group, not ",
                  shift.scale.shape);
  }
  if (shift.offset) {
    check_real(kGrouped, "offset", *shift.offset);
    if (shift.offset->size() != 1) {
      kGrouped.fail("offset must be one value, but its shape is ", shift.offset->shape);
    }
  }
  const Call call(kGrouped, context, {{"x", x}},
                  {{"scale", shift.scale}, {"offset", shift.offset}, {"group_index", group_index}},
                  {{"out", codes}});
  const GroupEnds groups(kGrouped, call, "group_index", group_index, x.shape[0], x.shape[1]);
  if (x.size() == 0) return;

  const DenseInput input(call, x);
  const DenseInput scale(call, shift.scale);
  const DenseInput offset(call, shift.offset);
  const DenseOutput output(call, codes);
  call.run(GroupedScaleCastTask{input.source(), x.shape[1], groups.values(), scale.source(),
                                offset.source(), sat_of(format), output.sink().data,
                                groups.list()});
  output.commit();
}

TensorSpec scale_decode_spec(const TensorSpec& codes, Format format, DType dtype) {
  const Dims shape = kDecode.values_of(kDecode.format(format), codes.dtype, codes.shape);
  kDecode.float_output("dtype", dtype);
  return {dtype, shape, codes.layout};
}

void scale_decode(const Context& context, const TensorView& codes, Format format,
                  const ScaleShift& shift, const MutableTensorView& out) {
  kDecode.output("out", out, scale_decode_spec(codes.spec(), format, out.dtype));
  const std::optional<int> axis = varying_axis(kDecode, out.shape, shift, -1);
  const Call call(kDecode, context, {{"codes", codes}},
                  {{"scale", shift.scale}, {"offset", shift.offset}}, {{"out", out}});
  if (out.size() == 0) return;

  // Adding an offset is subtracting its negation, bit for bit, so this is dequantize's task.
  const Layout layout = walking_layout(out, codes, row_of(format));
  const DenseShift dense(call, out.shape, shift, axis, layout, /*negate_offset=*/true);
  const DenseInput input(call, codes, layout);
  const DenseOutput output(call, out, layout);
  call.run(DecodeTask{{input.source().data, &row_of(format), dense.scales()}, output.sink()});
  output.commit();
}

}  // namespace lowcast
