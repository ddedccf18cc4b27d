#include "random_call.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <deque>
#include <initializer_list>

#include "harness/fused.h"
#include "harness/harness.h"
#include "harness/products.h"

namespace lowcast::test {
namespace {

constexpr int64_t kMostElements = 20000;

/// Each choice takes a byte, so a small change of the bytes is a small change of the call.
class Choices {
 public:
  Choices(std::span<const uint8_t> bytes, bool for_a_gpu) : bytes_(bytes), for_a_gpu_(for_a_gpu) {}

  bool for_a_gpu() const { return for_a_gpu_; }

  int64_t below(int64_t count) { return (next_ < bytes_.size() ? bytes_[next_++] : 0) % count; }
  bool flip() { return below(2) == 1; }

  template <class Values>
  auto one_of(const Values& values) {
    return std::data(values)[below(std::ssize(values))];
  }
  template <class T>
  T among(std::initializer_list<T> values) {
    return one_of(values);
  }

  /// Mostly small, or near a power of two.
  int64_t extent() {
    if (flip()) return 1 + below(160);
    const int64_t power = int64_t{1} << below(13);
    return std::max<int64_t>(power + among({0, 0, 0, -2, -1, 1, 2}), 0);
  }

  Dims shape(int least_rank, int greatest_rank) {
    Dims shape = Dims::filled(least_rank + below(greatest_rank - least_rank + 1), 1);
    int64_t room = kMostElements;
    for (int axis = shape.rank() - 1; axis >= 0; --axis) {
      shape[axis] = std::min(extent(), room);
      room /= std::max<int64_t>(shape[axis], 1);
    }
    return shape;
  }

  Array values(const Dims& shape) {
    const DType dtype = one_of(kInputTypes);
    const auto seed = static_cast<uint64_t>(below(256));
    const double spread = flip() ? 1 : std::ldexp(1, static_cast<int>(below(256)) - 140);
    Array x = below(8) == 1 ? random_bits(dtype, shape, seed) : bell(dtype, shape, spread, seed);
    for (int64_t left = x.size() > 0 ? below(4) : 0; left > 0; --left) {
      const int64_t position = x.size() - 1 - extent() * 37 % x.size();
      x.set(position, one_of(special_values(dtype)));
    }
    return laid_out(x);
  }

  Array laid_out(const Array& x) {
    return x.shape().rank() >= 3 && flip() ? x.in(Layout::ChannelsLast) : x;
  }

  Format format() { return one_of(encodable_formats()); }
  Format float8() { return among({Format::Float8E4M3FN, Format::Float8E5M2, Format::HiFloat8}); }
  Format dynamic_format() { return flip() ? float8() : among({Format::Int8, Format::Int4}); }
  Rounding rounding(Format format) { return one_of(format_info(format).roundings); }

  Scales scales(Format format, const Dims& shape) {
    Granularity granularity;
    if (flip()) granularity = Granularity::per_channel(static_cast<int>(below(shape.rank())));
    if (flip()) {
      Dims block = Dims::filled(shape.rank(), 1);
      for (int axis = 0; axis < block.rank(); ++axis) block[axis] = block_length();
      granularity = Granularity::per_block(block);
    }
    Scales scales = scales_for(format, shape, granularity);
    if (below(4) == 1) {
      if (flip()) scales.scale = whole_numbers(DType::Float8E4M3, scales.scale.shape(), 1, 0x7E);
      scales.global_scale = floats({among({0.3, 0x1p-9})});
    }
    return scales;
  }

  int64_t block_length() {
    return flip() ? among({1, 16, 32, 128}) : std::max<int64_t>(extent(), 1);
  }

  Array factors(const Dims& shape) { return uniform(one_of(kOutputTypes), shape, 0.01, 50); }

  Shift shift(const Dims& shape) {
    Shift shift{factors(shape)};
    if (flip()) shift.offset = uniform(DType::Float32, shape, -9, 9);
    return shift;
  }

  /// Cumulative, with empty groups now and then.
  Array group_ends(int64_t rows) {
    std::vector<double> ends(1 + below(5), static_cast<double>(rows));
    for (size_t i = 1; i < ends.size(); ++i) ends[i] = static_cast<double>(rows * below(9) >> 3);
    std::sort(ends.begin(), ends.end());
    return int32s(ends);
  }

