#include "harness/harness.h"

namespace lowcast::test {
namespace {

using enum DType;

TEST(MatmulEpilogue, ScalesByColumnAndRowAndThenAddsAFloatBias) {
  const Array product{Int32, {2, 2, 2}, {1, 2, 3, 4, 5, 6, 7, 8}};
  const Epilogue epilogue{floats({1, 10}), floats({1, -1}), floats({0.5, 0})};
  EXPECT_TRUE(yields(epilogue_of(product, epilogue), {{1.5, 20, -2.5, -40, 5.5, 60, -6.5, -80}}));
}

TEST(MatmulEpilogue, AddsAnIntegerBiasExactlyBeforeItRounds) {
  const Array product = int32s({1, INT32_MAX, INT32_MIN, 0x1p24 + 1, INT32_MAX});
  const Epilogue epilogue{.scale = floats({2}), .bias = int32s({4, 1, INT32_MIN, -0x1p24, 258})};
  EXPECT_TRUE(yields(epilogue_of(product, epilogue), {{10, 0x1p32, -0x1p33, 2, 0x1p32 + 512}}));
  EXPECT_TRUE(yields(epilogue_of(product, epilogue, Int8), {{10, 127, -128, 2, 127}}));
  const Epilogue any{.scale = floats({1}), .bias = random_bits(Int32, {1001})};
  EXPECT_TRUE(agrees(epilogue_of(random_bits(Int32, {9, 1001}), any)));
}

TEST(MatmulEpilogue, RefusesAnInt32ResultThatDoesNotFit) {
  const Array product{Int32, {2, 2}, {1, 1, INT32_MIN + 1, INT32_MAX - 1}};
  const auto with = [&](const Array& bias) {
    return epilogue_of(product, {.scale = floats({1}), .bias = bias}, Int32);
  };
  EXPECT_TRUE(yields(with(int32s({-1, 1})), {{0, 2, INT32_MIN, INT32_MAX}}));
  EXPECT_TRUE(
      refuses(with(int32s({0, 2})), "element 3 of the product plus its bias is 2147483648"));
  EXPECT_TRUE(refuses(with(int32s({-2, 0})), "is -2147483649, which does not fit int32"));
}

TEST(MatmulEpilogue, Int8RoundsAndClampsBothTermsToNineBits) {
  const Epilogue epilogue{.scale = floats({0.5}), .offset = floats({0.5, -200, 1000, 7})};
  EXPECT_TRUE(
      yields(epilogue_of(floats({5, 2000, -2000, kNaN}), epilogue, Int8), {{2, 55, -1, 7}}));
}

TEST(MatmulEpilogue, EveryLengthAtEveryAlignment) {
  for (const int64_t length : lengths()) {
    const Array product = whole_numbers(Int32, {3, length}, -1e8, 1e8);
    const Array scale = uniform(BFloat16, {length}, -1e-5, 1e-5);
    const Array bias = whole_numbers(Int32, {length}, -1e6, 1e6);
    for (const DType dtype : kOutputTypes) {
      const Epilogue epilogue{scale, uniform(Float32, {3}, 0, 9), bell(Float16, {length})};
      ASSERT_TRUE(agrees(epilogue_of(product, epilogue, dtype), every_alignment()));
    }
    ASSERT_TRUE(agrees(epilogue_of(product, {scale, {}, bias}, Int32), every_alignment()));
    ASSERT_TRUE(agrees(epilogue_of(product, {scale, {}, bias, bell(Float32, {length}, 200)}, Int8),
                       every_alignment()));
  }
}

TEST(MatmulEpilogue, AnyFloatProductOnAnyThreads) {
  const Array product = random_bits(Float32, {3, 101, 1001});
  for (const DType dtype : {Float32, Float16, BFloat16, Int8}) {
    Epilogue epilogue{uniform(Float32, {1001}, -2, 2)};
    if (dtype != Int8) epilogue.pertoken_scale = random_bits(Float32, {101});
    EXPECT_TRUE(agrees_on_any_threads(epilogue_of(product, epilogue, dtype)));
  }
}

TEST(MatmulEpilogue, RefusesWhatItWouldIgnoreOrMisread) {
  const Array product({Int32, {3, 4}});
  const Array one = floats({1});
  const Array four = floats({1, 2, 3, 4});
  EXPECT_TRUE(refuses(epilogue_of(product, {floats({1, 2})}), "scale must have shape [1] or [4]"));
  EXPECT_TRUE(refuses(epilogue_of(product, {one, four}), "pertoken_scale must have shape [3]"));
  EXPECT_TRUE(refuses(epilogue_of(product, {one, floats({1, 2, 3})}, Int8), "pertoken_scale"));
  EXPECT_TRUE(refuses(epilogue_of(product, {one, {}, four}, Int32), "a float bias"));
  EXPECT_TRUE(refuses(epilogue_of(product, {one, {}, {}, one}), "offset"));
}

}  // namespace
}  // namespace lowcast::test
