#include "lowcast/cast.h"

#include "ops/call.h"
#include "ops/check.h"

namespace lowcast {
namespace {

constexpr Check kCast("cast");
constexpr Check kDecode("decode");

Encoding encoding_of(const CastOptions& options) {
  const FormatRow& format = kCast.format(options.format);
  return Encoding::cast(format, kCast.rounding(format, options.rounding), options.saturate);
}

}  // namespace

TensorSpec cast_spec(const TensorSpec& x, const CastOptions& options) {
  kCast.float_input("x", x.dtype);
  kCast.shape("x", x.shape);
  return kCast.codes_for(*encoding_of(options).format, x.shape, x.layout);
}

void cast(const Context& context, const TensorView& x, const CastOptions& options,
          const MutableTensorView& codes) {
  kCast.output("out", codes, cast_spec(x.spec(), options));
  const Call call(kCast, context, {{"x", x}}, {}, {{"out", codes}});
  if (x.size() == 0) return;

  const Encoding encoding = encoding_of(options);
  const Layout layout = encoding_layout(x, codes, *encoding.format);
  const DenseInput input(call, x, layout);
  const DenseOutput output(call, codes, layout);
  call.run(EncodeTask{input.source(), {BlockGrid::whole(x.size())}, encoding, output.sink().data});
  output.commit();
}

TensorSpec decode_spec(const TensorSpec& codes, Format format, DType dtype) {
  const Dims shape = kDecode.values_of(kDecode.format(format), codes.dtype, codes.shape);
  kDecode.float_output("dtype", dtype);
  return {dtype, shape, codes.layout};
}

void decode(const Context& context, const TensorView& codes, Format format,
            const MutableTensorView& out) {
  kDecode.output("out", out, decode_spec(codes.spec(), format, out.dtype));
  const Call call(kDecode, context, {{"codes", codes}}, {}, {{"out", out}});
  if (out.size() == 0) return;

  const FormatRow& row = row_of(format);
  const Layout layout = walking_layout(out, codes, row);
  const DenseInput input(call, codes, layout);
  const DenseOutput output(call, out, layout);
  call.run(DecodeTask{{input.source().data, &row, {BlockGrid::whole(out.size())}}, output.sink()});
  output.commit();
}

}  // namespace lowcast