  Placement placement() {
    using enum Placement::Strides;
    return {"as the bytes chose", among({Placement::Edge::Start, Placement::Edge::End}),
            among({Placement::Shift::None, Placement::Shift::Byte, Placement::Shift::Element}),
            among({Dense, Dense, Dense, Gapped, PaddedRows, Reversed, Transposed})};
  }

 private:
  std::span<const uint8_t> bytes_;
  bool for_a_gpu_;
  size_t next_ = 0;
};

Operation any_cast(Choices& choose) {
  const Format format = choose.format();
  const CastOptions options{format, choose.rounding(format), choose.flip()};
  return cast_of(choose.values(choose.shape(1, 4)), options);
}

Operation any_decode(Choices& choose) {
  const Format format = choose.one_of(formats());
  const DType dtype = choose.one_of(kOutputTypes);
  return decode_of(choose.laid_out(random_codes(format, choose.shape(1, 4))), format, dtype);
}

Operation any_use_of_scales(Choices& choose) {
  const Format format = choose.format();
  const Array x = choose.values(choose.shape(1, 4));
  const Scales scales = choose.scales(format, x.shape());
  if (choose.flip()) return quantize_of(x, scales);
  const Array codes = choose.laid_out(random_codes(format, x.shape()));
  if (choose.flip()) return squared_error_of(x, codes, scales);
  return dequantize_of(codes, scales, choose.one_of(kOutputTypes));
}

Operation any_dynamic_quant(Choices& choose) {
  using enum QuantMode;
  const DynamicQuantOptions options{choose.dynamic_format(),
                                    choose.among({PerToken, PerChannel, PerTensor}), choose.flip()};
  const Array x = choose.values(choose.shape(2, 4));
  if (choose.flip()) return dynamic_quant_of(x, options);
  const int64_t columns = x.shape().back();
  if (options.mode == PerChannel) {
    return dynamic_quant_of(x, options, choose.factors({x.shape()[x.shape().rank() - 2]}));
  }
  if (choose.flip()) return dynamic_quant_of(x, options, choose.factors({columns}));
  const Array ends = choose.group_ends(x.size() / std::max<int64_t>(columns, 1));
  return dynamic_quant_of(x, options, choose.factors({ends.size(), columns}), ends);
}

Operation any_quant_max(Choices& choose) {
  const Format format = choose.float8();
  const QuantMaxOptions options{format, choose.rounding(format)};
  const Array x = choose.values(choose.shape(1, 4));
  if (choose.flip()) return quant_max_of(x, choose.factors({1}), options);
  const Array ends = choose.group_ends(x.shape()[0]);
  return grouped_quant_max_of(x, choose.factors({ends.size()}), ends, options);
}

Operation any_block_quant(Choices& choose) {
  BlockQuantOptions options{choose.dynamic_format(), choose.block_length(), choose.block_length(),
                            choose.one_of(kOutputTypes)};
  if (!choose.for_a_gpu() && (options.format == Format::Int8 || options.format == Format::Int4)) {
    options.symmetric = choose.flip();
    options.search = choose.below(4) == 1;
  }
  return block_quant_of(choose.values(choose.shape(2, 3)), options);
}

Operation any_nvfp4_quant(Choices& choose) {
  Nvfp4QuantOptions options{.search = choose.flip()};
  if (choose.flip()) {
    options.global_scale =
        std::ldexp(choose.among({1.0F, 1.3F}), static_cast<int>(choose.below(234)) - 117);
  }
  return nvfp4_quant_of(choose.values(choose.shape(1, 3)), options);
}

Operation any_mx_quant(Choices& choose) {
  using enum Format;
  using enum MxScaleRule;
  const Format format = choose.among({Float8E4M3FN, Float8E5M2, Float4E2M1FN, Float4E1M2FN});
  const Array x = choose.values(choose.shape(1, 4));
  return mx_quant_of(x, {format, -1 - static_cast<int>(choose.below(x.shape().rank())),
                         choose.among({16, 32, 32, 64, 96, 1024}),
                         choose.among({Floor, Ceil, Even}), choose.rounding(format)});
}

Operation any_scale_cast(Choices& choose) {
  const Format format = choose.dynamic_format();
  const Array x = choose.values(choose.shape(2, 3));
  const auto axis = static_cast<int>(choose.below(x.shape().rank()));
  if (choose.flip()) {
    const Shift shift = choose.shift({choose.flip() ? 1 : x.shape()[axis]});
    return scale_cast_of(x, shift, {format, axis, choose.flip()});
  }
  if (choose.flip()) {
    const Shift shift = choose.shift({x.shape().back()});
    const DType dtype = choose.one_of(kOutputTypes);
    return scale_decode_of(random_codes(format, x.shape()), format, shift, dtype);
  }
  const Array ends = choose.group_ends(x.shape()[0]);
  return grouped_scale_cast_of(x, {choose.factors({ends.size(), x.shape()[1]})}, ends, format);
}

Operation any_epilogue(Choices& choose) {
  const Dims shape = choose.shape(2, 2);
  Epilogue epilogue{choose.factors({choose.flip() ? 1 : shape[1]})};
  if (choose.flip()) epilogue.pertoken_scale = choose.factors({shape[0]});
  if (choose.flip()) {
    epilogue.bias =
        choose.flip() ? choose.factors({shape[1]}) : random_bits(DType::Int32, {shape[1]});
  }
  const DType dtype = choose.flip() ? choose.one_of(kOutputTypes) : DType::Int8;
  return epilogue_of(random_bits(DType::Int32, shape), epilogue, dtype);
}

Operation any_product(Choices& choose) {
  using enum Activations;
  constexpr int64_t kMostProducts = 10 * kMostElements;
  const int64_t tokens = choose.flip() ? 1 : choose.below(28);
  const int64_t columns = std::max<int64_t>(choose.extent(), 1);
  const int64_t rows =
      std::clamp<int64_t>(choose.extent(), 1, kMostProducts / (tokens + 2) / columns);
  if (choose.below(8) == 1) {
    return int_mm_of(random_bits(DType::Int8, {tokens, columns}),
                     random_bits(DType::Int8, {columns, rows}));
  }
  if (choose.below(8) == 1) {
    return half_linear_of(choose.values({tokens, columns}),
                          bell(choose.one_of(kHalfTypes), {rows, columns}));
  }
  WeightKind kind = choose.one_of(weight_kinds());
  if (choose.flip()) kind.granularity = Granularity::per_block({1, choose.block_length()});
  const int64_t even = columns + (format_info(kind.format).bits == 4 ? columns % 2 : 0);
  const Weight weight = weight_for(kind, rows, even);
  if (choose.below(8) == 1) return repack_of(weight);
  if (choose.below(8) == 1) {
    return linear_of_codes(random_bits(DType::Int8, {tokens, even}), choose.factors({tokens}),
                           weight);
  }
  const Array x = choose.values({tokens, even});
  const Activations mode = choose.among({Float, Int8, Int8Blocks});
  if (choose.flip()) return linear_of(x, weight, mode, choose.factors({rows}));
  const Array ends = choose.group_ends(tokens);
  return grouped_linear_of(x, std::vector(ends.size(), weight), ends, mode);
}

/// A tensor that lives as long as `kept` does, or now and then none.
std::optional<TensorView> maybe(Choices& choose, std::deque<Array>& kept, const Array& array) {
  if (choose.flip()) return std::nullopt;
  return kept.emplace_back(array).view();
}

RowQuantOptions any_row_quantizer(Choices& choose, std::deque<Array>& kept, int64_t rows,
                                  int64_t columns) {
  using enum RowQuantMode;
  RowQuantOptions quant{choose.dynamic_format(), choose.among({PerToken, Static, Mx}),
                        choose.flip()};
  quant.group_index = maybe(choose, kept, choose.group_ends(rows));
  const auto factors = [&] {
    if (quant.group_index && choose.flip()) {
      return choose.factors({quant.group_index->size(), columns});
    }
    return choose.factors({choose.flip() ? 1 : columns});
  };
  quant.smooth_scales = maybe(choose, kept, factors());
  if (quant.mode == Static) {
    quant.scale = kept.emplace_back(factors()).view();
    quant.offset = maybe(choose, kept, factors());
    quant.divide = choose.flip();
  } else if (quant.mode == Mx) {
    quant.format = choose.among({Format::Float8E4M3FN, Format::Float4E2M1FN});
    quant.scale_rule = choose.among({MxScaleRule::Floor, MxScaleRule::Ceil, MxScaleRule::Even});
    quant.rounding = choose.rounding(quant.format);
  }
  return quant;
}

Operation any_fused(Choices& choose) {
  const Dims shape = choose.shape(2, 2);
  const int64_t rows = shape[0];
  const int64_t columns = shape[1];
  std::deque<Array> kept;
  std::optional<RowQuantOptions> quant;
  if (choose.below(4) > 0) quant = any_row_quantizer(choose, kept, rows, columns);
  if (choose.flip()) {
    const Array x = choose.values(shape);
    return rms_norm_of(x,
                       {maybe(choose, kept, choose.factors({columns})),
                        maybe(choose, kept, choose.factors({columns})),
                        maybe(choose, kept, bell(x.dtype(), shape)), choose.among({1e-6F, 0.0F})},
                       quant);
  }
  const SwigluOptions options{choose.among({Gate::Left, Gate::Right, Gate::Even}),
                              choose.among({1.0F, 1.702F}), choose.among({INFINITY, 0.7F}),
                              choose.among({0.0F, 1.0F})};
  const Dims pairs{rows, 2 * columns};
  if (!quant || choose.below(4) > 0) return swiglu_of(choose.values(pairs), options, quant);
  return swiglu_of(random_bits(DType::Int32, pairs), options, quant,
                   {maybe(choose, kept, random_bits(DType::Int32, {pairs[1]})),
                    uniform(DType::Float32, {pairs[1]}, 0, 1e-9).view(),
                    maybe(choose, kept, choose.factors({rows}))});
}

Operation any_ifmr(Choices& choose) {
  const IfmrOptions options{.min_percentile = choose.among({0.999999, 0.9, 1.0}),
                            .max_percentile = choose.among({0.999999, 0.6, 1.0}),
                            .search_step = choose.among({0.1F, 0.03F}),
                            .with_offset = choose.flip(),
                            .bits = 2 + static_cast<int>(choose.below(15))};
  return ifmr_of(choose.values(choose.shape(1, 2)), options);
}

Operation any_pooling(Choices& choose) {
  const Dims shape = choose.shape(3, 4);
  const int64_t height = shape[shape.rank() - 2];
  const int64_t width = shape.back();
  const PoolSize size{1 + choose.below(height + 2), 1 + choose.below(width + 2)};
  if (choose.flip()) return pool_of(choose.values(shape), size);
  if (choose.flip()) return pool_backward_of(choose.values(shape), size);
  const Format format = choose.among({Format::Int8, Format::UInt8});
  const Granularity granularity =
      choose.flip() ? Granularity::per_tensor() : Granularity::per_channel(shape.rank() - 3);
  return pool_of(choose.laid_out(random_codes(format, shape)),
                 scales_for(format, shape, granularity), size);
}

constexpr std::array kOperators{
    any_cast,        any_decode,      any_use_of_scales, any_dynamic_quant, any_quant_max,
    any_block_quant, any_mx_quant,    any_scale_cast,    any_epilogue,      any_ifmr,
    any_pooling,     any_nvfp4_quant, any_product,       any_fused};
/// So many at the end run on the host alone.
constexpr size_t kHostOperators = 3;

}  // namespace

std::optional<RandomCall> random_call(std::span<const uint8_t> bytes, bool for_a_gpu) {
  Choices choose(bytes, for_a_gpu);
  const auto any_operation = choose.one_of(
      std::span(kOperators).first(kOperators.size() - (for_a_gpu ? kHostOperators : 0)));
  const Placement placement = choose.placement();
  try {
    return RandomCall{any_operation(choose), placement};
  } catch (const Error&) {
    return std::nullopt;
  }
}

std::optional<Verdict> check_call(std::span<const uint8_t> bytes) {
  const std::optional<RandomCall> call = random_call(bytes);
  if (!call) return std::nullopt;
  const auto& [operation, placement] = *call;
  try {
    run(operation, kReference);
  } catch (const Error& error) {
    return refuses(operation, error.what());
  }
  return agrees(operation, {placement});
}

}  // namespace lowcast::test
