#include "lowcast/adaptive_avg_pool.h"

#include <cmath>

#include "ops/blocks.h"
#include "ops/layout.h"

namespace lowcast {
namespace {

constexpr Check kCheck("adaptive_avg_pool2d");
constexpr Check kBackward("adaptive_avg_pool2d_backward");

TensorSpec pooled(const TensorSpec& x, PoolSize output_size) {
  kCheck.rank("x", x.shape, 3, 4);
  const int height_axis = x.shape.rank() - 2;
  if (x.shape[height_axis] == 0 || x.shape.back() == 0) {
    kCheck.fail("x must have a height and width of at least 1, but its shape is ", x.shape);
  }
  if (output_size.height < 0 || output_size.width < 0) {
    kCheck.fail("output_size must not be negative, but it is ",
                Dims{output_size.height, output_size.width});
  }
  TensorSpec out{result_dtype(x.dtype), x.shape, x.layout};
  out.shape[height_axis] = output_size.height;
  out.shape.back() = output_size.width;
  kCheck.shape("the result for this output_size", out.shape);
  return out;
}

/// The forward pass's geometry, for tensors that are not empty.
PoolTask geometry(const Dims& input, const Dims& output, Layout layout) {
  const int height_axis = input.rank() - 2;
  const int64_t depth = layout == Layout::ChannelsLast ? input[channel_axis(input.rank())] : 1;
  return {.images = input.product() / (input[height_axis] * input.back() * depth),
          .height = {input[height_axis], output[height_axis]},
          .width = {input.back(), output.back()},
          .depth = depth};
}

void run(const Call& call, const TensorView& x, Source zero_point, int64_t zero_points,
         const MutableTensorView& out) {
  if (out.size() == 0) return;
  const Layout layout = x.spec().layout;
  const DenseInput input(call, x, layout);
  const DenseOutput output(call, out, layout);
  PoolTask task = geometry(x.shape, out.shape, layout);
  task.x = input.source();
  task.zero_point = zero_point;
  task.zero_points = zero_points;
  task.out = output.sink();
  call.run(task);
  output.commit();
}

/// An offset from dynamic_quant may lie far outside the codes' range. A zero point only decides
/// which way a tie goes, so its parity can stand in for it.
cpu::Scratch<float> parities_of(const Call& call, Source offsets, int64_t count) {
  cpu::Scratch<float> parities(call.scratch(), count);
  for (int64_t i = 0; i < count; ++i) {
    parities[i] = std::abs(std::fmod(offsets[i], 2.0F));
    if (parities[i] != 0 && parities[i] != 1) {
      kCheck.fail("zero_point must be a whole number, but element ", i, " is ", offsets[i]);
    }
  }
  return parities;
}

}  // namespace

TensorSpec adaptive_avg_pool2d_spec(const TensorSpec& x, PoolSize output_size) {
  kCheck.float_input("x", x.dtype);
  return pooled(x, output_size);
}

void adaptive_avg_pool2d(const Context& context, const TensorView& x, PoolSize output_size,
                         const MutableTensorView& out) {
  kCheck.output("out", out, adaptive_avg_pool2d_spec(x.spec(), output_size));
  run(Call(kCheck, context, {{"x", x}}, {}, {{"out", out}}), x, {}, 0, out);
}

TensorSpec adaptive_avg_pool2d_spec(const QuantizedView& x, PoolSize output_size) {
  const Dims shape = check_quantized(kCheck, x);
  const TensorSpec codes = pooled(x.codes.spec(), output_size);

  const int channels = channel_axis(shape.rank());
  if (x.quantization.granularity.scheme == QScheme::PerBlockAffine) {
    kCheck.fail("x must be quantized per tensor or per channel, not in blocks of ", x.block());
  }
  if (const auto axis = x.axis(); axis && *axis != channels) {
    kCheck.fail("x must be quantized per tensor or on its channel axis ", channels,
                ", not on axis ", *axis);
  }
  return codes;
}

void adaptive_avg_pool2d(const Context& context, const QuantizedView& x, PoolSize output_size,
                         const MutableTensorView& codes) {
  const auto& [format, scale, zero_point, granularity, global_scale] = x.quantization;
  kCheck.output("out", codes, adaptive_avg_pool2d_spec(x, output_size));
  const Call call(kCheck, context, {{"x", x.codes}},
                  {{"scale", scale}, {"zero_point", zero_point}, {"global_scale", global_scale}},
                  {{"out", codes}});

  std::optional<TensorView> whole = zero_point;
  cpu::Scratch<float> parities;
  if (zero_point && zero_point->dtype == DType::Float32 && zero_point->memory == Memory::Host) {
    parities = parities_of(call, DenseInput::on_host(call, zero_point).source(), scale.size());
    whole = TensorView(parities.data(), DType::Float32, {scale.size()});
  } else {
    check_zero_points(kCheck, call, zero_point, row_of(format));
  }
  const DenseInput zero_points(call, whole);
  run(call, x.codes, zero_points.source(), scale.size(), codes);
}

TensorSpec adaptive_avg_pool2d_backward_spec(const TensorSpec& grad_output, PoolSize input_size) {
  kBackward.float_input("grad_output", grad_output.dtype);
  kBackward.rank("grad_output", grad_output.shape, 3, 4);
  if (input_size.height < 1 || input_size.width < 1) {
    kBackward.fail("the input's height and width must be at least 1, not ",
                   Dims{input_size.height, input_size.width});
  }
  TensorSpec grad_input{result_dtype(grad_output.dtype), grad_output.shape, grad_output.layout};
  grad_input.shape[grad_input.shape.rank() - 2] = input_size.height;
  grad_input.shape.back() = input_size.width;
  kBackward.shape("grad_input", grad_input.shape);
  return grad_input;
}

void adaptive_avg_pool2d_backward(const Context& context, const TensorView& grad_output,
                                  const MutableTensorView& grad_input) {
  kBackward.rank("grad_input", grad_input.shape, 3, 4);
  const PoolSize size{grad_input.shape[grad_input.rank() - 2], grad_input.shape.back()};
  kBackward.output("grad_input", grad_input,
                   adaptive_avg_pool2d_backward_spec(grad_output.spec(), size));
  const Call call(kBackward, context, {{"grad_output", grad_output}}, {},
                  {{"grad_input", grad_input}});
  if (grad_output.size() == 0) return fill_zero(call, grad_input);

  // The larger tensor decides, and a (1,1) gradient lies in either layout.
  const Layout layout = grad_input.spec().layout;
  const DenseInput input(call, grad_output, layout);
  const DenseOutput output(call, grad_input, layout);
  const PoolTask forward = geometry(grad_input.shape, grad_output.shape, layout);
  call.run(PoolBackwardTask{input.source(), forward.images, forward.height, forward.width,
                            forward.depth, output.sink()});
  output.commit();
}

}  // namespace lowcast
