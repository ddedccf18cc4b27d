#include "lowcast/quantize.h"

#include <array>

#include "ops/blocks.h"

namespace lowcast {
namespace {

constexpr Check kQuantize("quantize");
constexpr Check kEmpty("empty_quantized");
constexpr Check kDequantize("dequantize");
constexpr Check kSquaredError("squared_error");

void check_values(const Check& check, const Call& call, const Quantization& quantization) {
  check_scales(check, call, quantization.scale, ScaleValues::Positive);
  check_global_scale(check, call, quantization.global_scale);
  check_zero_points(check, call, quantization.zero_point, row_of(quantization.format));
}

/// Two scales that can be divided by may have a product that cannot.
void check_products(const BlockScales& scales, int64_t count) {
  const auto is_divisor = [&](float scale) {
    return scale * scales.global_scale > 0 && scale * scales.global_scale < kInf;
  };
  // This holds nearly always, and spares decoding each of NVFP4's many scales.
  if (scales.scale.dtype == DType::Float8E4M3 && is_divisor(0x1p-9F) && is_divisor(448)) return;
  for (int64_t i = 0; i < count; ++i) {
    if (is_divisor(scales.scale[i])) continue;
    kQuantize.fail("scale * global_scale must be finite and positive, but element ", i, " is ",
                   scales.scale[i] * scales.global_scale);
  }
}

/// Turns Float32 zero points, as ifmr gives them, into the Int32 ones that back ends take.
[[nodiscard]] cpu::Scratch<int32_t> make_int32(const Call& call, Source& zero_points,
                                               int64_t count) {
  if (!zero_points || zero_points.dtype == DType::Int32) return {};
  cpu::Scratch<int32_t> whole(call.scratch(call.memory()), count);
  const Sink sink{reinterpret_cast<std::byte*>(whole.data()), DType::Int32};
  if (const cuda::Stream* stream = call.stream()) {
    cuda::run(*stream, cuda::ConvertTask{zero_points, sink, count});
  } else {
    for (int64_t i = 0; i < count; ++i) whole[i] = static_cast<int32_t>(zero_points[i]);
  }
  zero_points = {sink.data, sink.dtype};
  return whole;
}

/// A checked quantized tensor in the form that back ends take, walked in step with `values`.
class DenseCodes {
 public:
  DenseCodes(const Check& check, const Call& call, const QuantizedView& q, const TensorView& values)
      : format_(row_of(q.quantization.format)),
        layout_(walking_layout(values, q.codes, format_)),
        codes_(call, q.codes, layout_),
        scales_(check, call, values.shape, q.quantization, layout_) {}

  Layout layout() const { return layout_; }
  Codes codes() const { return {codes_.source().data, &format_, scales_.scales()}; }

