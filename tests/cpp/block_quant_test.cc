// block_quant, mx_quant, and the dequantization of their results.
#include "harness/harness.h"

namespace lowcast::test {
namespace {

using enum DType;

constexpr std::array kBlockFormats{Format::Int8, Format::Int4, Format::Float8E4M3FN,
                                   Format::Float8E5M2, Format::HiFloat8};
constexpr std::array kMxFormats{Format::Float8E4M3FN, Format::Float8E5M2, Format::Float4E2M1FN,
                                Format::Float4E1M2FN};
constexpr std::array kRules{MxScaleRule::Floor, MxScaleRule::Ceil, MxScaleRule::Even};

TEST(BlockQuant, EveryHalfValue) {
  for (const DType dtype : kHalfTypes) {
    const Array x = every_pattern(dtype).resized({256, 256});
    for (const Format format : kBlockFormats) {
      for (const DType scale_dtype : kOutputTypes) {
        EXPECT_TRUE(agrees(block_quant_of(x, {format, 1, 32, scale_dtype})));
      }
      EXPECT_TRUE(agrees(block_quant_of(x, {format, 1, 1})));
    }
  }
}

TEST(BlockQuant, BlocksOfEveryKindWithPartialEdges) {
  for (const DType dtype : kInputTypes) {
    for (const Dims& shape : {Dims{2, 5, 46}, Dims{3, 1368}, Dims{5, 4096}, Dims{3, 8354}}) {
      const Array x = bell(dtype, shape);
      for (const int64_t columns : {1, 3, 16, 32, 96, 128, 256, 512, 2049, 4096, 1 << 30}) {
        for (const int64_t rows : {1, 2}) {
          const Format format = rows == 1 ? Format::Int4 : Format::Float8E4M3FN;
          ASSERT_TRUE(agrees(block_quant_of(x, {format, rows, columns}), aligned_and_not()));
        }
      }
    }
  }
}

TEST(BlockQuant, ManyShortRowsWithRaggedBlocks) {
  for (const DType dtype : {Float32, BFloat16, Float64}) {
    for (const int64_t columns : {2, 66, 130, 1022}) {
      const Array x = bell(dtype, {140'000 / columns, columns});
      EXPECT_TRUE(agrees_on_any_threads(block_quant_of(x), aligned_and_not(), {3}));
      EXPECT_TRUE(agrees(mx_quant_of(x, {Format::Float4E2M1FN})));
    }
  }
}

TEST(BlockQuant, EveryLengthAtEveryAlignment) {
  for (const DType dtype : {Float32, BFloat16}) {
    for (const int64_t length : lengths()) {
      ASSERT_TRUE(agrees(block_quant_of(bell(dtype, {2, length}, 1, length), {.block_columns = 32}),
                         every_alignment()));
    }
  }
}

TEST(BlockQuant, FindsAnExtremeAtEveryPosition) {
  for (const DType dtype : kInputTypes) {
    for (const double extreme : {-100.0, kInf, -kNaN}) {
      Array x = uniform(dtype, {640, 640}, -2, 2);
      for (int64_t i = 0; i < x.size(); i += 641) x.set(i, extreme);
      EXPECT_TRUE(agrees(block_quant_of(x, {.block_columns = 64})));
      EXPECT_TRUE(agrees(mx_quant_of(x)));
    }
  }
}

/// Rows are measured in fours, while the band before is encoded, which may be the shorter one.
TEST(BlockQuant, FindsAnExtremeInEveryRowOfBandsOfUnequalHeight) {
  constexpr int64_t kRows = 14;
  constexpr int64_t kColumns = 200;
  for (const DType dtype : kInputTypes) {
    for (int64_t row = 0; row < kRows; ++row) {
      Array x = uniform(dtype, {2, kRows, kColumns}, -2, 2);
      for (int64_t i = 0; i < kColumns; i += 33) x.set((kRows + row) * kColumns + i, -100);
      for (const int64_t columns : {1, 48, 64}) {
        ASSERT_TRUE(agrees(block_quant_of(x, {Format::Float8E4M3FN, 11, columns})));
      }
    }
  }
}

TEST(BlockQuant, AnyThreadCountAndStreamedOutput) {
  const Array x = bell(BFloat16, {10'007}).resized({kStreamedBytes / 4096, 4096});
  EXPECT_TRUE(agrees_on_any_threads(block_quant_of(x, {.block_rows = 128})));
  EXPECT_TRUE(agrees_on_any_threads(mx_quant_of(x.resized({301, 1002}), {Format::Float4E2M1FN})));
}

TEST(BlockQuant, AZeroScaleGivesZeroCodes) {
  const Array x{Float32, {1, 4}, {-0.0, 0, 1e-44, -1e-44}};
  EXPECT_TRUE(yields(block_quant_of(x, {Format::Float8E4M3FN, 1, 2, Float16}), {{0}, {0}}));
}

TEST(BlockQuant, ANarrowScaleIsNeverRoundedToZero) {
  for (const auto& [dtype, least] : {std::pair{Float16, 0x1p-24}, {BFloat16, 0x1p-133}}) {
    const Array x{Float32, {1, 2}, {40 * least, -3 * least}};
    EXPECT_TRUE(yields(block_quant_of(x, {Format::Int8, 1, 2, dtype}), {{40, -3}, {least}}));
  }
}

TEST(BlockQuant, MaxScaleCapsOnlyFiniteScales) {
  const Array x{Float32, {3, 2}, {127, -63.5, 1016, -127, kInf, 1}};
  EXPECT_TRUE(yields(block_quant_of(x, {.format = Format::Int8, .max_scale = 2}),
                     {{127, -64, 127, -64, 0, 0}, {1, 2, kInf}}));
}

TEST(BlockQuant, DstTypeMaxIsHiFloat8sLimit) {
  const Array x{Float32, {1, 2}, {-8, 8}};
  EXPECT_TRUE(yields(block_quant_of(x, {.format = Format::HiFloat8, .dst_type_max = 16}),
                     {{0xC0, 0x40}, {0.5}}));
}

TEST(BlockQuant, RefusesBadOptions) {
  const Array x = bell(Float32, {2, 4});
  const auto with = [&](const BlockQuantOptions& options) {
    return [&x, options] { block_quant_spec(x.spec(), options); };
  };
  EXPECT_TRUE(throws(with({.format = Format::UInt8}), "not uint8"));
  EXPECT_TRUE(throws(with({.block_rows = 0}), "positive extents"));
  EXPECT_TRUE(throws(with({.scale_dtype = Int8}), "scale_dtype"));
  EXPECT_TRUE(throws(with({.dst_type_max = -1}), "dst_type_max"));
  EXPECT_TRUE(throws(with({.max_scale = 0}), "max_scale"));
  EXPECT_TRUE(throws([] { block_quant_spec({Float32, {4}}, {}); }, "rank"));
}

TEST(MxQuant, EveryHalfValue) {
  for (const DType dtype : kHalfTypes) {
    const Array x = every_pattern(dtype);
    for (const Format format : kMxFormats) {
      for (const MxScaleRule rule : kRules) {
        EXPECT_TRUE(
            agrees(mx_quant_of(x, {.format = format, .block_size = 1, .scale_rule = rule})));
      }
      for (const Rounding rounding : format_info(format).roundings) {
        EXPECT_TRUE(agrees(mx_quant_of(x, {.format = format, .rounding = rounding})));
      }
    }
  }
}

TEST(MxQuant, AnyAxisAndBlockSize) {
  for (const DType dtype : kInputTypes) {
    for (const Dims& shape : {Dims{70, 5, 46}, Dims{33, 2, 4162}}) {
      const Array x = bell(dtype, shape);
      for (const int axis : {0, 1, -1}) {
        for (const int64_t size : {7, 16, 32, 1024}) {
          ASSERT_TRUE(agrees(mx_quant_of(x, {Format::Float4E2M1FN, axis, size})));
        }
      }
    }
  }
}

TEST(MxQuant, AscendsVariantsOfCeil) {
  const auto scales_are = [](const Array& x, MxQuantOptions options, double code) {
    options.format = Format::Float4E2M1FN;
    options.scale_rule = MxScaleRule::Ceil;
    const Operation operation = mx_quant_of(x, options);
    EXPECT_TRUE(agrees(operation));
    EXPECT_EQ(std::to_integer<int>(run(operation)[1].bytes()[0]), code) << describe(operation);
  };
  scales_are(floats({4, 1}), {.dst_type_max = 4}, 127);
  scales_are(floats({4.01, 1}), {.dst_type_max = 4}, 128);
  scales_are(floats({1, 1}), {.dst_type_max = 4, .min_amax = 16}, 129);
  // 4.03 lies between the bfloat16s 4 and 4.03125.
  scales_are(floats({4.03, 1}), {.dst_type_max = 4, .bfloat16_amax = true}, 127);
  scales_are({Float16, {2}, {4.03, 1}}, {.dst_type_max = 4, .bfloat16_amax = true}, 128);
  scales_are(floats({2e38, 1}), {.dst_type_max = 1e-3F}, 254);
  scales_are(floats({3e38, 1}), {.dst_type_max = 1e-3F}, 252);
}

TEST(MxQuant, RefusesBadOptions) {
  const Array x = bell(Float32, {2, 4});
  const auto with = [&](const MxQuantOptions& options) {
    return [&x, options] { mx_quant_spec(x.spec(), options); };
  };
  EXPECT_TRUE(throws(with({.format = Format::HiFloat8}), "not hifloat8"));
  EXPECT_TRUE(throws(with({.axis = 2}), "axis 2"));
  EXPECT_TRUE(throws(with({.block_size = 0}), "block_size"));
  EXPECT_TRUE(throws(with({.rounding = Rounding::Floor}), "not floor"));
  EXPECT_TRUE(throws(with({.min_amax = 1}), "need the scale_rule ceil"));
}

TEST(BlockScales, PowerOfTwoBlocksQuantizeAndDequantize) {
  for (const Format format : {Format::Int4, Format::Int8, Format::Int32, Format::Float8E4M3FN}) {
    for (const int64_t columns : {96, 1368, 8192 + 48}) {
      for (const int64_t block : {16, 32, 64, 512}) {
        const Dims shape{17, columns};
        Scales scales = scales_for(format, shape, Granularity::per_block({2, block}));
        const Array codes = random_codes(format, shape);
        ASSERT_TRUE(agrees(quantize_of(bell(BFloat16, shape), scales), aligned_and_not()));
        ASSERT_TRUE(agrees(dequantize_of(codes, scales), aligned_and_not()));
        scales.scale = random_bits(Float8E8M0, scales.scale.shape());
        ASSERT_TRUE(agrees(dequantize_of(codes, scales, BFloat16)));
      }
    }
  }
}

}  // namespace
}  // namespace lowcast::test
