// Every operator against the reference, in shapes that reach each kernel and each of its paths.
#include <algorithm>
#include <array>
#include <cmath>
#include <random>

#include "gpu.h"
#include "random_call.h"

namespace lowcast::test {
namespace {

using enum DType;

constexpr std::array kDynamicFormats{Format::Int8, Format::Int4, Format::Float8E4M3FN,
                                     Format::Float8E5M2, Format::HiFloat8};
constexpr std::array kFloat8Formats{Format::Float8E4M3FN, Format::Float8E5M2, Format::HiFloat8};
constexpr std::array kMxFormats{Format::Float8E4M3FN, Format::Float8E5M2, Format::Float4E2M1FN,
                                Format::Float4E1M2FN};

/// The next of the values each time, so that a sweep meets them all without multiplying.
template <class Values>
auto in_turn(const Values& values) {
  return [values, next = size_t{0}]() mutable { return values[next++ % values.size()]; };
}

/// With --quick, one in so many of a sweep's operations is run.
void expect_agreement(const Operation& operation) {
  static int count = 0;
  if (is_quick() && ++count % 7 != 0) return;
  EXPECT_TRUE(every_gpu_agrees(operation));
}

/// Rows of each magnitude that the type has; then a row for each special value, among ordinary ones
/// and by itself.
Array hard_rows(DType dtype, int64_t columns) {
  const std::vector<double> specials = special_values(dtype);
  const std::array exponents{-140, -126, -100, -70, -58, -20, 0, 12, 57, 70, 122};
  Array x = bell(dtype, {std::ssize(exponents) + 2 * std::ssize(specials), columns});
  int64_t first = 0;
  for (const int exponent : exponents) {
    for (int64_t i = first; i < first + columns; ++i) x.set(i, std::ldexp(x[i], exponent));
    first += columns;
  }
  for (const double special : specials) {
    x.set(first + first / columns * 37 % columns, special);
    for (int64_t i = 0; i < columns; ++i) x.set(first + columns + i, special);
    first += 2 * columns;
  }
  return x;
}

TEST(EveryOperator, InEachTypeAndLayout) {
  for (const DType dtype : kInputTypes) {
    for (const Dims& shape : {Dims{2, 8, 5, 128}, Dims{3, 5, 7, 38}}) {
      for (const Layout layout : {Layout::RowMajor, Layout::ChannelsLast}) {
        for (const Operation& operation : one_of_each_for_a_gpu(bell(dtype, shape).in(layout))) {
          expect_agreement(operation);
        }
      }
    }
  }
}

TEST(EveryOperator, AtAnyAddressAndWithAnyStrides) {
  for (const Placements& placements : {every_alignment(), every_striding()}) {
    for (const Placement& placement : placements) {
      for (const Operation& operation : one_of_each_for_a_gpu(bell(BFloat16, {9, 3, 2, 40}))) {
        EXPECT_TRUE(gpu_agrees(operation, {.placement = placement}));
      }
    }
  }
}

TEST(EveryOperator, OnRandomCalls) {
  const int calls = is_quick() ? 100 : 2000;
  std::mt19937 generator(2);  // NOLINT(bugprone-random-generator-seed): the same calls every time.
  int made = 0;
  for (int number = 0; number < calls; ++number) {
    std::array<uint8_t, 64> bytes;
    for (uint8_t& byte : bytes) byte = static_cast<uint8_t>(generator());
    const std::optional<RandomCall> call = random_call(bytes, /*for_a_gpu=*/true);
    if (!call) continue;
    Setting setting{.device = number % device_count(), .host_parameters = number % 3 == 0};
    if (number % 5 < 2) setting.placement = call->placement;
    try {
      run(call->operation, kReference);
    } catch (const Error& error) {
      setting.host_parameters = true;
      EXPECT_TRUE(throws([&] { run_on_gpu(call->operation, setting); }, error.what()));
      continue;
    }
    EXPECT_TRUE(gpu_agrees(call->operation, setting)) << "call " << number;
    ++made;
  }
  EXPECT_TRUE(made > calls / 2);
}

TEST(Cast, EveryHalfAndEveryTie) {
  if (is_quick()) return note_skipped("it is long");
  const Array halves = every_pattern(Float16);
  const Array ties = around_every_tie(Float32);
  const Array doubles = around_every_tie(Float64);
  for (const Format format : encodable_formats()) {
    for (const Rounding rounding : format_info(format).roundings) {
      EXPECT_TRUE(every_gpu_agrees(cast_of(ties, {format, rounding})));
      EXPECT_TRUE(every_gpu_agrees(cast_of(halves, {format, rounding, /*saturate=*/false})));
    }
    EXPECT_TRUE(gpu_agrees(cast_of(every_pattern(BFloat16), {format})));
    EXPECT_TRUE(gpu_agrees(cast_of(doubles, {format})));
  }
}

TEST(Decode, EveryCode) {
  for (const Format format : formats()) {
    const DType storage = format_info(format).storage;
    const Array codes = storage == Int32 ? random_bits(Int32, {999}) : every_pattern(storage);
    for (const DType dtype : kOutputTypes) {
      expect_agreement(decode_of(codes, format, dtype));
      expect_agreement(decode_of(codes.resized({8195}), format, dtype));
    }
  }
}

TEST(Quantize, AndBackAtEachGranularity) {
  auto dtype = in_turn(kOutputTypes);
  for (const Format format : encodable_formats()) {
    for (const Granularity& granularity :
         {Granularity::per_tensor(), Granularity::per_channel(0), Granularity::per_channel(1),
          Granularity::per_block({1, 32}), Granularity::per_block({4, 20}),
          Granularity::per_block({3, 1})}) {
      const Array x = hard_rows(dtype(), 96);
      Scales scales = scales_for(format, x.shape(), granularity);
      const Array codes = random_codes(format, x.shape());
      expect_agreement(quantize_of(x, scales));
      expect_agreement(dequantize_of(codes, scales, dtype()));
      expect_agreement(squared_error_of(bell(x.dtype(), x.shape()), codes, scales));

      // Scales of every magnitude, and zero points as ifmr gives them.
      const Dims counts = scales.scale.shape();
      scales.scale = whole_numbers(Float8E8M0, counts, 0, 254);
      if (scales.zero_point) scales.zero_point = whole_numbers(Float32, counts, 0, 7);
      expect_agreement(quantize_of(x, scales));
      expect_agreement(dequantize_of(codes, scales, x.dtype()));
    }
  }
}

TEST(Quantize, AndBackUnderAGlobalScale) {
  const Array x = hard_rows(BFloat16, 96);
  Scales scales = scales_for(Format::Float4E2M1FN, x.shape(), Granularity::per_block({16}));
  scales.global_scale = floats({0.3});
  for (const Array& scale :
       {scales.scale, whole_numbers(Float8E4M3, scales.scale.shape(), 1, 0x7E)}) {
    scales.scale = scale;
    expect_agreement(quantize_of(x, scales));
    expect_agreement(dequantize_of(random_codes(scales.format, x.shape()), scales));
  }
}

TEST(Quantize, DividesExactlyAtTies) {
  for (const Format format : kDynamicFormats) {
    const Scales scales = scales_for(format, {16, 768}, Granularity::per_channel(0));
    Array x({Float32, {16, 768}});
    for (int64_t i = 0; i < x.size(); ++i) {
      const int64_t half_steps = i % 768 / 3 - 128;
      const auto tie =
          static_cast<float>(scales.scale[i / 768] * static_cast<double>(half_steps) / 2);
      x.set(i, i % 3 == 0 ? tie : std::nextafter(tie, i % 3 == 1 ? 1e9F : -1e9F));
    }
    expect_agreement(quantize_of(x, scales));
  }
}

TEST(DynamicQuant, RowsOfEachLength) {
  auto dtype = in_turn(kOutputTypes);
  auto format = in_turn(kDynamicFormats);
  // Teams of a lane, of part of a warp, of warps and of a full block; then rows that none holds.
  for (const int64_t columns :
       {2, 8, 30, 32, 40, 128, 250, 1024, 1032, 1370, 3000, 4096, 32768, 32776, 70002}) {
    for (const bool symmetric : {true, false}) {
      const Array x = bell(dtype(), {std::max<int64_t>(9000 / columns, 2), columns});
      expect_agreement(dynamic_quant_of(x, {.format = format(), .symmetric = symmetric}));
    }
  }
}

TEST(DynamicQuant, EachModeOnHardValues) {
  using enum QuantMode;
  for (const DType dtype : kOutputTypes) {
    const Array x = hard_rows(dtype, 72);
    Array columns({dtype, {x.shape()[1], 40}});
    for (int64_t i = 0; i < columns.size(); ++i) {
      columns.set(i, x[i % 40 % x.shape()[0] * 72 + i / 40]);
    }
    for (const Format format : kDynamicFormats) {
      for (const bool symmetric : {true, false}) {
        expect_agreement(dynamic_quant_of(x, {format, PerToken, symmetric}));
        expect_agreement(dynamic_quant_of(columns, {format, PerChannel, symmetric}));
      }
    }
    for (const double special : special_values(dtype)) {
      Array large = bell(dtype, {33000});
      large.set(20000, special);
      expect_agreement(dynamic_quant_of(large, {Format::Int8, PerTensor, std::signbit(special)}));
    }
  }
}

TEST(DynamicQuant, Smoothed) {
  auto format = in_turn(kDynamicFormats);
  for (const DType dtype : kInputTypes) {
    for (const int64_t columns : {6, 64, 1370, 33000}) {
      const Array x = bell(BFloat16, {columns < 100 ? 150 : 3, columns});
      const auto rows = static_cast<double>(x.shape()[0]);
      const auto factors = [&](const Dims& shape) { return uniform(dtype, shape, -2, 3); };
      expect_agreement(dynamic_quant_of(x, {format()}, factors({columns})));
      expect_agreement(dynamic_quant_of(x, {.format = format(), .symmetric = false},
                                        factors({4, columns}), int32s({0, 2, 2, rows})));
      expect_agreement(
          dynamic_quant_of(x, {format(), QuantMode::PerChannel}, factors({x.shape()[0]})));
    }
  }
}

TEST(QuantMax, GroupsOfAnySize) {
  for (const Format format : kFloat8Formats) {
    for (const DType dtype : kOutputTypes) {
      expect_agreement(quant_max_of(bell(dtype, {3, 8195}), floats({90}), {format}));

      const Array x = hard_rows(dtype, 520);
      Array each_row({Int64, {x.shape()[0]}});
      for (int64_t i = 0; i < each_row.size(); ++i) each_row.set(i, static_cast<double>(i + 1));
      expect_agreement(
          grouped_quant_max_of(x, uniform(dtype, each_row.shape(), 1, 99), each_row, {format}));
    }
    for (const int64_t columns : {33, 64}) {
      expect_agreement(grouped_quant_max_of(bell(BFloat16, {400, columns}),
                                            floats({kInf, 3, 0, 1e38, 50, 7, 1}),
                                            int32s({0, 1, 1, 128, 390, 400, 400}), {format}));
    }
  }
}

TEST(BlockQuant, BlocksOfEachShape) {
  auto dtype = in_turn(kOutputTypes);
  auto format = in_turn(kDynamicFormats);
  for (const auto& [rows, columns] : {std::pair{1, 128},
                                      {128, 128},
                                      {1, 24},
                                      {1, 9},
                                      {3, 40},
                                      {32, 1},
                                      {100, 3},
                                      {2, 300},
                                      {140, 256},
                                      {200, 1000}}) {
    for (const Dims& shape : {Dims{2, 140, 264}, Dims{67, 138}}) {
      expect_agreement(block_quant_of(bell(dtype(), shape), {format(), rows, columns}));
    }
  }
  for (const DType input : kOutputTypes) {
    for (const DType scale : kOutputTypes) {
      expect_agreement(block_quant_of(hard_rows(input, 256), {format(), 1, 128, scale}));
    }
    expect_agreement(block_quant_of(hard_rows(input, 256), {.max_scale = 0.001F}));
  }
}

TEST(MxQuant, EachRuleAndAxis) {
  using enum MxScaleRule;
  auto dtype = in_turn(kInputTypes);
  for (const Format format : kMxFormats) {
    for (const MxScaleRule rule : {Floor, Ceil, Even}) {
      expect_agreement(mx_quant_of(hard_rows(dtype(), 288), {format, -1, 32, rule}));
      expect_agreement(mx_quant_of(hard_rows(dtype(), 72), {format, -1, 32, rule}));
      expect_agreement(mx_quant_of(hard_rows(dtype(), 128), {format, -1, 64, rule}));
      expect_agreement(mx_quant_of(hard_rows(dtype(), 40), {format, 0, 32, rule}));
      expect_agreement(mx_quant_of(bell(dtype(), {2, 70, 16}), {format, 1, 32, rule}));
    }
    for (const Rounding rounding : format_info(format).roundings) {
      expect_agreement(
          mx_quant_of(hard_rows(Float16, 64), {format, -1, 32, Ceil, rounding, 3, 0.01F, true}));
    }
  }
}

TEST(ScaleCast, WithAndWithoutOffsets) {
  auto dtype = in_turn(kInputTypes);
  for (const Format format : encodable_formats()) {
    for (const int axis : {0, 1}) {
      const Array x = hard_rows(dtype(), 48);
      Shift shift{uniform(dtype(), {x.shape()[axis]}, -40, 40)};
      shift.scale.set(1, 0);
      for (const double offsets : {0.0, 1e-6, 9.0}) {
        if (offsets > 0) shift.offset = uniform(Float32, {x.shape()[axis]}, -offsets, offsets);
        expect_agreement(scale_cast_of(x, shift, {format, axis, /*divide=*/false}));
        expect_agreement(scale_cast_of(x, shift, {format, axis, /*divide=*/true}));
      }
      if (axis == 1)
        expect_agreement(scale_decode_of(random_codes(format, x.shape()), format, shift));
    }
    for (const int64_t columns : {48, 50}) {
      const Array x = hard_rows(dtype(), columns);
      const Array ends = int32s({0, 9, 9, static_cast<double>(x.shape()[0])});
      const Array scales = uniform(dtype(), {4, columns}, -40, 40);
      expect_agreement(grouped_scale_cast_of(x, {scales}, ends, format));
      expect_agreement(grouped_scale_cast_of(x, {scales, Array(Int8, {1}, {-3})}, ends, format));
    }
  }
}

TEST(SquaredError, OfMoreStretchesThanBlocks) {
  if (is_quick()) return note_skipped("it is long");
  const Dims shape{1025 * 8192 + 6};
  EXPECT_TRUE(gpu_agrees(squared_error_of(bell(BFloat16, {4099}).resized(shape),
                                          random_codes(Format::Int8, {4091}).resized(shape),
                                          scales_for(Format::Int8, shape))));
}

TEST(Ifmr, WithEachOption) {
  for (const DType dtype : kInputTypes) {
    const Array x = bell(dtype, {20003});
    for (const double percentile : {1.0, 0.999, 0.51}) {
      expect_agreement(ifmr_of(x, {.min_percentile = percentile,
                                   .max_percentile = percentile,
                                   .search_step = 0.2F,
                                   .with_offset = percentile < 1}));
    }
    expect_agreement(ifmr_of(Array(dtype, {100}, {2.5}), {.bits = 4}));
    expect_agreement(ifmr_of(x, {.histogram = IfmrHistogram{-30, 30}, .search_step = 0.2F},
                             int32s({1, 40, 10000, 19990, 20003})));
    for (const double bad : {kInf, -kInf, kNaN, -kNaN}) {
      Array spoiled = bell(dtype, {100});
      spoiled.set(50, bad);
      EXPECT_TRUE(throws([&] { run_on_gpu(ifmr_of(spoiled)); }, "data must be finite"));
    }
  }
}

TEST(Pooling, WindowsOfEachSize) {
  auto dtype = in_turn(kOutputTypes);
  for (const auto& [shape, size] : {std::pair<Dims, PoolSize>{{2, 16, 7, 7}, {1, 1}},
                                    {{2, 3, 16, 32}, {4, 2}},
                                    {{1, 8, 96, 100}, {1, 1}},
                                    {{1, 2, 131, 127}, {2, 3}},
                                    {{3, 8, 5, 4}, {7, 9}},
                                    {{1, 1, 70000}, {1, 3}}}) {
    for (const Layout layout : {Layout::RowMajor, Layout::ChannelsLast}) {
      Array x = bell(dtype(), shape);
      x.set(3, kNaN);
      x.set(x.size() - 1, -kInf);
      const Operation forward = pool_of(x.in(layout), size);
      expect_agreement(forward);
      expect_agreement(pool_backward_of(bell(dtype(), forward.outputs[0].shape).in(layout),
                                        {shape[shape.rank() - 2], shape.back()}));
      for (const Format format : {Format::Int8, Format::UInt8}) {
        const Scales scales = scales_for(format, shape, Granularity::per_channel(-3));
        expect_agreement(pool_of(random_codes(format, shape).in(layout), scales, size));
      }
    }
  }
}

TEST(Epilogue, ClampsAnInt32ResultThatDoesNotFit) {
  const Array extremes = int32s({INT32_MAX, INT32_MIN});
  const Epilogue epilogue{.scale = floats({1}), .bias = extremes};
  EXPECT_TRUE(same_bytes(run_on_gpu(epilogue_of(extremes, epilogue, Int32)), {extremes}));
}

TEST(BlockScales, AtTheEndsOfTheirRange) {
  const Array tiny(Float16, {2, 64}, {1e-5, -3e-6});
  expect_agreement(block_quant_of(tiny, {.scale_dtype = Float16}));
  const Array huge(Float32, {2, 64}, {3.4e38, -3.4e38, 1e37});
  for (const MxScaleRule rule : {MxScaleRule::Ceil, MxScaleRule::Even}) {
    expect_agreement(mx_quant_of(huge, {.scale_rule = rule}));
  }
}

TEST(Epilogue, EachResultType) {
  for (const int64_t columns : {40, 37}) {
    const Array product = whole_numbers(Int32, {2, 33, columns}, -9000, 9000);
    const Array scale = uniform(BFloat16, {columns}, 0.001, 0.1);
    const Array integers = random_bits(Int32, {columns});
    const Array addends = uniform(Float32, {columns}, -300, 300);
    expect_agreement(epilogue_of(
        product, {.scale = scale, .bias = whole_numbers(Int32, {columns}, -2e9, 2e9)}, Int32));
    expect_agreement(
        epilogue_of(random_bits(Int32, {33, columns}), {.scale = scale, .bias = integers}));
    expect_agreement(epilogue_of(product, {.scale = scale, .offset = addends}, Int8));
    for (const DType dtype : kOutputTypes) {
      expect_agreement(epilogue_of(product, {scale, uniform(Float32, {33}, 1, 2), addends}, dtype));
      expect_agreement(
          epilogue_of(product, {scale, uniform(Float16, {66}, 1, 2), integers}, dtype));
      expect_agreement(epilogue_of(hard_rows(Float32, columns), {floats({3})}, dtype));
    }
  }
}

}  // namespace
}  // namespace lowcast::test