 private:
  const FormatRow& format_;
  Layout layout_;
  DenseInput codes_;
  DenseScales scales_;
};

Call squared_error_call(const Context& context, const TensorView& x, const QuantizedView& q,
                        const std::optional<TensorView>& sums) {
  kSquaredError.float_input("x", x.dtype);
  const Dims shape = check_quantized(kSquaredError, q);
  if (x.shape != shape) kSquaredError.fail("x must have q's shape ", shape, ", not ", x.shape);
  return {kSquaredError,
          context,
          {{"x", x}, {"codes", q.codes}},
          {{"scale", q.quantization.scale},
           {"zero_point", q.quantization.zero_point},
           {"global_scale", q.quantization.global_scale}},
          {{"out", sums}}};
}

}  // namespace

TensorSpec quantize_spec(const TensorSpec& x, Format format) {
  kQuantize.float_input("x", x.dtype);
  kQuantize.shape("x", x.shape);
  return kQuantize.codes_for(kQuantize.format(format), x.shape, x.layout);
}

void quantize(const Context& context, const TensorView& x, const Quantization& quantization,
              const MutableTensorView& codes) {
  kQuantize.output("out", codes, quantize_spec(x.spec(), quantization.format));
  check_quantization(kQuantize, x.shape, quantization);
  const Call call(kQuantize, context, {{"x", x}},
                  {{"scale", quantization.scale},
                   {"zero_point", quantization.zero_point},
                   {"global_scale", quantization.global_scale}},
                  {{"out", codes}});
  check_values(kQuantize, call, quantization);
  if (x.size() == 0) return;

  const FormatRow& format = row_of(quantization.format);
  const Layout layout = encoding_layout(x, codes, format);
  const DenseScales dense(kQuantize, call, x.shape, quantization, layout);
  BlockScales scales = dense.scales();
  if (scales.global_scale != 1) check_products(scales, dense.count());
  const auto zero_points = make_int32(call, scales.zero_point, dense.count());
  const DenseInput input(call, x, layout);
  const DenseOutput output(call, codes, layout);
  const auto encoding = Encoding::cast(format, format.default_rounding(), /*saturate=*/true);
  call.run(EncodeTask{input.source(), scales, encoding, output.sink().data});
  output.commit();
}

QuantizedSpec empty_quantized_spec(const Dims& shape, const Quantization& quantization,
                                   Layout layout) {
  kEmpty.shape("the tensor", shape);
  if (layout == Layout::ChannelsLast) kEmpty.rank("a channels-last tensor", shape, 3, 5);
  const FormatRow& format = kEmpty.format(quantization.format);
  check_quantization(kEmpty, shape, quantization);
  check_values(kEmpty, Call({}), quantization);

  QuantizedSpec spec{quantization.format,
                     quantization.granularity,
                     kEmpty.codes_for(format, shape, layout),
                     {quantization.scale.dtype, quantization.scale.shape}};
  if (const auto& zero_point = quantization.zero_point) {
    spec.zero_point = {zero_point->dtype, zero_point->shape};
  }
  if (const auto& global_scale = quantization.global_scale) {
    spec.global_scale = {global_scale->dtype, global_scale->shape};
  }
  return spec;
}

QuantizedTensor empty_quantized(const Dims& shape, const Quantization& quantization,
                                Layout layout) {
  QuantizedTensor tensor(empty_quantized_spec(shape, quantization, layout));
  const MutableQuantizedView view = tensor.mutable_view();
  const Call call(kEmpty, {}, {},
                  {{"scale", quantization.scale},
                   {"zero_point", quantization.zero_point},
                   {"global_scale", quantization.global_scale}},
                  {});
  call.copy(quantization.scale, view.scale);
  if (quantization.zero_point && view.zero_point) {
    call.copy(*quantization.zero_point, *view.zero_point);
  }
  if (quantization.global_scale && view.global_scale) {
    call.copy(*quantization.global_scale, *view.global_scale);
  }
  return tensor;
}

TensorSpec dequantize_spec(const QuantizedView& q, DType dtype) {
  const Dims shape = check_quantized(kDequantize, q);
  kDequantize.float_output("dtype", dtype);
  return {dtype, shape, q.codes.spec().layout};
}

void dequantize(const Context& context, const QuantizedView& q, const MutableTensorView& out) {
  kDequantize.output("out", out, dequantize_spec(q, out.dtype));
  const Call call(kDequantize, context, {{"codes", q.codes}},
                  {{"scale", q.quantization.scale},
                   {"zero_point", q.quantization.zero_point},
                   {"global_scale", q.quantization.global_scale}},
                  {{"out", out}});
  if (out.size() == 0) return;

  const DenseCodes input(kDequantize, call, q, out);
  const DenseOutput output(call, out, input.layout());
  call.run(DecodeTask{input.codes(), output.sink()});
  output.commit();
}

SquaredError squared_error(const Context& context, const TensorView& x, const QuantizedView& q) {
  const Call call = squared_error_call(context, x, q, std::nullopt);
  if (x.size() == 0) return {};

  const DenseCodes codes(kSquaredError, call, q, x);
  const DenseInput input(call, x, codes.layout());
  return call.run(SquaredErrorTask{input.source(), codes.codes()});
}

void squared_error(const Context& context, const TensorView& x, const QuantizedView& q,
                   const MutableTensorView& sums) {
  kSquaredError.output("out", sums, {DType::Float64, {2}});
  const Call call = squared_error_call(context, x, q, sums);
  if (x.size() == 0) return fill_zero(call, sums);

  const DenseCodes codes(kSquaredError, call, q, x);
  const DenseInput input(call, x, codes.layout());
  const SquaredErrorTask task{input.source(), codes.codes()};
  if (const cuda::Stream* stream = call.stream()) {
    const DenseOutput output(call, sums);
    cuda::run(*stream, task, output.sink().data);
    return output.commit();
  }
  const auto [signal, noise] = call.run(task);
  call.copy({std::array{signal, noise}.data(), DType::Float64, {2}}, sums);
}

}  // namespace lowcast
