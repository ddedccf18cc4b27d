#include "lowcast/linear.h"

#include <algorithm>
#include <cfloat>
#include <vector>

#include "lowcast/block_quant.h"
#include "lowcast/dynamic_quant.h"
#include "ops/cumulative.h"
#include "ops/float_parameters.h"
#include "ops/packed_header.h"
#include "ops/products.h"

namespace lowcast {
namespace {

constexpr Check kLinear("linear");
constexpr Check kGrouped("grouped_linear");

/// x is rounded and multiplied this many tokens at a time, so that scratch memory has a bound.
int64_t batch_size(int64_t columns) {
  constexpr int64_t kUnit = 96;
  constexpr int64_t kElements = int64_t{1} << 22;
  return kUnit * std::clamp<int64_t>(kElements / (kUnit * std::max<int64_t>(columns, 1)), 1, 12);
}

TensorSpec result_spec(const Check& check, const TensorSpec& x, const PackedView& weight) {
  const bool is_codes = x.dtype == DType::Int8;
  if (!is_codes) check.float_input("x", x.dtype);
  return {is_codes ? DType::Float32 : result_dtype(x.dtype),
          product_shape(check, x.shape, weight.shape())};
}

void check_operands(const Check& check, const TensorView& x, const PackedView& weight,
                    const LinearOptions& options, const MutableTensorView& out) {
  TensorSpec spec = result_spec(check, x.spec(), weight);
  if (options.activations > Activations::Int8Blocks) {
    check.fail("there is no mode number ", static_cast<int>(options.activations));
  }
  if (const auto& scale = options.token_scale) {
    check.dtype("an x that has a token_scale", x.dtype, {DType::Int8});
    if (options.activations != Activations::Int8) {
      check.fail("token_scale is for the activations int8, not ", options.activations);
    }
    check.float_input("token_scale", scale->dtype);
    check.shape("token_scale", scale->shape);
    if (scale->size() != token_count(x.shape)) {
      check.fail("token_scale must have a value for each of x's ", token_count(x.shape),
                 " rows, but its shape is ", scale->shape);
    }
    check.float_output("out", out.dtype);
    spec.dtype = out.dtype;
  } else {
    check.float_input("an x that has no token_scale", x.dtype);
  }
  check.output("out", out, spec);
}

/// Turns the float x of a batch's task into codes.
class Rounder {
 public:
  Rounder(const Context& context, const Call& call, Activations mode, int64_t tokens,
          int64_t columns)
      : context_(context),
        has_blocks_(mode == Activations::Int8Blocks),
        codes_(call.scratch(), tokens * columns),
        scales_(call.scratch(), tokens * (has_blocks_ ? ceil_div(columns, kActivationBlock) : 1)) {}

  void round(LinearTask& task) const {
    const Dims shape{task.tokens, task.layout.columns};
    const TensorView x(task.x.data, task.x.dtype, shape);
    const MutableTensorView codes(codes_.data(), DType::Int8, shape);
    task.x = {reinterpret_cast<const std::byte*>(codes_.data()), DType::Int8};
    (has_blocks_ ? task.block_scale : task.token_scale) = Source::of(scales_.data());
    if (!has_blocks_) {
      return dynamic_quant(context_, x, {}, {codes, {scales_.data(), DType::Float32, {shape[0]}}});
    }
    block_quant(context_, x, {.format = Format::Int8, .block_columns = kActivationBlock},
                {codes, {scales_.data(), DType::Float32, {shape[0], task.blocks()}}});
    // Only a denormal scale is coarse enough to give -128, whose sign kernels could not flip.
    int denormals = 0;
    for (int64_t i = 0, count = shape[0] * task.blocks(); i < count; ++i) {
      denormals |= static_cast<int>(bits_of(scales_[i]) - 1 < bits_of(FLT_MIN) - 1);
    }
    if (denormals != 0) std::replace(codes_.data(), codes_.data() + x.size(), -128, -127);
  }

