// int_mm and half_linear, whose weights are plain matrices.
#include <cmath>

#include "harness/harness.h"
#include "harness/products.h"

namespace lowcast::test {
namespace {

using enum DType;

const Placements kBothOrders{{}, {.name = "transposed", .strides = Placement::Strides::Transposed}};

TEST(IntMm, MultipliesExactly) {
  const Array a{Int8, {2, 3}, {1, 2, 3, -128, -128, -128}};
  const Array b{Int8, {3, 2}, {1, -128, 10, -128, 100, -128}};
  EXPECT_TRUE(yields(int_mm_of(a, b), {{321, -768, -14208, 49152}}));
  EXPECT_TRUE(yields(int_mm_of(Array({Int8, {2, 0}}), Array({Int8, {0, 3}})), {{0}}));
}

TEST(IntMm, AnyCodesInAnyShapeAndOrder) {
  for (const int64_t tokens : {1, 3, 15}) {
    for (const auto& [depth, rows] :
         {std::pair{1, 1}, {7, 33}, {200, 16}, {530, 131}, {4200, 17}}) {
      const Operation operation =
          int_mm_of(random_bits(Int8, {tokens, depth}), random_bits(Int8, {depth, rows}, 5));
      ASSERT_TRUE(agrees(operation, kBothOrders));
    }
    const Operation small = int_mm_of(random_bits(Int8, {tokens, 70}), random_bits(Int8, {70, 21}));
    ASSERT_TRUE(agrees(small, every_striding()));
    ASSERT_TRUE(agrees(small, every_alignment()));
  }
}

// Each pair lies on either side of a change of kernel, or of the number of its panels.
TEST(IntMm, AnyNumberOfTokens) {
  for (const int64_t tokens : {2, 4, 5, 16, 17, 24, 25, 32, 33, 48, 49, 96, 97}) {
    for (const auto& [depth, rows] : {std::pair{64, 32}, {131, 9}, {70, 145}}) {
      const Operation operation =
          int_mm_of(random_bits(Int8, {tokens, depth}), random_bits(Int8, {depth, rows}, 5));
      ASSERT_TRUE(agrees(operation, kBothOrders));
    }
  }
}

TEST(IntMm, SumsAtTheEndsOfInt32AreExactInEveryKernel) {
  constexpr int64_t kDepth = 131'071;
  for (const int64_t tokens : {4, 25}) {
    for (const auto& [left, right] : {std::pair{-128., -128.}, {127, -128}, {-128, 127}}) {
      const Operation operation =
          int_mm_of(Array(Int8, {tokens, kDepth}, {left}), Array(Int8, {kDepth, 2}, {right}));
      ASSERT_TRUE(agrees(operation, kBothOrders));
      EXPECT_EQ(run(operation)[0][0], left * right * kDepth);
    }
  }
}

TEST(IntMm, OnAnyThreads) {
  for (const auto& [tokens, rows] : {std::pair{1, 5000}, {400, 50}}) {
    EXPECT_TRUE(agrees_on_any_threads(
        int_mm_of(random_bits(Int8, {tokens, 70}), random_bits(Int8, {70, rows})), kBothOrders,
        {3}));
  }
}

TEST(IntMm, RefusesASumThatInt32CannotHold) {
  const auto with = [](int64_t depth, const std::vector<double>& codes) {
    return int_mm_of(Array(Int8, {1, depth}, codes), Array(Int8, {depth, 2}, {-128}));
  };
  EXPECT_TRUE(yields(with(131'071, {-128}), {{0x1p14 * 131'071}}));
  EXPECT_TRUE(yields(with(200'000, {-128, 127}), {{128 * 100'000}}));
  EXPECT_TRUE(refuses(with(131'072, {-128}), "is 2147483648, which int32 cannot hold"));
  EXPECT_TRUE(throws([] { int_mm_spec({Int8, {2, 3}}, {Int8, {2, 3}}); }, "[M, K] and [K, N]"));
  EXPECT_TRUE(throws([] { int_mm_spec({UInt8, {2, 3}}, {Int8, {3, 2}}); }, "a must be int8"));
}

TEST(HalfLinear, WidensEveryValueExactly) {
  for (const DType dtype : kHalfTypes) {
    const Array weight = every_pattern(dtype).resized({1 << 16, 1});
    std::vector<double> expected;
    expected.reserve(weight.size());
    for (int64_t i = 0; i < weight.size(); ++i) {
      expected.push_back(std::isnan(weight[i]) ? kNaN : weight[i] + 0.0);
    }
    EXPECT_TRUE(yields(half_linear_of(floats({1}), weight), {expected}));
  }
}

TEST(HalfLinear, EveryLengthAtEveryAlignment) {
  for (int64_t columns = 0; columns <= 40; ++columns) {
    const int64_t rows = columns % 7 + 1;
    const Array weight = bell(kHalfTypes[columns % 2], {rows, columns}, 1, 7);
    const Array x = bell(kInputTypes[columns % 4], {3, columns});
    ASSERT_TRUE(agrees(half_linear_of(x, weight, bell(Float32, {rows})), every_alignment()));
  }
}

TEST(HalfLinear, ATokenWithInfGivesNanOnAnyThreads) {
  Array x = bell(Float32, {35, 100});
  x.set(100, kInf);
  const Operation operation = half_linear_of(x, bell(BFloat16, {301, 100}));
  EXPECT_TRUE(agrees_on_any_threads(operation, {{}}, {3}));
  const Array y = run(operation)[0];
  for (int64_t i = 0; i < y.size(); ++i) ASSERT_EQ(std::isnan(y[i]), i / 301 == 1);
  EXPECT_TRUE(throws([] { half_linear_spec({Float32, {3}}, {Float32, {2, 3}}); },
                     "half_linear: weight must be float16 or bfloat16"));
}

}  // namespace
}  // namespace lowcast::test
