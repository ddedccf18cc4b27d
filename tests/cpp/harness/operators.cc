#include "harness/operators.h"

#include <algorithm>
#include <array>
#include <sstream>
#include <utility>

#include "harness/closeness.h"
#include "harness/data.h"
#include "harness/fused.h"
#include "harness/products.h"

namespace lowcast::test {
namespace {

template <class... Parts>
std::string words(const Parts&... parts) {
  std::ostringstream text;
  ((text << parts << ' '), ...);
  return text.str().substr(0, text.str().size() - 1);
}

std::string words_for(Format format, std::optional<Rounding> rounding) {
  return words(name(format), rounding ? name(*rounding) : "default rounding");
}

std::string words_for(const Scales& scales) {
  const auto& [scheme, axis, block] = scales.granularity;
  return words(name(scales.format), name(scheme), "axis", axis, "block", block);
}

std::vector<Array> followed_by(std::vector<Array> inputs, const Scales& scales) {
  inputs.push_back(scales.scale);
  if (scales.zero_point) inputs.push_back(*scales.zero_point);
  if (scales.global_scale) inputs.push_back(*scales.global_scale);
  return inputs;
}

/// `scales`, with the tensors that `followed_by` listed for it.
Quantization placed(const Scales& scales, Inputs tensors) {
  Quantization quantization{scales.format, tensors[0], {}, scales.granularity};
  if (scales.zero_point) quantization.zero_point = tensors[1];
  if (scales.global_scale) quantization.global_scale = tensors.back();
  return quantization;
}

std::vector<Array> panel_inputs(const Panel& panel, const Array& scale,
                                const std::optional<Array>& zero_points) {
  std::vector<Array> inputs{panel.weight, panel.carried, panel.factor, scale};
  if (zero_points) inputs.push_back(*zero_points);
  return inputs;
}

std::optional<TensorView> panel_zero_points(Inputs in) {
  return in.size() > 4 ? std::optional(in[4]) : std::nullopt;
}

std::vector<Array> followed_by(std::vector<Array> inputs, const Shift& shift) {
  inputs.push_back(shift.scale);
  if (shift.offset) inputs.push_back(*shift.offset);
  return inputs;
}

ScaleShift placed_shift(Inputs tensors) {
  return tensors.size() > 1 ? ScaleShift{tensors[0], tensors[1]} : ScaleShift{tensors[0]};
}

Dims scale_shape(const Dims& shape, const Granularity& granularity) {
  if (granularity.scheme == QScheme::PerTensorAffine) return {1};
  if (granularity.scheme == QScheme::PerChannelAffine) {
    return {shape[(granularity.axis + shape.rank()) % shape.rank()]};
  }
  Dims counts = shape;
  const int missing = shape.rank() - granularity.block.rank();
  for (int axis = missing; axis < shape.rank(); ++axis) {
    counts[axis] = (shape[axis] - 1) / granularity.block[axis - missing] + 1;
  }
  return counts;
}

}  // namespace

Quantization Scales::view() const {
  Quantization quantization{format, scale.view(), {}, granularity};
  if (zero_point) quantization.zero_point = zero_point->view();
  if (global_scale) quantization.global_scale = global_scale->view();
  return quantization;
}

Scales scales_for(Format format, const Dims& shape, const Granularity& granularity) {
  const FormatInfo info = format_info(format);
  const Dims counts = scale_shape(shape, granularity);
  // Data with a deviation of 1 then spans the format, and its outliers saturate.
  const double typical = 4 / std::min(info.max, 1e6);
  Scales scales{format, uniform(DType::Float32, counts, typical / 2, typical * 2), {}, granularity};
  if (info.name.find("int") != std::string_view::npos) {
    scales.zero_point = whole_numbers(DType::Int32, counts, info.min, info.max);
  }
  return scales;
}

Operation cast_of(const Array& x, const CastOptions& options) {
  return {"cast",
          words(words_for(options.format, options.rounding), "saturate", options.saturate),
          {x},
          {cast_spec(x.spec(), options)},
          [=](const Context& context, Inputs in, Outputs out) {
            cast(context, in[0], options, out[0]);
          }};
}

Operation decode_of(const Array& codes, Format format, DType dtype) {
  return {"decode",
          words(name(format), "to", name(dtype)),
          {codes},
          {decode_spec(codes.spec(), format, dtype)},
          [=](const Context& context, Inputs in, Outputs out) {
            decode(context, in[0], format, out[0]);
          }};
}

Operation quantize_of(const Array& x, const Scales& scales) {
  return {"quantize",
          words_for(scales),
          followed_by({x}, scales),
          {quantize_spec(x.spec(), scales.format)},
          [=](const Context& context, Inputs in, Outputs out) {
            quantize(context, in[0], placed(scales, in.subspan(1)), out[0]);
          }};
}

Operation dequantize_of(const Array& codes, const Scales& scales, DType dtype) {
  return {"dequantize",
          words(words_for(scales), "to", name(dtype)),
          followed_by({codes}, scales),
          {dequantize_spec({codes.view(), scales.view()}, dtype)},
          [=](const Context& context, Inputs in, Outputs out) {
            dequantize(context, {in[0], placed(scales, in.subspan(1))}, out[0]);
          }};
}

Operation squared_error_of(const Array& x, const Array& codes, const Scales& scales) {
  return {"squared_error",
          words_for(scales),
          followed_by({x, codes}, scales),
          {{DType::Float64, {2}}},
          [=](const Context& context, Inputs in, Outputs out) {
            const QuantizedView q{in[1], placed(scales, in.subspan(2))};
            if (context.cuda) return squared_error(context, in[0], q, out[0]);
            const auto [signal, noise] = squared_error(context, in[0], q);
            const std::array sums{signal, noise};
            copy_elements({sums.data(), DType::Float64, {2}}, out[0]);
          },
          close_sums};
}

Operation dynamic_quant_of(const Array& x, const DynamicQuantOptions& options,
                           const std::optional<Array>& smooth_scales,
                           const std::optional<Array>& group_index) {
  const auto with_tensors = [options](Inputs in) {
    DynamicQuantOptions complete = options;
    if (in.size() > 1) complete.smooth_scales = in[1];
    if (in.size() > 2) complete.group_index = in[2];
    return complete;
  };
  std::vector<Array> inputs{x};
  if (smooth_scales) inputs.push_back(*smooth_scales);
  if (group_index) inputs.push_back(*group_index);
  std::vector<TensorView> views;
  views.reserve(inputs.size());
  for (const Array& input : inputs) views.push_back(input.view());

  const QuantizedSpec spec = dynamic_quant_spec(x.spec(), with_tensors(views));
  std::vector<TensorSpec> outputs{spec.codes, spec.scale};
  if (spec.zero_point) outputs.push_back(*spec.zero_point);
  return {"dynamic_quant",
          words(name(options.format), name(options.mode), "symmetric", options.symmetric,
                "dst_type_max", options.dst_type_max),
          std::move(inputs), outputs, [=](const Context& context, Inputs in, Outputs out) {
            MutableQuantizedView result{out[0], out[1]};
            if (out.size() > 2) result.zero_point = out[2];
            dynamic_quant(context, in[0], with_tensors(in), result);
          }};
}

Operation quant_max_of(const Array& x, const Array& scale, const QuantMaxOptions& options) {
  const auto [codes, amax] = quant_max_spec(x.spec(), options);
  return {"quant_max",
          words_for(options.format, options.rounding),
          {x, scale},
          {codes, amax},
          [=](const Context& context, Inputs in, Outputs out) {
            quant_max(context, in[0], in[1], options, out[0], out[1]);
          }};
}

Operation grouped_quant_max_of(const Array& x, const Array& scale, const Array& group_list,
                               const QuantMaxOptions& options) {
  const auto [codes, amax] = grouped_quant_max_spec(x.spec(), group_list.spec(), options);
  return {"grouped_quant_max",
          words_for(options.format, options.rounding),
          {x, scale, group_list},
          {codes, amax},
          [=](const Context& context, Inputs in, Outputs out) {
            grouped_quant_max(context, in[0], in[1], in[2], options, out[0], out[1]);
          }};
}

Operation ifmr_of(const Array& data, const IfmrOptions& options,
                  const std::optional<Array>& cumsum) {
  std::vector<Array> inputs{data};
  if (cumsum) inputs.push_back(*cumsum);
  return {"ifmr",
          words("bits", options.bits, "offset", options.with_offset, "percentiles",
                options.min_percentile, options.max_percentile, "step", options.search_step),
          std::move(inputs),
          {ifmr_spec(), ifmr_spec()},
          [=](const Context& context, Inputs in, Outputs out) {
            IfmrOptions complete = options;
            if (complete.histogram) complete.histogram->cumsum = in[1];
            ifmr(context, in[0], complete, out[0], out[1]);
          },
          [=](const Operation& operation, const Results& actual, const Results& reference) {
            return close_loss(operation.inputs[0], options.bits, actual, reference);
          }};
}

Operation pool_of(const Array& x, PoolSize size) {
  return {"adaptive_avg_pool2d",
          words("to", size.height, size.width),
          {x},
          {adaptive_avg_pool2d_spec(x.spec(), size)},
          [=](const Context& context, Inputs in, Outputs out) {
            adaptive_avg_pool2d(context, in[0], size, out[0]);
          },
          close_means};
}

Operation pool_of(const Array& codes, const Scales& scales, PoolSize size) {
  return {"adaptive_avg_pool2d",
          words(words_for(scales), "to", size.height, size.width),
          followed_by({codes}, scales),
          {adaptive_avg_pool2d_spec({codes.view(), scales.view()}, size)},
          [=](const Context& context, Inputs in, Outputs out) {
            adaptive_avg_pool2d(context, {in[0], placed(scales, in.subspan(1))}, size, out[0]);
          }};
}

Operation pool_backward_of(const Array& grad_output, PoolSize input_size) {
  const auto overlaps = [&](int from_end, int64_t input) {
    const Dims& shape = grad_output.shape();
    return shape.rank() < from_end || input < 1 ? 0 : shape[shape.rank() - from_end] / input + 2;
  };
  const int64_t windows = overlaps(2, input_size.height) * overlaps(1, input_size.width);
  return {"adaptive_avg_pool2d_backward",
          words("from", input_size.height, input_size.width),
          {grad_output},
          {adaptive_avg_pool2d_backward_spec(grad_output.spec(), input_size)},
          [](const Context& context, Inputs in, Outputs out) {
            adaptive_avg_pool2d_backward(context, in[0], out[0]);
          },
          [windows](const Operation& self, const Results& actual, const Results& reference) {
            return close_shares(self, actual, reference, windows);
          }};
}

Operation block_quant_of(const Array& x, const BlockQuantOptions& options) {
  const QuantizedSpec spec = block_quant_spec(x.spec(), options);
  std::vector<TensorSpec> outputs{spec.codes, spec.scale};
  if (spec.zero_point) outputs.push_back(*spec.zero_point);
  return {
      "block_quant",
      words(name(options.format), "block", options.block_rows, options.block_columns, "scales",
            name(options.scale_dtype), "symmetric", options.symmetric, "search", options.search),
      {x},
      outputs,
      [=](const Context& context, Inputs in, Outputs out) {
        MutableQuantizedView result{out[0], out[1]};
        if (out.size() > 2) result.zero_point = out[2];
        block_quant(context, in[0], options, result);
      }};
}

Operation mx_quant_of(const Array& x, const MxQuantOptions& options) {
  const QuantizedSpec spec = mx_quant_spec(x.spec(), options);
  return {"mx_quant",
          words(words_for(options.format, options.rounding), "axis", options.axis, "block",
                options.block_size, name(options.scale_rule)),
          {x},
          {spec.codes, spec.scale},
          [=](const Context& context, Inputs in, Outputs out) {
            mx_quant(context, in[0], options, {out[0], out[1]});
          }};
}

Operation nvfp4_quant_of(const Array& x, const Nvfp4QuantOptions& options) {
  const QuantizedSpec spec = nvfp4_quant_spec(x.spec(), options);
  return {"nvfp4_quant",
          words("global_scale", options.global_scale.value_or(0), "search", options.search),
          {x},
          {spec.codes, spec.scale, spec.global_scale.value_or(TensorSpec{})},
          [=](const Context& context, Inputs in, Outputs out) {
            nvfp4_quant(context, in[0], options, {out[0], out[1], {}, out[2]});
          }};
}

Operation scale_cast_of(const Array& x, const Shift& shift, const ScaleCastOptions& options) {
  return {"scale_cast",
          words(name(options.format), "axis", options.axis, "divide", options.divide),
          followed_by({x}, shift),
          {scale_cast_spec(x.spec(), options.format)},
          [=](const Context& context, Inputs in, Outputs out) {
            scale_cast(context, in[0], placed_shift(in.subspan(1)), options, out[0]);
          }};
}

Operation grouped_scale_cast_of(const Array& x, const Shift& shift, const Array& group_index,
                                Format format) {
  return {"grouped_scale_cast",
          words(name(format)),
          followed_by({x, group_index}, shift),
          {grouped_scale_cast_spec(x.spec(), format)},
          [=](const Context& context, Inputs in, Outputs out) {
            grouped_scale_cast(context, in[0], placed_shift(in.subspan(2)), in[1], format, out[0]);
          }};
}

Operation scale_decode_of(const Array& codes, Format format, const Shift& shift, DType dtype) {
  return {"scale_decode",
          words(name(format), "to", name(dtype)),
          followed_by({codes}, shift),
          {scale_decode_spec(codes.spec(), format, dtype)},
          [=](const Context& context, Inputs in, Outputs out) {
            scale_decode(context, in[0], format, placed_shift(in.subspan(1)), out[0]);
          }};
}

Operation epilogue_of(const Array& product, const Epilogue& epilogue, DType dtype) {
  std::vector<Array> inputs{product, epilogue.scale};
  for (const auto& given : {epilogue.pertoken_scale, epilogue.bias, epilogue.offset}) {
    if (given) inputs.push_back(*given);
  }
  return {"matmul_epilogue",
          words("to", name(dtype)),
          std::move(inputs),
          {matmul_epilogue_spec(product.spec(), dtype)},
          [=](const Context& context, Inputs in, Outputs out) {
            MatmulEpilogue views{in[1]};
            size_t next = 2;
            if (epilogue.pertoken_scale) views.pertoken_scale = in[next++];
            if (epilogue.bias) views.bias = in[next++];
            if (epilogue.offset) views.offset = in[next++];
            matmul_epilogue(context, in[0], views, out[0]);
          }};
}

Panel panel_for(const Array& weight, Format format) {
  const int64_t columns = weight.shape()[0];
  Array factor = uniform(DType::Float32, {columns, columns}, -0.1, 0.1);
  for (int64_t j = 0; j < columns; ++j) factor.set(j * columns + j, 1 + factor[j]);
  return {weight, bell(DType::Float32, weight.shape(), 0.1, /*seed=*/5), factor, format};
}

Operation gptq_search_of(const Panel& panel, const Array& candidates,
                         const std::optional<Array>& zero_points) {
  return {"gptq_search",
          words(name(panel.format)),
          panel_inputs(panel, candidates, zero_points),
          {gptq_search_spec(candidates.spec())},
          [format = panel.format](const Context& context, Inputs in, Outputs out) {
            gptq_search(context, {in[0], in[1], in[2], format}, in[3], out[0],
                        panel_zero_points(in));
          }};
}

Operation gptq_sweep_of(const Panel& panel, const Array& scale,
                        const std::optional<Array>& zero_points) {
  return {"gptq_sweep",
          words(name(panel.format)),
          panel_inputs(panel, scale, zero_points),
          {gptq_sweep_spec(panel.weight.spec())},
          [format = panel.format](const Context& context, Inputs in, Outputs out) {
            gptq_sweep(context, {in[0], in[1], in[2], format}, in[3], out[0],
                       panel_zero_points(in));
          }};
}

std::vector<Operation> one_of_each(const Array& x) {
  const Dims shape{48, x.shape().back()};
  const Array weight = x.dtype() == DType::Float32 ? x.resized(shape) : bell(DType::Float32, shape);
  std::vector<Operation> operations = one_of_each_for_a_gpu(x);
  std::ranges::move(products_of(x), std::back_inserter(operations));
  std::ranges::move(fused_of(x), std::back_inserter(operations));
  operations.push_back(gptq_search_of(panel_for(weight, Format::Int4),
                                      uniform(DType::Float32, {2, shape[1]}, 0.1, 0.5),
                                      whole_numbers(DType::Float32, {2, shape[1]}, -8, 7)));
  operations.push_back(nvfp4_quant_of(x));
  operations.push_back(
      block_quant_of(x, {.format = Format::Int4, .block_columns = 32, .symmetric = false}));
  operations.push_back(gptq_sweep_of(panel_for(weight, Format::Float8E4M3FN),
                                     uniform(DType::Float32, shape, 0.01, 0.5)));
  return operations;
}

std::vector<Operation> one_of_each_for_a_gpu(const Array& x) {
  const Dims& shape = x.shape();
  const Array codes = random_codes(Format::Int8, {4099}).resized(shape).in(x.spec().layout);
  const Scales channels = scales_for(Format::Int8, shape, Granularity::per_channel(1));
  const Scales blocks = scales_for(Format::Float8E4M3FN, shape, Granularity::per_block({2, 32}));
  Scales two_levels = scales_for(Format::Int8, shape, Granularity::per_block({16}));
  two_levels.scale = whole_numbers(DType::Float8E4M3, two_levels.scale.shape(), 1, 0x7E);
  two_levels.global_scale = floats({0.3});
  const Array smooth = uniform(DType::Float32, {2, shape.back()}, 0.5, 2);
  const auto images = static_cast<double>(shape[0]);
  const auto rows = static_cast<double>(shape[0] * shape[1] * shape[2]);
  const Shift shift{uniform(DType::Float32, {shape.back()}, -40, 40), floats({0.5})};
  const Array matrix = x.resized({x.size() / shape.back(), shape.back()});
  return {
      cast_of(x, {.format = Format::Float4E2M1FN, .rounding = Rounding::Floor}),
      decode_of(random_codes(Format::Float8E8M0FNU, {4099}).resized(shape), Format::Float8E8M0FNU),
      quantize_of(x, channels),
      quantize_of(x, blocks),
      dequantize_of(codes, channels, DType::Float16),
      dequantize_of(codes, two_levels),
      squared_error_of(x, codes, channels),
      dynamic_quant_of(x, {}),
      dynamic_quant_of(x, {.format = Format::Int4}, smooth, int32s({1, rows})),
      dynamic_quant_of(x, {.mode = QuantMode::PerChannel, .symmetric = false}),
      dynamic_quant_of(x, {.format = Format::HiFloat8, .mode = QuantMode::PerTensor}),
      quant_max_of(x, floats({33.3})),
      grouped_quant_max_of(x, floats({0.7, 1e38}), int32s({1, images}), {Format::Float8E5M2}),
      ifmr_of(x, {.search_step = 0.1F}),
      pool_of(x, {3, 5}),
      pool_of(codes, channels, {1, 1}),
      pool_backward_of(x.resized({shape[0], shape[1], 3, 5}), {shape[2], shape[3]}),
      block_quant_of(x, {.block_rows = 2, .block_columns = 32, .scale_dtype = DType::BFloat16}),
      mx_quant_of(x, {.format = Format::Float4E2M1FN, .scale_rule = MxScaleRule::Ceil}),
      scale_cast_of(x, shift),
      grouped_scale_cast_of(matrix, {smooth}, int32s({1, rows}), Format::Float8E5M2),
      scale_decode_of(codes, Format::Int8, shift, DType::BFloat16),
      epilogue_of(random_bits(DType::Int32, {4099}).resized(shape), {floats({1e-44})}),
  };
}

}  // namespace lowcast::test
