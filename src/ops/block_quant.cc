// block_quant and mx_quant: a scale from each block's greatest magnitude.
#include "lowcast/block_quant.h"

#include <cmath>
#include <limits>

#include "lowcast/mx_quant.h"
#include "ops/blocks.h"
#include "ops/layout.h"
#include "ops/mx_rule.h"

namespace lowcast {
namespace {

constexpr Check kBlock("block_quant");
constexpr Check kMx("mx_quant");
constexpr float kGreatestFloat = std::numeric_limits<float>::max();

QuantizedSpec spec_of(const Check& check, const TensorSpec& x, const FormatRow& format,
                      const Dims& block, DType scale_dtype) {
  check.float_input("x", x.dtype);
  return {format.format,
          Granularity::per_block(block),
          check.codes_for(format, x.shape, Layout::RowMajor),
          {scale_dtype, block_counts(x.shape, block)}};
}

/// The product of the extents of the axes from `begin` up to `end`.
int64_t extent_of(const Dims& shape, int begin, int end) {
  return Dims(std::span(shape.begin() + begin, shape.begin() + end)).product();
}

template <class Rule>
void run(const Check& check, const Context& context, const TensorView& x, BlockedMatrices shape,
         const Rule& rule, const Encoding& encoding, const MutableQuantizedView& out) {
  const Call call(
      check, context, {{"x", x}}, {},
      {{"out.codes", out.codes}, {"out.scale", out.scale}, {"out.zero_point", out.zero_point}});
  if (x.size() == 0) return;

  shape.block_rows = std::min(shape.block_rows, shape.rows);
  shape.block_columns = std::min(shape.block_columns, shape.columns);
  bool by_columns = encodes_by_columns(x, *encoding.format);
  // A search adds its errors row by row, and another order could choose another scale.
  if constexpr (std::is_same_v<Rule, RangeRule>) by_columns = by_columns && rule.trials == 1;
  const Layout layout = by_columns ? kColumnMajor : Layout::RowMajor;
  if (by_columns) shape = {1, shape.columns, shape.rows, shape.block_columns, shape.block_rows};
  const DenseInput input(call, x, layout);
  const DenseOutput codes(call, out.codes, layout);
  const DenseOutput scale(call, out.scale, layout);
  const DenseOutput zero_point(call, out.zero_point, layout);
  call.run(BlockScaledTask<Rule>{input.source(), shape, rule, encoding, codes.sink().data,
                                 scale.sink(), zero_point.sink()});
  codes.commit();
  scale.commit();
  zero_point.commit();
}

/// The greatest scale that stays finite when it is rounded to `dtype` and multiplied by `limit`.
/// A float16 scale overflows far sooner, and then shows as Inf.
float greatest_scale(float limit, DType dtype) {
  float scale = std::min(kGreatestFloat / limit, kGreatestFloat);
  if (!is_finite(scale * limit)) scale = std::nextafter(scale, 0.0F);
  return dtype == DType::BFloat16 ? float_from(bits_of(scale) & 0xFFFF0000) : scale;
}

float least_scale(DType dtype) {
  if (dtype == DType::Float32) return std::numeric_limits<float>::denorm_min();
  return (dtype == DType::Float16 ? kFloat16 : kBFloat16).finite_value(1);
}

QuotientRule quotient_rule(const FormatRow& format, const BlockQuantOptions& options) {
  const float limit = options.symmetric ? kBlock.limit(format, options.dst_type_max)
                                        : static_cast<float>(format.max - format.min);
  return {limit, std::min(options.max_scale, greatest_scale(limit, options.scale_dtype)),
          options.scale_dtype, least_scale(options.scale_dtype)};
}

RangeRule range_rule(const FormatRow& format, const BlockQuantOptions& options) {
  RangeRule rule{quotient_rule(format, options), static_cast<float>(format.min),
                 static_cast<float>(format.max), options.symmetric,
                 options.search ? RangeRule::kSearchTrials : 1};
  // A narrowed range reaches the least code, whose value must be finite too.
  if (options.symmetric) {
    rule.quotient.max_scale =
        std::min(options.max_scale, greatest_scale(-rule.least_code, options.scale_dtype));
  }
  return rule;
}

bool needs_ranges(const BlockQuantOptions& options) { return !options.symmetric || options.search; }

void check_ceil_variants(const MxQuantOptions& options) {
  for (const auto& [name, value] :
       {std::pair{"dst_type_max", options.dst_type_max}, {"min_amax", options.min_amax}}) {
    if (!(value >= 0 && is_finite(value))) {
      kMx.fail(name, " must be finite and not negative, not ", value);
    }
  }
  if (options.scale_rule != MxScaleRule::Ceil &&
      (options.dst_type_max != 0 || options.min_amax != 0 || options.bfloat16_amax)) {
    kMx.fail("dst_type_max, min_amax and bfloat16_amax need the scale_rule ceil, not ",
             options.scale_rule);
  }
}

PowerRule power_rule(const FormatRow& format, const MxQuantOptions& options, DType input) {
  if (options.scale_rule != MxScaleRule::Ceil) {
    // A quarter of a binade carries a significand of 1.75 into the exponent.
    return {.carry = options.scale_rule == MxScaleRule::Even ? (kFractionMask + 1) / 4 : 0,
            .bias = std::ilogb(format.max)};
  }
  const float limit =
      options.dst_type_max != 0 ? options.dst_type_max : static_cast<float>(format.max);
  return {.least_amax_bits = bits_of(options.min_amax) & kMagnitudeMask,
          .rounds_amax = options.bfloat16_amax && input == DType::Float16 ? 1U : 0U,
          .amax_mask = options.bfloat16_amax ? 0xFFFF0000 : ~0U,
          .factor = std::min(1 / limit, kGreatestFloat),
          .carry = kFractionMask};
}

/// The same rule, but for the blocks in which it would round an element up to 2^128.
PowerRule kept_finite(PowerRule rule, const FormatRow& format, Rounding rounding) {
  // What stands for 2^128 under the greatest scale. A lesser scale has finer steps there.
  const double overflow = std::ldexp(1.0, 255 - static_cast<int>(rule.code(kInfBits - 1)));
  if (overflow > format.max) return rule;
  const Minifloat& codec = format.minifloat;
  const double below = codec.finite_value(
      codec.encode(static_cast<float>(overflow), Rounding::Rint, /*saturate=*/true) - 1);
  const auto bits_for = [&](double value) {
    return bits_of(static_cast<float>(value / overflow * 0x1p128));
  };
  rule.overflowing_bits =
      rounding == Rounding::Floor ? bits_for(below) + 1 : bits_for((below + overflow) / 2);
  rule.headroom = std::ilogb(format.max);
  return rule;
}

}  // namespace

QuantizedSpec block_quant_spec(const TensorSpec& x, const BlockQuantOptions& options) {
  kBlock.rank("x", x.shape, 2, kMaxRank);
  const FormatRow& format = kBlock.format(options.format);
  if (options.block_rows < 1 || options.block_columns < 1) {
    kBlock.fail("block must have positive extents, not ",
                Dims{options.block_rows, options.block_columns});
  }
  kBlock.float_output("scale_dtype", options.scale_dtype);
  if (!(options.max_scale > 0)) kBlock.fail("max_scale must be positive, not ", options.max_scale);
  kBlock.limit(format, options.dst_type_max);
  if (needs_ranges(options) && format.family != Family::Integer) {
    kBlock.fail(options.search ? "a search needs" : "zero points need", " int8 or int4, not ",
                format.name);
  }

  Dims block = Dims::filled(x.shape.rank() - 2, 1);
  block.push_back(options.block_rows);
  block.push_back(options.block_columns);
  QuantizedSpec spec = spec_of(kBlock, x, format, block, DType::Float32);
  if (!options.symmetric) spec.zero_point = {DType::Int32, spec.scale.shape};
  return spec;
}

void block_quant(const Context& context, const TensorView& x, const BlockQuantOptions& options,
                 const MutableQuantizedView& out) {
  const cpu::DefaultFloatMode float_mode;
  kBlock.outputs(out, block_quant_spec(x.spec(), options));
  const FormatRow& format = row_of(options.format);
  const int rows_axis = x.rank() - 2;
  const BlockedMatrices shape{extent_of(x.shape, 0, rows_axis), x.shape[rows_axis], x.shape.back(),
                              options.block_rows, options.block_columns};
  const auto encoding = Encoding::sat(format, format.default_rounding());
  if (!needs_ranges(options)) {
    return run(kBlock, context, x, shape, quotient_rule(format, options), encoding, out);
  }
  if (context.cuda) {
    kBlock.fail("zero points and a search need the host, but the context is a GPU's");
  }
  run(kBlock, context, x, shape, range_rule(format, options), encoding, out);
}

PowerRule mx_rule(const MxQuantOptions& options, DType input) {
  const FormatRow& format = row_of(options.format);
  return kept_finite(power_rule(format, options, input), format,
                     kMx.rounding(format, options.rounding));
}

QuantizedSpec mx_quant_spec(const TensorSpec& x, const MxQuantOptions& options) {
  kMx.rank("x", x.shape, 1, kMaxRank);
  const FormatRow& format = kMx.format(options.format);
  kMx.rounding(format, options.rounding);
  if (options.block_size < 1) kMx.fail("block_size must be positive, not ", options.block_size);
  if (options.scale_rule > MxScaleRule::Even) {
    kMx.fail("there is no scale_rule number ", static_cast<int>(options.scale_rule));
  }
  check_ceil_variants(options);

  Dims block = Dims::filled(x.shape.rank(), 1);
  block[resolve_axis(kMx, x.shape, options.axis)] = options.block_size;
  return spec_of(kMx, x, format, block, DType::Float8E8M0);
}

void mx_quant(const Context& context, const TensorView& x, const MxQuantOptions& options,
              const MutableQuantizedView& out) {
  const cpu::DefaultFloatMode float_mode;
  kMx.outputs(out, mx_quant_spec(x.spec(), options));
  const FormatRow& format = row_of(options.format);
  const int axis = resolve_axis(kMx, x.shape, options.axis);
  const int64_t outer = extent_of(x.shape, 0, axis);
  const int64_t inner = extent_of(x.shape, axis + 1, x.rank());
  const BlockedMatrices shape =
      inner == 1 ? BlockedMatrices{1, outer, x.shape[axis], 1, options.block_size}
                 : BlockedMatrices{outer, x.shape[axis], inner, options.block_size, 1};
  const Rounding rounding = kMx.rounding(format, options.rounding);
  run(kMx, context, x, shape, mx_rule(options, x.dtype), Encoding::sat(format, rounding), out);
}

}  // namespace lowcast
