#include "operators.h"

#include "arguments.h"
#include "lowcast/lowcast.h"

namespace lowcast::python {
namespace {

using nb::handle;

nb::object py_cast(handle x, handle format, handle rounding, handle saturate, handle out,
                   handle gpu) {
  Arguments arguments("cast", gpu);
  const TensorView input = arguments.input("x", x);
  const CastOptions options{arguments.format(format), arguments.rounding(rounding, format),
                            arguments.flag("saturate", saturate)};
  const Output codes =
      arguments.output("out", out, cast_spec(input.spec(), options), options.format);
  arguments.run([&](const Context& context) { cast(context, input, options, codes.view); });
  return codes.array;
}

nb::object py_decode(handle codes, handle format_name, handle dtype, handle out, handle gpu) {
  Arguments arguments("decode", gpu);
  const Format format = arguments.format(format_name);
  const TensorView input = arguments.codes("codes", codes, format);
  const Output values =
      arguments.output("out", out, decode_spec(input.spec(), format, arguments.dtype(dtype)));
  arguments.run([&](const Context& context) { decode(context, input, format, values.view); });
  return values.array;
}

nb::object py_quantize(handle x, handle described, handle out, handle gpu) {
  Arguments arguments("quantize", gpu);
  const TensorView input = arguments.input("x", x);
  const Quantization quantization = arguments.quantization(described);
  const Format format = quantization.format;
  const Output codes =
      arguments.output("out.codes", out, quantize_spec(input.spec(), format), format);
  arguments.run(
      [&](const Context& context) { quantize(context, input, quantization, codes.view); });
  return codes.array;
}

nb::object py_empty_codes(handle shape, handle described, handle channels_last, handle gpu) {
  Arguments arguments("empty_quantized", gpu);
  const Layout layout =
      arguments.flag("channels_last", channels_last) ? Layout::ChannelsLast : Layout::RowMajor;
  const QuantizedSpec spec = empty_quantized_spec(arguments.dims("shape", shape),
                                                  arguments.quantization(described), layout);
  return arguments.output("codes", nb::none(), spec.codes, spec.format).array;
}

void py_validate(handle codes, handle described) {
  Arguments arguments("QuantizedTensor");
  arguments.quantized(codes, described).validate();
}

nb::tuple py_geometry(handle codes, handle described) {
  Arguments arguments("QuantizedTensor");
  const QuantizedView q = arguments.quantized(codes, described);
  return nb::make_tuple(to_tuple(q.shape()), to_tuple(q.block()));
}

nb::object py_dequantize(handle codes, handle described, handle dtype, handle out, handle gpu) {
  Arguments arguments("dequantize", gpu);
  const QuantizedView q = arguments.quantized(codes, described);
  const Output values = arguments.output("out", out, dequantize_spec(q, arguments.dtype(dtype)));
  arguments.run([&](const Context& context) { dequantize(context, q, values.view); });
  return values.array;
}

nb::tuple py_squared_error(handle x, handle codes, handle described, handle gpu) {
  Arguments arguments("squared_error", gpu);
  const TensorView input = arguments.input("x", x);
  const QuantizedView q = arguments.quantized(codes, described);
  const SquaredError sums =
      arguments.run([&](const Context& context) { return squared_error(context, input, q); });
  return nb::make_tuple(sums.signal, sums.noise);
}

template <class Options>
nb::tuple run_scaled(const Arguments& arguments, const TensorView& x, const Options& options,
                     handle out, QuantizedSpec (*spec_of)(const TensorSpec&, const Options&),
                     void (*op)(const Context&, const TensorView&, const Options&,
                                const MutableQuantizedView&)) {
  return arguments.run_scaled(
      spec_of(x.spec(), options), out,
      [&](const Context& context, const auto& view) { op(context, x, options, view); });
}

nb::tuple py_dynamic_quant(handle x, handle format, handle mode, handle symmetric,
                           handle smooth_scales, handle group_index, handle dst_type_max,
                           handle out, handle gpu) {
  Arguments arguments("dynamic_quant", gpu);
  const TensorView input = arguments.input("x", x);
  const DynamicQuantOptions options{
      .format = arguments.format(format),
      .mode = arguments.choice("mode", mode, parse_quant_mode),
      .symmetric = arguments.flag("symmetric", symmetric),
      .smooth_scales = arguments.optional_input("smooth_scales", smooth_scales),
      .group_index = arguments.optional_input("group_index", group_index),
      .dst_type_max = arguments.single("dst_type_max", dst_type_max)};
  return run_scaled(arguments, input, options, out, dynamic_quant_spec, dynamic_quant);
}

nb::tuple py_block_quant(handle x, handle format, handle block, handle scale_dtype,
                         handle dst_type_max, handle max_scale, handle symmetric, handle search,
                         handle out, handle gpu) {
  Arguments arguments("block_quant", gpu);
  const TensorView input = arguments.input("x", x);
  const Dims extents = arguments.dims("block", block);
  if (extents.rank() != 1 && extents.rank() != 2) {
    arguments.fail(std::string("block must be (rows, columns), not ") + nb::repr(block).c_str());
  }
  const BlockQuantOptions options{.format = arguments.format(format),
                                  .block_rows = extents.rank() == 2 ? extents[0] : 1,
                                  .block_columns = extents.back(),
                                  .scale_dtype = arguments.dtype(scale_dtype, "scale_dtype"),
                                  .dst_type_max = arguments.single("dst_type_max", dst_type_max),
                                  .max_scale = arguments.single("max_scale", max_scale),
                                  .symmetric = arguments.flag("symmetric", symmetric),
                                  .search = arguments.flag("search", search)};
  return run_scaled(arguments, input, options, out, block_quant_spec, block_quant);
}

nb::tuple py_mx_quant(handle x, handle format, handle axis, handle block_size, handle scale_rule,
                      handle rounding, handle dst_type_max, handle min_amax, handle bfloat16_amax,
                      handle out, handle gpu) {
  Arguments arguments("mx_quant", gpu);
  const TensorView input = arguments.input("x", x);
  const MxQuantOptions options{
      .format = arguments.format(format),
      .axis = arguments.small_integer("axis", axis),
      .block_size = arguments.integer("block_size", block_size),
      .scale_rule = arguments.choice("scale_rule", scale_rule, parse_mx_scale_rule),
      .rounding = arguments.rounding(rounding, format),
      .dst_type_max = arguments.single("dst_type_max", dst_type_max),
      .min_amax = arguments.single("min_amax", min_amax),
      .bfloat16_amax = arguments.flag("bfloat16_amax", bfloat16_amax)};
  return run_scaled(arguments, input, options, out, mx_quant_spec, mx_quant);
}

nb::tuple py_nvfp4_quant(handle x, handle global_scale, handle search, handle out) {
  Arguments arguments("nvfp4_quant");
  const TensorView input = arguments.input("x", x);
  Nvfp4QuantOptions options{.search = arguments.flag("search", search)};
  if (!global_scale.is_none())
    options.global_scale = arguments.single("global_scale", global_scale);
  return run_scaled(arguments, input, options, out, nvfp4_quant_spec, nvfp4_quant);
}

float py_nvfp4_global_scale(handle amax) {
  return nvfp4_global_scale(Arguments("nvfp4_global_scale").single("amax", amax));
}

/// `group_list` is None for the one-group form.
nb::tuple py_quant_max(handle x, handle scale, handle group_list, handle format, handle rounding,
                       handle out_codes, handle out_amax, handle gpu) {
  Arguments arguments(group_list.is_none() ? "quant_max" : "grouped_quant_max", gpu);
  const TensorView input = arguments.input("x", x);
  const TensorView scales = arguments.input("scale", scale);
  const auto groups = arguments.optional_input("group_list", group_list);
  const QuantMaxOptions options{arguments.format(format), arguments.rounding(rounding, format)};
  const QuantMaxSpec spec = groups ? grouped_quant_max_spec(input.spec(), groups->spec(), options)
                                   : quant_max_spec(input.spec(), options);
  const Output codes = arguments.output("out codes", out_codes, spec.codes, options.format);
  const Output amax = arguments.output("out amax", out_amax, spec.amax);
  arguments.run([&](const Context& context) {
    if (!groups) return quant_max(context, input, scales, options, codes.view, amax.view);
    grouped_quant_max(context, input, scales, *groups, options, codes.view, amax.view);
  });
  return nb::make_tuple(codes.array, amax.array);
}

ScaleShift scale_shift(Arguments& arguments, handle scale, handle offset) {
  return {arguments.input("scale", scale), arguments.optional_input("offset", offset)};
}

nb::object py_scale_cast(handle x, handle format, handle scale, handle offset, handle axis,
                         handle divide, handle out, handle gpu) {
  Arguments arguments("scale_cast", gpu);
  const TensorView input = arguments.input("x", x);
  const ScaleShift shift = scale_shift(arguments, scale, offset);
  const ScaleCastOptions options{arguments.format(format), arguments.small_integer("axis", axis),
                                 arguments.flag("divide", divide)};
  const Output codes =
      arguments.output("out", out, scale_cast_spec(input.spec(), options.format), options.format);
  arguments.run(
      [&](const Context& context) { scale_cast(context, input, shift, options, codes.view); });
  return codes.array;
}

nb::object py_grouped_scale_cast(handle x, handle format_name, handle scale, handle group_index,
                                 handle offset, handle out, handle gpu) {
  Arguments arguments("grouped_scale_cast", gpu);
  const TensorView input = arguments.input("x", x);
  const Format format = arguments.format(format_name);
  const ScaleShift shift = scale_shift(arguments, scale, offset);
  const TensorView groups = arguments.input("group_index", group_index);
  const Output codes =
      arguments.output("out", out, grouped_scale_cast_spec(input.spec(), format), format);
  arguments.run([&](const Context& context) {
    grouped_scale_cast(context, input, shift, groups, format, codes.view);
  });
  return codes.array;
}

nb::object py_scale_decode(handle codes, handle format_name, handle scale, handle offset,
                           handle dtype, handle out, handle gpu) {
  Arguments arguments("scale_decode", gpu);
  const Format format = arguments.format(format_name);
  const TensorView input = arguments.codes("codes", codes, format);
  const ScaleShift shift = scale_shift(arguments, scale, offset);
  const Output values =
      arguments.output("out", out, scale_decode_spec(input.spec(), format, arguments.dtype(dtype)));
  arguments.run(
      [&](const Context& context) { scale_decode(context, input, format, shift, values.view); });
  return values.array;
}

DType epilogue_dtype(const Arguments& arguments, handle value) {
  using enum DType;
  for (const DType dtype : {Float32, Float16, BFloat16, Int32, Int8}) {
    if (value.equal(numpy_dtype(dtype))) return dtype;
  }
  arguments.fail_type("dtype", "float32, float16, bfloat16, int32 or int8", nb::str(value));
}

nb::object py_matmul_epilogue(handle product, handle scale, handle pertoken_scale, handle bias,
                              handle offset, handle dtype, handle out, handle gpu) {
  Arguments arguments("matmul_epilogue", gpu);
  const TensorView input = arguments.input("product", product);
  const MatmulEpilogue epilogue{
      arguments.input("scale", scale), arguments.optional_input("pertoken_scale", pertoken_scale),
      arguments.optional_input("bias", bias), arguments.optional_input("offset", offset)};
  const Output result = arguments.output(
      "out", out, matmul_epilogue_spec(input.spec(), epilogue_dtype(arguments, dtype)));
  arguments.run(
      [&](const Context& context) { matmul_epilogue(context, input, epilogue, result.view); });
  return result.array;
}

/// `histogram` is (data_min, data_max, cumsum) or None. `search` is (start, end, step).
nb::tuple py_ifmr(handle data, handle histogram, handle min_percentile, handle max_percentile,
                  handle search, handle with_offset, handle bits, handle ascend_epsilon,
                  handle out_scale, handle out_offset, handle gpu) {
  Arguments arguments("ifmr", gpu);
  const TensorView input = arguments.input("data", data);
  IfmrOptions options{.min_percentile = arguments.number("min_percentile", min_percentile),
                      .max_percentile = arguments.number("max_percentile", max_percentile),
                      .search_start = arguments.single("search_start", search[0]),
                      .search_end = arguments.single("search_end", search[1]),
                      .search_step = arguments.single("search_step", search[2]),
                      .with_offset = arguments.flag("with_offset", with_offset),
                      .bits = arguments.small_integer("bits", bits),
                      .ascend_epsilon = arguments.flag("ascend_epsilon", ascend_epsilon)};
  if (!histogram.is_none()) {
    options.histogram = {arguments.single("data_min", histogram[0]),
                         arguments.single("data_max", histogram[1]),
                         arguments.input("cumsum", histogram[2])};
  }
  const Output scale = arguments.output("out scale", out_scale, ifmr_spec());
  const Output offset = arguments.output("out offset", out_offset, ifmr_spec());
  arguments.run(
      [&](const Context& context) { ifmr(context, input, options, scale.view, offset.view); });
  return nb::make_tuple(scale.array, offset.array);
}

/// Each of `height` and `width` is an integer, or None to keep that of `x`.
PoolSize pool_size(const Arguments& arguments, const Dims& x, handle height, handle width,
                   const char* name = "output_size") {
  const auto extent = [&](handle value, int from_end) -> int64_t {
    if (!value.is_none()) return arguments.integer(name, value);
    return x.rank() >= from_end ? x[x.rank() - from_end] : 0;
  };
  return {extent(height, 2), extent(width, 1)};
}

nb::object py_pool(handle x, handle height, handle width, handle out, handle gpu) {
  Arguments arguments("adaptive_avg_pool2d", gpu);
  const TensorView input = arguments.input("x", x);
  const PoolSize size = pool_size(arguments, input.shape, height, width);
  const Output pooled = arguments.output("out", out, adaptive_avg_pool2d_spec(input.spec(), size));
  arguments.run(
      [&](const Context& context) { adaptive_avg_pool2d(context, input, size, pooled.view); });
  return pooled.array;
}

std::string listed(const Dims& shape) { return nb::repr(nb::list(to_tuple(shape))).c_str(); }

nb::object py_pool_backward(handle grad_output, handle height, handle width, handle out,
                            handle gpu) {
  Arguments arguments("adaptive_avg_pool2d_backward", gpu);
  const TensorView gradient = arguments.input("grad_output", grad_output);
  const PoolSize size = pool_size(arguments, gradient.shape, height, width, "input_size");
  const TensorSpec spec = adaptive_avg_pool2d_backward_spec(gradient.spec(), size);
  const Output grad_input = arguments.output("out", out, spec);
  // The core takes the size from its output, so it cannot see that `out` has another.
  if (grad_input.view.shape != spec.shape) {
    arguments.fail("out must have shape " + listed(spec.shape) + ", not " +
                   listed(grad_input.view.shape));
  }
  arguments.run([&](const Context& context) {
    adaptive_avg_pool2d_backward(context, gradient, grad_input.view);
  });
  return grad_input.array;
}

nb::object py_pool_quantized(handle codes, handle described, handle height, handle width,
                             handle out, handle gpu) {
  Arguments arguments("adaptive_avg_pool2d", gpu);
  const QuantizedView q = arguments.quantized(codes, described);
  const PoolSize size = pool_size(arguments, q.codes.shape, height, width);
  const Output pooled = arguments.output("out.codes", out, adaptive_avg_pool2d_spec(q, size));
  arguments.run(
      [&](const Context& context) { adaptive_avg_pool2d(context, q, size, pooled.view); });
  return pooled.array;
}

/// From (weight, carried, factor, format).
GptqPanel gptq_panel(Arguments& arguments, handle panel) {
  return {arguments.input("weight", panel[0]), arguments.input("carried", panel[1]),
          arguments.input("factor", panel[2]), arguments.format(panel[3])};
}

nb::object py_gptq_search(handle described, handle candidates, handle zero_points) {
  Arguments arguments("gptq_search");
  const GptqPanel panel = gptq_panel(arguments, described);
  const TensorView scales = arguments.input("candidates", candidates);
  const auto zeros = arguments.optional_input("zero_points", zero_points);
  const Output losses = arguments.output("losses", nb::none(), gptq_search_spec(scales.spec()));
  arguments.run(
      [&](const Context& context) { gptq_search(context, panel, scales, losses.view, zeros); });
  return losses.array;
}

nb::object py_gptq_sweep(handle described, handle scale, handle zero_points) {
  Arguments arguments("gptq_sweep");
  const GptqPanel panel = gptq_panel(arguments, described);
  const TensorView scales = arguments.input("scale", scale);
  const auto zeros = arguments.optional_input("zero_points", zero_points);
  const Output codes = arguments.output("codes", nb::none(), gptq_sweep_spec(panel.weight.spec()));
  arguments.run(
      [&](const Context& context) { gptq_sweep(context, panel, scales, codes.view, zeros); });
  return codes.array;
}

}  // namespace

void bind_operators(nb::module_& module) {
  bind(module, "cast", py_cast);
  bind(module, "decode", py_decode);
  bind(module, "quantize", py_quantize);
  bind(module, "empty_codes", py_empty_codes);
  bind(module, "validate", py_validate);
  bind(module, "geometry", py_geometry);
  bind(module, "dequantize", py_dequantize);
  bind(module, "squared_error", py_squared_error);
  bind(module, "dynamic_quant", py_dynamic_quant);
  bind(module, "block_quant", py_block_quant);
  bind(module, "mx_quant", py_mx_quant);
  bind(module, "nvfp4_quant", py_nvfp4_quant);
  bind(module, "nvfp4_global_scale", py_nvfp4_global_scale);
  bind(module, "quant_max", py_quant_max);
  bind(module, "scale_cast", py_scale_cast);
  bind(module, "grouped_scale_cast", py_grouped_scale_cast);
  bind(module, "scale_decode", py_scale_decode);
  bind(module, "matmul_epilogue", py_matmul_epilogue);
  bind(module, "gptq_search", py_gptq_search);
  bind(module, "gptq_sweep", py_gptq_sweep);
  bind(module, "ifmr", py_ifmr);
  bind(module, "pool", py_pool);
  bind(module, "pool_backward", py_pool_backward);
  bind(module, "pool_quantized", py_pool_quantized);
}

}  // namespace lowcast::python