 private:
  const Context& context_;
  bool has_blocks_;
  cpu::Scratch<int8_t> codes_;
  cpu::Scratch<float> scales_;
};

/// `ends` has one for each weight.
void multiply(const Context& context, const Call& call, const TensorView& x,
              std::span<const PackedView> weights, std::span<const int64_t> ends,
              const LinearOptions& options, const MutableTensorView& out) {
  if (out.size() == 0) return;
  const PackedLayout layout(header_of(weights[0]).shape);
  const int64_t tokens = ends.back();
  const int64_t batch = std::min(tokens, batch_size(layout.columns));
  const DenseInput input(call, x);
  const FloatParameters token_scale(call, options.token_scale, tokens);
  const FloatParameters biases(call, options.bias, std::ssize(weights) * layout.rows);
  const DenseOutput output(call, out);
  std::optional<Rounder> rounder;
  if (options.activations != Activations::Float && !options.token_scale && layout.columns > 0) {
    rounder.emplace(context, call, options.activations, batch, layout.columns);
  }

  std::pmr::vector<WeightGroup> groups(call.scratch());
  groups.reserve(std::min(std::ssize(weights), batch));
  cpu::Span{0, tokens}.for_each_tile(batch, [&](cpu::Span some) {
    groups.clear();
    for (int64_t at = some.begin; at < some.end; at = some.begin + groups.back().end) {
      const int64_t i = std::upper_bound(ends.begin(), ends.end(), at) - ends.begin();
      groups.push_back({std::min(ends[i], some.end) - some.begin, bytes_of(weights[i]),
                        header_of(weights[i]).global_scale,
                        options.bias ? biases.source() + i * layout.rows : Source{}});
    }
    LinearTask task{
        .x = input.source() + some.begin * layout.columns,
        .tokens = some.size(),
        .token_scale = options.token_scale ? token_scale.source() + some.begin : Source{},
        .block_scale = {},
        .layout = layout,
        .groups = groups,
        .out = output.sink() + some.begin * layout.rows};
    if (rounder) rounder->round(task);
    call.run(task);
  });
  output.commit();
}

}  // namespace

TensorSpec linear_spec(const TensorSpec& x, const PackedView& weight) {
  return result_spec(kLinear, x, weight);
}

void linear(const Context& context, const TensorView& x, const PackedView& weight,
            const LinearOptions& options, const MutableTensorView& out) {
  const PackedLayout layout(header_of(weight).shape);
  check_operands(kLinear, x, weight, options, out);
  check_bias(kLinear, options.bias, {layout.rows});
  check_on_host(kLinear, context);
  const Call call(kLinear, context, {{"x", x}, {"weight", view_of(weight, layout)}},
                  {{"bias", options.bias}, {"token_scale", options.token_scale}}, {{"out", out}});
  const int64_t end = token_count(x.shape);
  multiply(context, call, x, {&weight, 1}, {&end, 1}, options, out);
}

TensorSpec grouped_linear_spec(const TensorSpec& x, std::span<const PackedView> weights) {
  if (weights.empty()) kGrouped.fail("weights must not be empty");
  return result_spec(kGrouped, x, weights[0]);
}

void grouped_linear(const Context& context, const TensorView& x,
                    std::span<const PackedView> weights, const TensorView& group_index,
                    const LinearOptions& options, const MutableTensorView& out) {
  if (check_cumulative(kGrouped, "group_index", group_index.spec()) != std::ssize(weights)) {
    kGrouped.fail("group_index must have an end for each of the ", weights.size(),
                  " weights, but its shape is ", group_index.shape);
  }
  const PackedLayout layout(header_of(weights[0]).shape);
  check_operands(kGrouped, x, weights[0], options, out);
  check_bias(kGrouped, options.bias, {std::ssize(weights), layout.rows});
  check_on_host(kGrouped, context);
  const Call call(kGrouped, context, {{"x", x}, {"group_index", group_index}},
                  {{"bias", options.bias}, {"token_scale", options.token_scale}}, {{"out", out}});
  for (size_t i = 0; i < weights.size(); ++i) {
    if (header_of(weights[i]).shape != layout) {
      kGrouped.fail("the weights must be alike in shape, format and kind of scales, but weight ", i,
                    ", ", weights[i].format(), " ", weights[i].shape(), ", differs from the first");
    }
    kGrouped.memory({{"a weight", view_of(weights[i], layout)}}, {{"out", out}});
  }
  const GroupEnds ends(kGrouped, call, "group_index", group_index, token_count(x.shape),
                       layout.columns);
  multiply(context, call, x, weights, ends.values(), options, out);
}

}  // namespace lowcast
