// The kernels avoid dividing, multiplying denormals and scaling each element. These are the inputs
// at the edges of those shortcuts.
#include <cmath>

#include "harness/harness.h"

namespace lowcast::test {
namespace {

using enum DType;

/// Longer than the stretch after which a kernel chooses its loop anew.
constexpr int64_t kLong = 8192 + 2050;

/// Floats on and beside each multiple of half the scale, which include the integer formats' ties.
Array around_ties_of(float scale) {
  std::vector<double> values;
  for (int halves = -300; halves <= 300; ++halves) {
    const float tie = scale * 0.5F * static_cast<float>(halves);
    values.insert(values.end(),
                  {std::nextafter(tie, -INFINITY), tie, std::nextafter(tie, INFINITY)});
  }
  return finite_only({Float32, {2048}, values});
}

TEST(Shortcuts, QuotientsNearTiesWithScalesOfAnySize) {
  for (const int exponent : {-140, -127, -100, -65, -64, -63, -7, 0, 51, 52, 59, 60, 61, 118}) {
    for (const float significand : {1.0F, 1.1F, 1.75F, 0x1.fffffeP0F}) {
      const float scale = std::ldexp(significand, exponent);
      const Array x = around_ties_of(scale);
      for (const Format format : encodable_formats()) {
        ASSERT_TRUE(agrees(quantize_of(x, {format, floats({scale})})));
      }
      ASSERT_TRUE(agrees(block_quant_of(x.resized({2, 1024}))));
      ASSERT_TRUE(agrees(dynamic_quant_of(x.resized({2, 1024}), {})));
    }
  }
}

TEST(Shortcuts, OneSpecialValueInALongRow) {
  for (const double special : special_values(Float32)) {
    for (const int64_t place : {int64_t{5}, kLong - 1}) {
      Array x = bell(Float32, {kLong});
      x.set(place, special);
      ASSERT_TRUE(agrees(quantize_of(x, {Format::UInt8, floats({0.03}), int32s({131})})));
      ASSERT_TRUE(agrees(quantize_of(x, {Format::Float8E4M3FN, floats({0.03})})));
    }
  }
}

/// Packing clamps integers, once they fit 32 bits and then 16.
TEST(Shortcuts, QuotientsAroundTheLimitsOfWiderIntegers) {
  for (const double limit : {0x1p15, 0x1p16, 0x1p30, 0x1p31, 0x1p32}) {
    for (const double quotient : {-limit - 256, -limit, limit - 128, limit, limit + 256}) {
      Array x = bell(Float32, {1024});
      x.set(700, quotient / 4);
      for (const double zero_point : {-128, 127}) {
        ASSERT_TRUE(agrees(quantize_of(x, {Format::Int8, floats({0.25}), int32s({zero_point})})));
      }
      ASSERT_TRUE(agrees(quantize_of(x, {Format::UInt8, floats({0.25}), int32s({255})})));
      ASSERT_TRUE(agrees(quantize_of(x, {Format::Int4, floats({0.25})})));
    }
  }
}

TEST(Shortcuts, OneUnusualColumnAmongOrdinaryOnes) {
  constexpr int64_t kRows = 9;
  constexpr int64_t kColumns = 258;
  for (const double special : special_values(Float32)) {
    Array x = bell(Float32, {kRows, kColumns});
    for (int64_t row = 0; row < kRows; ++row) x.set(row * kColumns + 70, special);
    for (const Format format : {Format::Int8, Format::Int4, Format::Float8E4M3FN}) {
      ASSERT_TRUE(agrees(dynamic_quant_of(x, {.format = format, .mode = QuantMode::PerChannel})));
    }
  }
}

TEST(Shortcuts, PackedCodesPastTheCache) {
  for (const int64_t columns : {4096, 4128, 1370}) {
    const Array x = bell(BFloat16, {2 * kStreamedBytes / columns + 1, columns});
    EXPECT_TRUE(agrees(dynamic_quant_of(x, {.format = Format::Int4})));
  }
}

TEST(Shortcuts, EveryOperatorOnTinyValues) {
  for (const DType dtype : {Float32, BFloat16}) {
    for (const double spread : {0x1p-131, 0x1p-124, 0x1p-105}) {
      for (const Operation& operation : one_of_each(bell(dtype, {2, 3, 4, 1122}, spread))) {
        // Pooling's tolerance is relative, which means nothing among denormals.
        if (!operation.close_enough) {
          ASSERT_TRUE(agrees(operation));
        }
      }
    }
  }
}

TEST(Shortcuts, DecodingWithTinyScales) {
  const Dims shape{3, 1152};
  for (const Format format : {Format::Int8, Format::Int4, Format::Float8E5M2, Format::HiFloat8}) {
    for (const Granularity& granularity : {Granularity::per_channel(0), Granularity::per_channel(1),
                                           Granularity::per_block({1, 32})}) {
      Scales scales = scales_for(format, shape, granularity);
      scales.scale = uniform(Float32, scales.scale.shape(), 0x1p-140, 0x1p-127);
      for (const DType dtype : kOutputTypes) {
        ASSERT_TRUE(agrees(dequantize_of(random_codes(format, shape), scales, dtype)));
      }
    }
  }
}

/// The quotient is 1.5 of the least denormal, which rounds to 2. Less 2, that leaves +0 and not a
/// negative value, and the sign shows in the code.
TEST(Shortcuts, ADenormalQuotientOnATie) {
  constexpr double kLeast = 0x1p-149;
  for (int divisor = 2; divisor < 400; divisor += 2) {
    const Array x{Float32, {kLong}, {1.5 * divisor * kLeast}};
    const Shift shift{floats({static_cast<double>(divisor)}), floats({-2 * kLeast})};
    ASSERT_TRUE(agrees(scale_cast_of(x, shift, {Format::Float8E4M3FN, -1, true})));
  }
}

TEST(Shortcuts, EveryCodeOfALongRowToSixteenBits) {
  const Dims shape{3, 2051};
  for (const Format format : encodable_formats()) {
    if (format_info(format).bits != 8) continue;
    const Scales scales = scales_for(format, shape, Granularity::per_channel(0));
    for (const DType dtype : kHalfTypes) {
      ASSERT_TRUE(agrees(dequantize_of(random_codes(format, shape), scales, dtype)));
    }
  }
}

/// Powers of two from 2^-40 to 2^23 are added to bfloat16's exponents, and no other scale is.
TEST(Shortcuts, EveryCodeWithPowersOfTwoAndOneOtherScale) {
  constexpr int64_t kBlocks = 65;
  const std::vector<double> others{1, 0x1p-41, 0x1p24, 0x1p-127, 0x1p127, 1.5, 0x1.000002p0};
  for (const Format format : encodable_formats()) {
    if (format_info(format).bits > 8) continue;
    for (const int64_t block : {32, 128}) {
      const Dims shape{2, kBlocks * block - (block - 32)};
      const Array codes = random_codes(format, shape);
      Scales scales{format, Array({Float32, {2, kBlocks}}), {}, Granularity::per_block({1, block})};
      for (int i = 0; i < 2 * kBlocks; ++i) scales.scale.set(i, std::ldexp(1, i % 64 - 40));
      for (const int64_t place : {int64_t{0}, int64_t{21}, 2 * kBlocks - 1}) {
        for (const double other : others) {
          scales.scale.set(place, other);
          ASSERT_TRUE(agrees(dequantize_of(codes, scales, BFloat16), aligned_and_not()));
        }
        scales.scale.set(place, 1);
      }
    }
  }
}

TEST(Shortcuts, SmoothedRowsAroundTheLongestThatIsKept) {
  for (const int64_t columns : {4097, 16'384, 16'385}) {
    const Array x = bell(BFloat16, {33, columns});
    const Array factors = uniform(BFloat16, {2, columns}, -1, 3);
    EXPECT_TRUE(agrees_on_any_threads(dynamic_quant_of(x, {}, factors, int32s({2, 33}))));
  }
}

TEST(Shortcuts, OddRowsOfSixteenBitsPastTheCache) {
  const Dims shape{kStreamedBytes / 2 / 1369 + 1, 1369};
  const Scales scales = scales_for(Format::Int8, shape, Granularity::per_channel(0));
  EXPECT_TRUE(agrees(dequantize_of(random_codes(Format::Int8, shape), scales, Float16)));
}

}  // namespace
}  // namespace lowcast::test
