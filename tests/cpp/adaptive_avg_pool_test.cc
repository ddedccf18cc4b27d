#include "harness/harness.h"

namespace lowcast::test {
namespace {

using enum DType;

constexpr std::array kLayouts{Layout::RowMajor, Layout::ChannelsLast};

struct Pooling {
  Dims shape;
  PoolSize size;
};

Operation on_floats(const Pooling& pooling, DType dtype, Layout layout) {
  return pool_of(bell(dtype, pooling.shape).in(layout), pooling.size);
}

Operation on_codes(const Pooling& pooling, Format format, Layout layout, bool per_channel = true) {
  const Dims& shape = pooling.shape;
  const Granularity granularity = per_channel ? Granularity::per_channel(-3) : Granularity{};
  return pool_of(random_codes(format, shape).in(layout), scales_for(format, shape, granularity),
                 pooling.size);
}

TEST(AdaptiveAvgPool, EveryKindOfWindow) {
  const std::vector<Pooling> poolings{
      {{2, 5, 7, 7}, {1, 1}},       // Whole planes.
      {{2, 1100, 50}, {1, 1}},      // Planes that are added in pieces.
      {{1100, 2, 3}, {1, 1}},       // More planes, or channels, than a batch of means.
      {{1100, 2, 3}, {2, 2}},       // The same, with several windows.
      {{2, 40, 14, 14}, {7, 7}},    // Windows that divide evenly.
      {{2, 40, 13, 17}, {6, 5}},    // Windows that overlap.
      {{3, 5, 4}, {5, 4}},          // A copy.
      {{2, 1, 1, 1}, {3, 3}},       // One pixel.
      {{3, 3, 2}, {8, 700}},        // Enlarging.
      {{2, 3, 1500}, {2, 1100}},    // Rows of more windows than a batch.
      {{35, 40, 39}, {2, 2}},       // Windows that are added in pieces.
      {{300, 19, 35}, {2, 2}},      // The same, with many channels.
      {{2, 3, 4790}, {2, 100}},     // Windows wider than any vector.
      {{2, 3, 2100}, {2, 2}},       // Windows wider than a piece.
      {{2, 1100, 101}, {1, 2}},     // Windows that are wide and tall.
      {{2, 256, 9}, {2, 3}},        // The tallest windows that share a vector.
      {{2, 258, 9}, {2, 3}},        // The shortest that do not.
      {{2, 300, 1}, {7, 1}},        // One column.
      {{3, 300, 1}, {2, 1}},        // One column, in tall windows.
      {{3, 300, 37}, {2, 37}},      // Tall windows of one column each.
      {{2, 130, 1030}, {1, 1030}},  // More of them than a batch.
  };
  for (const Pooling& pooling : poolings) {
    for (const Layout layout : kLayouts) {
      for (const DType dtype : kInputTypes) EXPECT_TRUE(agrees(on_floats(pooling, dtype, layout)));
      for (const Format format : {Format::Int8, Format::UInt8}) {
        EXPECT_TRUE(agrees(on_codes(pooling, format, layout)));
        EXPECT_TRUE(agrees(on_codes(pooling, format, layout, /*per_channel=*/false)));
      }
    }
  }
}

TEST(AdaptiveAvgPool, EveryPairOfSmallSizes) {
  for (int64_t input = 1; input <= 20; ++input) {
    for (int64_t output = 1; output <= 20; ++output) {
      const Pooling pooling{{2, 3, input, 21 - input}, {output, output}};
      for (const Layout layout : kLayouts) {
        ASSERT_TRUE(agrees(on_floats(pooling, Float32, layout)));
        ASSERT_TRUE(agrees(on_codes(pooling, Format::UInt8, layout)));
      }
    }
  }
}

TEST(AdaptiveAvgPool, EveryWindowWidthUpToAVectorAndBeyond) {
  for (int64_t width = 9; width <= 170; ++width) {
    ASSERT_TRUE(agrees(on_floats({{2, 3, width}, {2, 9}}, BFloat16, Layout::RowMajor)));
    ASSERT_TRUE(agrees(on_codes({{2, 3, width}, {2, 9}}, Format::Int8, Layout::RowMajor)));
  }
}

TEST(AdaptiveAvgPool, EveryLengthAtEveryAlignment) {
  for (const int64_t length : lengths()) {
    const std::vector<std::pair<Pooling, Layout>> poolings{
        {{{length, 2, 3}, {1, 2}}, Layout::ChannelsLast},
        {{{2, 1, length}, {1, 1}}, Layout::RowMajor},
        {{{1, 3, length}, {2, 1}}, Layout::RowMajor},
        {{{1, 2, length}, {1, length}}, Layout::RowMajor}};
    for (const auto& [pooling, layout] : poolings) {
      for (const DType dtype : kInputTypes) {
        ASSERT_TRUE(agrees(on_floats(pooling, dtype, layout), every_alignment()));
      }
      ASSERT_TRUE(agrees(on_codes(pooling, Format::Int8, layout), every_alignment()));
    }
  }
}

TEST(AdaptiveAvgPool, AnyThreads) {
  const std::vector<Pooling> poolings{{{1, 1300, 14, 15}, {1, 1}}, {{2, 300, 21, 22}, {2, 1}},
                                      {{3, 37, 50, 51}, {7, 9}},   {{5, 111, 500}, {10, 3}},
                                      {{2, 260, 300}, {2, 300}},   {{3, 5, 7}, {150, 151}}};
  for (const Pooling& pooling : poolings) {
    for (const Layout layout : kLayouts) {
      EXPECT_TRUE(agrees_on_any_threads(on_floats(pooling, Float32, layout)));
      EXPECT_TRUE(agrees_on_any_threads(on_codes(pooling, Format::UInt8, layout)));
    }
  }
}

TEST(AdaptiveAvgPool, StreamedOutput) {
  for (const int64_t channels : {96, 101}) {
    const Pooling pooling{{1, channels, 140, 140}, {70, 70}};
    EXPECT_TRUE(agrees(on_floats(pooling, Float32, Layout::ChannelsLast), aligned_and_not()));
  }
}

TEST(AdaptiveAvgPool, SpecialValuesStayInTheirWindows) {
  for (const DType dtype : kInputTypes) {
    const std::vector<double> specials = special_values(dtype);
    Array x = bell(dtype, {37, 4, 101});
    for (int64_t i = 0; i * 311 < x.size(); ++i) x.set(i * 311, specials[i % std::ssize(specials)]);
    for (const Layout layout : kLayouts) {
      for (const PoolSize size : {PoolSize{1, 1}, PoolSize{2, 2}, PoolSize{3, 30}}) {
        EXPECT_TRUE(agrees(pool_of(x.in(layout), size)));
      }
    }
  }
}

TEST(AdaptiveAvgPool, EveryHalfValueIsItsOwnMean) {
  for (const DType dtype : kHalfTypes) {
    Operation copying = pool_of(every_pattern(dtype).resized({1, 256, 256}), {256, 256});
    copying.close_enough = nullptr;
    EXPECT_TRUE(agrees(copying));
  }
}

TEST(AdaptiveAvgPool, AveragesOverlappingWindows) {
  const Array x(Float32, {2, 1, 5}, {1, 2, 6, 4, 8, 0, 0, 3, 0, -9});
  for (const Layout layout : kLayouts) {
    EXPECT_TRUE(yields(pool_of(x.in(layout), {1, 2}), {{3, 6, 1, -2}}));
  }
}

TEST(AdaptiveAvgPool, RoundsCodesToEvenAboutTheZeroPoint) {
  // Every mean is 2.5, over windows whose reciprocal is inexact.
  const Array codes(UInt8, {2, 7, 14}, {2, 3});
  const Scales scales{Format::UInt8, floats({1, 1}), int32s({0, 1}), Granularity::per_channel(0)};
  for (const Layout layout : kLayouts) {
    EXPECT_TRUE(yields(pool_of(codes.in(layout), scales, {1, 1}), {{2, 3}}));
    EXPECT_TRUE(yields(pool_of(codes.in(layout), scales, {1, 7}),
                       {{2, 2, 2, 2, 2, 2, 2, 3, 3, 3, 3, 3, 3, 3}}));
  }
}

TEST(AdaptiveAvgPool, AMeanNextToATieIsNoTie) {
  // The means are 200.5 + 2^-18 and 201.5 - 2^-18, which as float32 would both round to even.
  Array codes = Array(UInt8, {2}, {200, 201}).resized({2, 512, 512});
  const int64_t plane = codes.size() / 2;
  for (int64_t i = plane; i < codes.size(); ++i) codes.set(i, codes[i] + 1);
  codes.set(0, 201);
  codes.set(plane, 200);
  for (const Layout layout : kLayouts) {
    EXPECT_TRUE(yields(pool_of(codes.in(layout), {Format::UInt8, floats({1})}, {1, 1}), {{201}}));
  }
}

TEST(AdaptiveAvgPool, TakesAWholeOffsetOutsideTheRangeOfCodes) {
  // An asymmetric dynamic_quant gives one for data on one side of zero.
  const Scales scales{Format::Int8, floats({1}), floats({-1001})};
  EXPECT_TRUE(yields(pool_of({Int8, {1, 2, 2}, {2, 3}}, scales, {1, 1}), {{3}}));
}

TEST(AdaptiveAvgPool, LargeWindowsNeitherOverflowNorDrift) {
  const Dims shape{1, 2902, 2902};
  const Scales scales{Format::UInt8, floats({1})};
  EXPECT_TRUE(yields(pool_of(Array(UInt8, {1}, {255}).resized(shape), scales, {1, 1}), {{255}}));
  for (const Layout layout : kLayouts) {
    const Array x = floats({0.1}).resized({2, 200'000, 3}).in(layout);
    EXPECT_TRUE(agrees(pool_of(x, {1, 1})));
    EXPECT_TRUE(agrees(pool_of(x, {1, 2})));
    EXPECT_TRUE(agrees(pool_of(floats({3e38}).resized({40, 7, 7}).in(layout), {1, 1})));
  }
}

TEST(AdaptiveAvgPool, SmallTermsAfterALargeOneAreNotLost) {
  // A float32 sum that begins with 1 drops each of the others, so 170 in a row break the bound.
  for (const int64_t height : {1, 16, 128, 200, 3000}) {
    for (const int64_t width : {1, 4, 15, 16, 200}) {
      Array x = floats({0x1.FCp-25}).resized({2, height, 2 * width});
      x.set(0, 1);
      for (const Layout layout : kLayouts) {
        EXPECT_TRUE(agrees(pool_of(x.in(layout), {1, 1})));
        EXPECT_TRUE(agrees(pool_of(x.in(layout), {1, 2})));
      }
    }
  }
}

TEST(AdaptiveAvgPool, WindowBoundsAreExact) {
  for (const Layout layout : kLayouts) {
    EXPECT_TRUE(agrees(on_floats({{2, 5877, 3}, {2855, 1}}, Float32, layout)));
    EXPECT_TRUE(agrees(on_floats({{2, 3, 5877}, {1, 2855}}, Float32, layout)));
  }
}

TEST(AdaptiveAvgPool, KeepsTheLayoutAndMayBeEmpty) {
  const TensorSpec x{BFloat16, {2, 3, 4, 5}, Layout::ChannelsLast};
  EXPECT_EQ(adaptive_avg_pool2d_spec(x, {7, 0}),
            (TensorSpec{BFloat16, {2, 3, 7, 0}, Layout::ChannelsLast}));
  EXPECT_TRUE(agrees(on_floats({{3, 4, 5}, {0, 2}}, Float32, Layout::RowMajor)));
  EXPECT_TRUE(agrees(on_codes({{2, 0, 4, 5}, {2, 2}}, Format::Int8, Layout::RowMajor)));
}

TEST(AdaptiveAvgPool, RefusesBadArguments) {
  const Array x = bell(Float32, {2, 3, 4});
  EXPECT_TRUE(throws([&] { pool_of(x.resized({6, 4}), {1, 1}); }, "rank 3 to 4"));
  EXPECT_TRUE(throws([&] { pool_of(x.resized({2, 0, 4}), {1, 1}); }, "at least 1"));
  EXPECT_TRUE(throws([&] { pool_of(x, {1, -1}); }, "must not be negative"));
  EXPECT_TRUE(throws([&] { pool_of(x, {1'136'033'460, 1'136'033'460}); }, "over the limit"));
  EXPECT_TRUE(throws([&] { pool_of(x, {INT64_MAX, INT64_MAX}); }, "over the limit"));

  const Array codes = random_bits(UInt8, x.shape());
  const auto with = [&](Format format, const Granularity& granularity) {
    pool_of(codes, scales_for(format, codes.shape(), granularity), {1, 1});
  };
  EXPECT_TRUE(throws([&] { with(Format::HiFloat8, {}); }, "must be int8 or uint8"));
  EXPECT_TRUE(throws([&] { with(Format::UInt8, Granularity::per_channel(1)); }, "not on axis 1"));
  EXPECT_TRUE(throws([&] { with(Format::UInt8, Granularity::per_block({2})); }, "not in blocks"));
  for (const double bad : {0.5, kInf, kNaN}) {
    EXPECT_TRUE(refuses(pool_of(codes, {Format::UInt8, floats({1}), floats({bad})}, {1, 1}),
                        "whole number"));
  }
}

}  // namespace
}  // namespace lowcast::test
