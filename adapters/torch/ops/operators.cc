// torch.ops.lowcast: the real kernels. Schemas, fake kernels and gradients are in Python.
#include <torch/library.h>

#include <tuple>
#include <vector>

#include "arguments.h"
#include "kernel.h"
#include "lowcast/lowcast.h"

namespace lowcast::pytorch {
namespace {

using at::Tensor;
using std::string_view;
using OptionalType = std::optional<at::ScalarType>;
using Pair = std::tuple<Tensor, Tensor>;
using Triple = std::tuple<Tensor, Tensor, Tensor>;

Tensor op_cast(const Tensor& x, string_view format, OptionalText rounding, bool saturate) {
  const Arguments arguments("cast", x);
  const TensorView input = arguments.input("x", x);
  const CastOptions options{arguments.format(format), arguments.rounding(rounding, format),
                            saturate};
  const Output codes = arguments.output(cast_spec(input.spec(), options), options.format);
  cast(arguments.context(), input, options, codes.view);
  return codes.tensor;
}

Tensor op_decode(const Tensor& codes, string_view format_name, OptionalType dtype) {
  const Arguments arguments("decode", codes);
  const Format format = arguments.format(format_name);
  const TensorView input = arguments.codes(codes, format);
  const Output values =
      arguments.output(decode_spec(input.spec(), format, arguments.dtype("dtype", dtype)));
  decode(arguments.context(), input, format, values.view);
  return values.tensor;
}

Tensor op_quantize(const Tensor& x, string_view format, const Tensor& scale,
                   const OptionalTensor& zero_point, std::optional<int64_t> axis,
                   at::OptionalIntArrayRef block, const OptionalTensor& global_scale) {
  Arguments arguments("quantize", x);
  const TensorView input = arguments.input("x", x);
  const Quantization quantization =
      arguments.quantization(input.shape, {format, scale, zero_point, axis, block, global_scale});
  const Output codes =
      arguments.output(quantize_spec(input.spec(), quantization.format), quantization.format);
  quantize(arguments.context(), input, quantization, codes.view);
  return codes.tensor;
}

Tensor op_dequantize(const Tensor& codes, string_view format, const Tensor& scale,
                     const OptionalTensor& zero_point, std::optional<int64_t> axis,
                     at::OptionalIntArrayRef block, OptionalType dtype,
                     const OptionalTensor& global_scale) {
  Arguments arguments("dequantize", codes);
  const QuantizedView q =
      arguments.quantized(codes, {format, scale, zero_point, axis, block, global_scale});
  const Output values = arguments.output(dequantize_spec(q, arguments.dtype("dtype", dtype)));
  dequantize(arguments.context(), q, values.view);
  return values.tensor;
}

Pair op_squared_error(const Tensor& x, const Tensor& codes, string_view format, const Tensor& scale,
                      const OptionalTensor& zero_point, std::optional<int64_t> axis,
                      at::OptionalIntArrayRef block, const OptionalTensor& global_scale) {
  Arguments arguments("squared_error", x);
  const QuantizedView q =
      arguments.quantized(codes, {format, scale, zero_point, axis, block, global_scale});
  const Output sums = arguments.output({DType::Float64, {2}});
  squared_error(arguments.context(), arguments.input("x", x), q, sums.view);
  // An operator's results may not share memory.
  return {sums.tensor.select(0, 0).clone(), sums.tensor.select(0, 1).clone()};
}

/// Runs an operator that computes its own scales, and returns (codes, scale, zero_point).
template <class Options, class SpecOf, class Operator>
Triple run_affine(const Arguments& arguments, const TensorView& x, const Options& options,
                  SpecOf spec_of, Operator op) {
  const QuantizedSpec spec = spec_of(x.spec(), options);
  const Output codes = arguments.output(spec.codes, spec.format);
  const Output scale = arguments.output(spec.scale);
  // Compiled graphs take no optional results, so a symmetric one has an empty zero point.
  const Output zero_point =
      arguments.output(spec.zero_point.value_or(TensorSpec{DType::Float32, {0}}));
  MutableQuantizedView out{codes.view, scale.view};
  if (spec.zero_point) out.zero_point = zero_point.view;
  op(arguments.context(), x, options, out);
  return {codes.tensor, scale.tensor, zero_point.tensor};
}

Triple op_dynamic_quant(const Tensor& x, string_view format, string_view mode, bool symmetric,
                        const OptionalTensor& smooth_scales, const OptionalTensor& group_index,
                        double dst_type_max) {
  Arguments arguments("dynamic_quant", x);
  const TensorView input = arguments.input("x", x);
  DynamicQuantOptions options{.format = arguments.format(format),
                              .mode = arguments.choice(mode, parse_quant_mode),
                              .symmetric = symmetric,
                              .dst_type_max = static_cast<float>(dst_type_max)};
  if (smooth_scales) options.smooth_scales = arguments.floats("smooth_scales", *smooth_scales);
  if (group_index) options.group_index = arguments.counts("group_index", *group_index);
  return run_affine(arguments, input, options, dynamic_quant_spec, dynamic_quant);
}

Pair op_quant_max(const Tensor& x, const Tensor& scale, string_view format, OptionalText rounding) {
  Arguments arguments("quant_max", x);
  const TensorView input = arguments.input("x", x);
  const QuantMaxOptions options{arguments.format(format), arguments.rounding(rounding, format)};
  const QuantMaxSpec spec = quant_max_spec(input.spec(), options);
  const Output codes = arguments.output(spec.codes, options.format);
  const Output amax = arguments.output(spec.amax);
  quant_max(arguments.context(), input, arguments.floats("scale", scale), options, codes.view,
            amax.view);
  return {codes.tensor, amax.tensor};
}

Pair op_grouped_quant_max(const Tensor& x, const Tensor& scale, const Tensor& group_list,
                          string_view format, OptionalText rounding) {
  Arguments arguments("grouped_quant_max", x);
  const TensorView input = arguments.input("x", x);
  const TensorView groups = arguments.counts("group_list", group_list);
  const QuantMaxOptions options{arguments.format(format), arguments.rounding(rounding, format)};
  const QuantMaxSpec spec = grouped_quant_max_spec(input.spec(), groups.spec(), options);
  const Output codes = arguments.output(spec.codes, options.format);
  const Output amax = arguments.output(spec.amax);
  grouped_quant_max(arguments.context(), input, arguments.floats("scale", scale), groups, options,
                    codes.view, amax.view);
  return {codes.tensor, amax.tensor};
}

std::vector<Tensor> op_block_quant(const Tensor& x, string_view format, at::IntArrayRef block,
                                   OptionalType scale_dtype, double dst_type_max,
                                   std::optional<double> max_scale, bool symmetric, bool search) {
  const Arguments arguments("block_quant", x);
  if (block.size() != 2) arguments.fail(c10::str("block must be (rows, columns), not ", block));
  const TensorView input = arguments.input("x", x);
  BlockQuantOptions options{.format = arguments.format(format),
                            .block_rows = block[0],
                            .block_columns = block[1],
                            .scale_dtype = arguments.dtype("scale_dtype", scale_dtype),
                            .dst_type_max = static_cast<float>(dst_type_max),
                            .symmetric = symmetric,
                            .search = search};
  if (max_scale) options.max_scale = static_cast<float>(*max_scale);
  const auto [codes, scale, zero_point] =
      run_affine(arguments, input, options, block_quant_spec, block_quant);
  if (symmetric) return {codes, scale};
  return {codes, scale, zero_point};
}

Pair op_mx_quant(const Tensor& x, string_view format, int64_t axis, int64_t block_size,
                 string_view scale_rule, OptionalText rounding, double dst_type_max,
                 double min_amax, bool bfloat16_amax) {
  const Arguments arguments("mx_quant", x);
  const TensorView input = arguments.input("x", x);
  const MxQuantOptions options{.format = arguments.format(format),
                               .axis = arguments.small_integer("axis", axis),
                               .block_size = block_size,
                               .scale_rule = arguments.choice(scale_rule, parse_mx_scale_rule),
                               .rounding = arguments.rounding(rounding, format),
                               .dst_type_max = static_cast<float>(dst_type_max),
                               .min_amax = static_cast<float>(min_amax),
                               .bfloat16_amax = bfloat16_amax};
  const QuantizedSpec spec = mx_quant_spec(input.spec(), options);
  const Output codes = arguments.output(spec.codes, spec.format);
  const Output scale = arguments.output(spec.scale);
  mx_quant(arguments.context(), input, options, {codes.view, scale.view});
  return {codes.tensor, scale.tensor};
}

Triple op_nvfp4_quant(const Tensor& x, const OptionalTensor& global_scale, bool search) {
  const Arguments arguments("nvfp4_quant", x);
  const TensorView input = arguments.input("x", x);
  Nvfp4QuantOptions options{.search = search};
  if (global_scale) options.global_scale = arguments.one_number("global_scale", *global_scale);
  const QuantizedSpec spec = nvfp4_quant_spec(input.spec(), options);
  const Output codes = arguments.output(spec.codes, spec.format);
  const Output scale = arguments.output(spec.scale);
  const Output global = arguments.output(spec.global_scale.value_or(TensorSpec{}));
  nvfp4_quant(arguments.context(), input, options, {codes.view, scale.view, {}, global.view});
  return {codes.tensor, scale.tensor, global.tensor};
}

ScaleShift scale_shift(Arguments& arguments, const Tensor& scale, const OptionalTensor& offset) {
  ScaleShift shift{arguments.floats("scale", scale)};
  if (offset) shift.offset = arguments.floats("offset", *offset);
  return shift;
}

Tensor op_scale_cast(const Tensor& x, string_view format, const Tensor& scale,
                     const OptionalTensor& offset, int64_t axis, bool divide) {
  Arguments arguments("scale_cast", x);
  const TensorView input = arguments.input("x", x);
  const ScaleCastOptions options{arguments.format(format), arguments.small_integer("axis", axis),
                                 divide};
  const Output codes =
      arguments.output(scale_cast_spec(input.spec(), options.format), options.format);
  scale_cast(arguments.context(), input, scale_shift(arguments, scale, offset), options,
             codes.view);
  return codes.tensor;
}

Tensor op_grouped_scale_cast(const Tensor& x, string_view format_name, const Tensor& scale,
                             const Tensor& group_index, const OptionalTensor& offset) {
  Arguments arguments("grouped_scale_cast", x);
  const TensorView input = arguments.input("x", x);
  const Format format = arguments.format(format_name);
  const Output codes = arguments.output(grouped_scale_cast_spec(input.spec(), format), format);
  grouped_scale_cast(arguments.context(), input, scale_shift(arguments, scale, offset),
                     arguments.counts("group_index", group_index), format, codes.view);
  return codes.tensor;
}

Tensor op_scale_decode(const Tensor& codes, string_view format_name, const Tensor& scale,
                       const OptionalTensor& offset, OptionalType dtype) {
  Arguments arguments("scale_decode", codes);
  const Format format = arguments.format(format_name);
  const TensorView input = arguments.codes(codes, format);
  const Output values =
      arguments.output(scale_decode_spec(input.spec(), format, arguments.dtype("dtype", dtype)));
  scale_decode(arguments.context(), input, format, scale_shift(arguments, scale, offset),
               values.view);
  return values.tensor;
}

Tensor op_matmul_epilogue(const Tensor& product, const Tensor& scale,
                          const OptionalTensor& pertoken_scale, const OptionalTensor& bias,
                          const OptionalTensor& offset, OptionalType dtype) {
  const Arguments arguments("matmul_epilogue", product);
  const TensorView input = arguments.input("product", product);
  const MatmulEpilogue epilogue{arguments.input("scale", scale),
                                arguments.input("pertoken_scale", pertoken_scale),
                                arguments.input("bias", bias), arguments.input("offset", offset)};
  const Output out =
      arguments.output(matmul_epilogue_spec(input.spec(), arguments.dtype("dtype", dtype)));
  matmul_epilogue(arguments.context(), input, epilogue, out.view);
  return out.tensor;
}

Pair op_ifmr(const Tensor& data, const OptionalTensor& data_min, const OptionalTensor& data_max,
             const OptionalTensor& cumsum, double min_percentile, double max_percentile,
             double search_start, double search_end, double search_step, bool with_offset,
             int64_t bits, bool ascend_epsilon) {
  Arguments arguments("ifmr", data);
  IfmrOptions options{.min_percentile = min_percentile,
                      .max_percentile = max_percentile,
                      .search_start = static_cast<float>(search_start),
                      .search_end = static_cast<float>(search_end),
                      .search_step = static_cast<float>(search_step),
                      .with_offset = with_offset,
                      .bits = arguments.small_integer("bits", bits),
                      .ascend_epsilon = ascend_epsilon};
  if (data_min && data_max && cumsum) {
    options.histogram = {arguments.one_number("data_min", *data_min),
                         arguments.one_number("data_max", *data_max),
                         arguments.counts("cumsum", *cumsum)};
  } else if (data_min || data_max || cumsum) {
    arguments.fail("give data_min, data_max and cumsum together, or none of them");
  }
  const Output scale = arguments.output(ifmr_spec());
  const Output offset = arguments.output(ifmr_spec());
  ifmr(arguments.context(), arguments.input("data", data), options, scale.view, offset.view);
  return {scale.tensor, offset.tensor};
}

PoolSize pool_size(const Arguments& arguments, const char* name, at::IntArrayRef size) {
  if (size.size() != 2) arguments.fail(c10::str(name, " must be (height, width), not ", size));
  return {size[0], size[1]};
}

Tensor op_pool(const Tensor& x, at::IntArrayRef output_size) {
  const Arguments arguments("adaptive_avg_pool2d", x);
  const TensorView input = arguments.input("x", x);
  const PoolSize size = pool_size(arguments, "output_size", output_size);
  const Output pooled = arguments.output(adaptive_avg_pool2d_spec(input.spec(), size));
  adaptive_avg_pool2d(arguments.context(), input, size, pooled.view);
  return pooled.tensor;
}

Tensor op_pool_backward(const Tensor& grad_output, at::IntArrayRef input_size) {
  const Arguments arguments("adaptive_avg_pool2d_backward", grad_output);
  const TensorView gradient = arguments.input("grad_output", grad_output);
  const PoolSize size = pool_size(arguments, "input_size", input_size);
  const Output grad_input =
      arguments.output(adaptive_avg_pool2d_backward_spec(gradient.spec(), size));
  adaptive_avg_pool2d_backward(arguments.context(), gradient, grad_input.view);
  return grad_input.tensor;
}

Tensor op_quantized_pool(const Tensor& codes, at::IntArrayRef output_size,
                         const OptionalTensor& zero_point) {
  Arguments arguments("quantized_adaptive_avg_pool2d", codes);
  const Format format = codes.scalar_type() == at::kByte ? Format::UInt8 : Format::Int8;
  static constexpr float kOne = 1;  // The codes of the result do not depend on the scale.
  QuantizedView q{arguments.codes(codes, format), {format, {&kOne, DType::Float32, {}}}};
  if (zero_point) {
    const TensorView zeros = arguments.whole_zero_points(*zero_point);
    q.quantization.zero_point = zeros;
    q.quantization.scale = {&kOne, DType::Float32, zeros.shape, Dims::filled(zeros.rank(), 0)};
    if (zeros.size() != 1) {
      if (codes.dim() < 3 || zeros.shape != Dims{codes.size(-3)}) {
        arguments.fail(c10::str("zero_point must be one value or one per channel of ",
                                codes.sizes(), ", but its shape is ", zeros.shape));
      }
      q.quantization.granularity = Granularity::per_channel(-3);
    }
  }
  const PoolSize size = pool_size(arguments, "output_size", output_size);
  const Output pooled = arguments.output(adaptive_avg_pool2d_spec(q, size));
  adaptive_avg_pool2d(arguments.context(), q, size, pooled.view);
  return pooled.tensor;
}

}  // namespace

// torch refuses a schema whose types are not those of its kernel.
TORCH_LIBRARY_FRAGMENT(lowcast, library) {
  implement<op_cast>(library, "cast");
  implement<op_decode>(library, "decode");
  implement<op_quantize>(library, "quantize");
  implement<op_dequantize>(library, "dequantize");
  implement<op_squared_error>(library, "squared_error");
  implement<op_dynamic_quant>(library, "dynamic_quant");
  implement<op_quant_max>(library, "quant_max");
  implement<op_grouped_quant_max>(library, "grouped_quant_max");
  implement<op_block_quant>(library, "block_quant");
  implement<op_mx_quant>(library, "mx_quant");
  implement<op_nvfp4_quant>(library, "nvfp4_quant");
  implement<op_scale_cast>(library, "scale_cast");
  implement<op_grouped_scale_cast>(library, "grouped_scale_cast");
  implement<op_scale_decode>(library, "scale_decode");
  implement<op_matmul_epilogue>(library, "matmul_epilogue");
  implement<op_ifmr>(library, "ifmr");
  implement<op_pool>(library, "adaptive_avg_pool2d");
  implement<op_pool_backward>(library, "adaptive_avg_pool2d_backward");
  implement<op_quantized_pool>(library, "quantized_adaptive_avg_pool2d");
}

}  // namespace lowcast::pytorch
