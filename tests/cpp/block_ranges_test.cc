// block_quant with zero points, and with a search.
#include "harness/harness.h"

namespace lowcast::test {
namespace {

using enum DType;

BlockQuantOptions asymmetric(Format format, int64_t rows, int64_t columns, DType dtype = Float32) {
  return {.format = format,
          .block_rows = rows,
          .block_columns = columns,
          .scale_dtype = dtype,
          .symmetric = false};
}

BlockQuantOptions searching(BlockQuantOptions options) {
  options.search = true;
  return options;
}

TEST(AsymmetricBlocks, TheRangeIsWidenedToHoldZero) {
  const Array x{Float32, {4, 2}, {-55, 200, 100, 510, -255, -1, 0, 0}};
  EXPECT_TRUE(yields(block_quant_of(x, asymmetric(Format::Int8, 1, 2)),
                     {{-128, 127, -78, 127, -128, 126, 0, 0}, {1, 2, 1, 0}, {-73, -128, 127, 0}}));
}

TEST(AsymmetricBlocks, BothEndsSaturateAlikeUnderALoweredScale) {
  BlockQuantOptions options = asymmetric(Format::Int8, 1, 2);
  options.max_scale = 1;
  EXPECT_TRUE(
      yields(block_quant_of({Float32, {1, 2}, {-1000, 4000}}, options), {{-128, 127}, {1}, {-77}}));
}

TEST(AsymmetricBlocks, EveryHalfValueAndAnyBits) {
  for (const Array& values :
       {every_pattern(Float16), every_pattern(BFloat16), random_bits(Float32, {1 << 16})}) {
    const Array x = values.resized({256, 256});
    for (const DType scale_dtype : kOutputTypes) {
      EXPECT_TRUE(agrees(block_quant_of(x, asymmetric(Format::Int8, 1, 16, scale_dtype))));
    }
    EXPECT_TRUE(agrees(block_quant_of(x, searching(asymmetric(Format::Int4, 1, 32, Float16)))));
    EXPECT_TRUE(agrees(block_quant_of(x, searching({Format::Int4, 1, 32}))));
  }
}

TEST(AsymmetricBlocks, BlocksOfEveryKindWithPartialEdges) {
  for (const DType dtype : kInputTypes) {
    for (const Dims& shape : {Dims{2, 5, 46}, Dims{3, 1368}, Dims{2, 8354}}) {
      const Array x = bell(dtype, shape);
      for (const int64_t columns : {1, 3, 16, 32, 96, 128, 2049, 1 << 30}) {
        for (const int64_t rows : {1, 5}) {
          const auto options = asymmetric(rows == 1 ? Format::Int4 : Format::Int8, rows, columns);
          ASSERT_TRUE(agrees(block_quant_of(x, options), aligned_and_not()));
          if (shape.back() > 2000) continue;
          ASSERT_TRUE(agrees(block_quant_of(x, searching(options)), aligned_and_not()));
        }
      }
    }
  }
}

TEST(AsymmetricBlocks, FindsAnExtremeAtEveryPosition) {
  for (const DType dtype : kInputTypes) {
    for (const double extreme : {100.0, -100.0, -kInf, kNaN, -kNaN}) {
      Array x = uniform(dtype, {160, 160}, -2, 2);
      for (int64_t i = 0; i < x.size(); i += 161) x.set(i, extreme);
      EXPECT_TRUE(agrees(block_quant_of(x, asymmetric(Format::Int4, 1, 16))));
      EXPECT_TRUE(agrees(block_quant_of(x, asymmetric(Format::Int8, 1, 32))));
    }
  }
}

TEST(AsymmetricBlocks, AnyThreadsAndATransposedInput) {
  for (const int64_t columns : {66, 4096}) {
    const Array x = bell(BFloat16, {140'000 / columns, columns});
    const auto options = asymmetric(Format::Int8, 1, 64, BFloat16);
    EXPECT_TRUE(agrees_on_any_threads(block_quant_of(x, options),
                                      {Placement{}, every_striding().back()}, {3}));
    EXPECT_TRUE(agrees_on_any_threads(block_quant_of(x, searching(options)),
                                      {every_striding().back()}, {3}));
  }
}

TEST(AsymmetricBlocks, NeedAnIntegerFormat) {
  const TensorSpec x{Float32, {2, 4}};
  EXPECT_TRUE(throws([&] { block_quant_spec(x, {.symmetric = false}); }, "zero points need int8"));
  EXPECT_TRUE(throws([&] { block_quant_spec(x, {.search = true}); }, "a search needs int8"));
}

}  // namespace
}  // namespace lowcast::test
