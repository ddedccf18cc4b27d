#include <cmath>

#include "harness/harness.h"

namespace lowcast::test {
namespace {

using enum DType;
using enum QuantMode;

constexpr std::array kFormats{Format::Int8, Format::Int4, Format::Float8E4M3FN, Format::Float8E5M2,
                              Format::HiFloat8};

std::vector<DynamicQuantOptions> every_scheme(Format format) {
  std::vector<DynamicQuantOptions> all;
  for (const QuantMode mode : {PerToken, PerChannel, PerTensor}) {
    all.push_back({format, mode, true});
    all.push_back({format, mode, false});
  }
  return all;
}

Array factors_for(const Array& x, QuantMode mode, DType dtype = Float32) {
  const Dims& shape = x.shape();
  return uniform(dtype, {shape[shape.rank() - (mode == PerChannel ? 2 : 1)]}, -1, 3);
}

TEST(DynamicQuant, EveryHalfValue) {
  for (const DType dtype : kHalfTypes) {
    const Array all = every_pattern(dtype);
    // One NaN or Inf would turn a whole column into zeros.
    const Array finite = finite_only(all);
    for (const Format format : kFormats) {
      for (const DynamicQuantOptions& options : every_scheme(format)) {
        const Array& x = options.mode == PerToken ? all : finite;
        EXPECT_TRUE(agrees(dynamic_quant_of(x.resized({512, 128}), options)));
      }
    }
  }
}

TEST(DynamicQuant, QuotientsNextToTiesWithAnyScale) {
  // A row begins with its amax, and holds the floats nearest to each k / 2 times its scale.
  constexpr int64_t kRows = 269;
  constexpr int64_t kColumns = 3 * 506;
  const Array significands = uniform(Float32, {kRows}, 1, 2);
  Array x({Float32, {kRows, kColumns}});
  for (int row = 0; row < kRows; ++row) {
    const auto amax = static_cast<float>(std::ldexp(significands[row], row - 142));
    const double scale = amax * (1.0F / 127);
    for (int64_t i = 0; i < kColumns; ++i) {
      const int64_t halves = i / 3 - 253;
      const auto tie = static_cast<float>(static_cast<double>(halves) / 2 * scale);
      x.set(row * kColumns + i, i % 3 == 0 ? tie : std::nextafter(tie, i % 3 == 1 ? amax : -amax));
    }
    x.set(row * kColumns, amax);
  }
  for (const Format format : kFormats) EXPECT_TRUE(agrees(dynamic_quant_of(x, {format})));
}

TEST(DynamicQuant, EveryLengthAtEveryAlignment) {
  const std::vector<std::pair<DType, Format>> kinds{{Float32, Format::Int8},
                                                    {BFloat16, Format::Int4},
                                                    {Float16, Format::HiFloat8},
                                                    {Float64, Format::Float8E4M3FN}};
  for (const auto& [dtype, format] : kinds) {
    for (const int64_t length : lengths(format)) {
      const Array x = bell(dtype, {3, length}, 1, length);
      for (const DynamicQuantOptions& options : every_scheme(format)) {
        ASSERT_TRUE(agrees(dynamic_quant_of(x, options), every_alignment()));
        ASSERT_TRUE(agrees(dynamic_quant_of(x, options, factors_for(x, options.mode, dtype))));
      }
    }
  }
}

TEST(DynamicQuant, FindsAnExtremeAtEveryPosition) {
  for (const DType dtype : kInputTypes) {
    for (const int64_t side : {3, 17, 70, 200}) {
      for (const double extreme : {100.0, -100.0, kInf, -kInf, kNaN, -kNaN}) {
        // Rows on one side of zero show a tail that was padded with zeros.
        Array x = uniform(dtype, {side, side}, 1, 2);
        for (int64_t i = 0; i < x.size(); i += side + 1) x.set(i, extreme);
        for (const DynamicQuantOptions& options : every_scheme(Format::Int8)) {
          ASSERT_TRUE(agrees(dynamic_quant_of(x, options)));
        }
      }
    }
  }
}

/// Rows are measured four lines at a time, and narrow ones are first joined into lines.
TEST(DynamicQuant, FindsAColumnsExtremeInEveryRow) {
  for (const DType dtype : kInputTypes) {
    for (const Dims& shape : {Dims{11, 1100}, Dims{17, 300}}) {
      Array x = uniform(dtype, shape, -2, 2);
      for (int64_t i = 0; i < shape[1]; ++i) {
        x.set(i / 2 % shape[0] * shape[1] + i, i % 2 == 0 ? 100 : -100);
      }
      for (const bool symmetric : {true, false}) {
        ASSERT_TRUE(agrees(dynamic_quant_of(x, {Format::Int8, PerChannel, symmetric})));
      }
    }
  }
}

TEST(DynamicQuant, EveryPairOfSpecialValues) {
  for (const DType dtype : kInputTypes) {
    std::vector<double> values = special_values(dtype);
    values.insert(values.end(), {1.5, -1.5, 1e-37, 1e-43});
    const int64_t count = std::ssize(values);
    // Each line of 70 alternates between the two values of one pair.
    Array rows({dtype, {count * count, 70}});
    Array columns({dtype, {70, count * count}});
    for (int64_t pair = 0; pair < count * count; ++pair) {
      for (int64_t i = 0; i < 70; ++i) {
        const double value = values[i % 2 == 0 ? pair / count : pair % count];
        rows.set(pair * 70 + i, value);
        columns.set(i * count * count + pair, value);
      }
    }
    for (const Format format : kFormats) {
      for (const bool symmetric : {true, false}) {
        EXPECT_TRUE(agrees(dynamic_quant_of(rows, {format, PerToken, symmetric})));
        EXPECT_TRUE(agrees(dynamic_quant_of(columns, {format, PerChannel, symmetric})));
        EXPECT_TRUE(agrees(dynamic_quant_of(rows, {format, PerToken, symmetric},
                                            Array(Float32, {70}, {0, 2, -0.5}))));
      }
    }
  }
}

TEST(DynamicQuant, AnyThreadsOnEveryKindOfUnit) {
  // Many rows or a few long ones; strips that are folded, whole, or several to a matrix; and more
  // threads than a strip has rows.
  for (const Dims& shape : {Dims{2100, 130}, Dims{2, 140'002}, Dims{45'001, 6}, Dims{9, 70, 434},
                            Dims{250, 1100}, Dims{2, 33, 4102}, Dims{1, 270'000}}) {
    const Array x = bell(BFloat16, shape);
    for (const QuantMode mode : {PerToken, PerChannel, PerTensor}) {
      EXPECT_TRUE(agrees_on_any_threads(dynamic_quant_of(x, {Format::Int8, mode, true})));
      EXPECT_TRUE(agrees_on_any_threads(
          dynamic_quant_of(x, {Format::Int4, mode, false}, factors_for(x, mode, Float16))));
    }
  }
}

TEST(DynamicQuant, ANaNInAnyThreadsShareReachesTheScale) {
  for (const int64_t at : {0, 150'000, 299'999}) {
    Array x = bell(Float32, {50'000, 6});
    x.set(at, -kNaN);
    EXPECT_TRUE(agrees_on_any_threads(dynamic_quant_of(x, {Format::Int8, PerTensor, false})));
    EXPECT_TRUE(agrees_on_any_threads(dynamic_quant_of(x, {Format::Int8, PerChannel, true})));
  }
}

TEST(DynamicQuant, Experts) {
  for (const int64_t columns : {6, 130, 4200}) {
    const int64_t rows = 140'000 / columns + 1;
    const Array x = bell(Float16, {2, rows, columns});
    const auto total = static_cast<double>(2 * rows);
    for (const DType index_type : {Int32, Int64}) {
      const Array ends(index_type, {7}, {0, 1, 1, 20, total - 1, total, total});
      const Array smooth = uniform(index_type == Int32 ? Float32 : BFloat16, {7, columns}, 0.1, 3);
      EXPECT_TRUE(agrees_on_any_threads(dynamic_quant_of(x, {}, smooth, ends)));
    }
  }
  EXPECT_TRUE(
      yields(dynamic_quant_of({Float32, {3, 2}, {1}}, {},
                              Array(Float32, {3, 2}, {127, 1, 5, 5, 2, -127}), int32s({1, 1, 3})),
             {{127, 1, 2, -127, 2, -127}, {1}}));
}

TEST(DynamicQuant, StreamedOutputs) {
  const Array values = bell(BFloat16, {10'007});
  EXPECT_TRUE(agrees(dynamic_quant_of(values.resized({kStreamedBytes / 1368 + 1, 1368}), {}),
                     aligned_and_not()));
  EXPECT_TRUE(agrees(dynamic_quant_of(values.resized({kStreamedBytes / 4112 + 1, 4112}),
                                      {Format::Float8E4M3FN, PerChannel}),
                     aligned_and_not()));
}

TEST(DynamicQuant, EveryRank) {
  Dims shape{6};
  for (int rank = 1; rank <= kMaxRank; ++rank) {
    for (const DynamicQuantOptions& options : every_scheme(Format::Int4)) {
      if (rank == 1 && options.mode == PerChannel) continue;
      EXPECT_TRUE(agrees(dynamic_quant_of(bell(Float32, shape), options)));
    }
    if (rank < kMaxRank) shape.push_back(2 + rank % 2 * 2);
  }
}

TEST(DynamicQuant, DstTypeMaxActsOnHiFloat8Alone) {
  const Array x = floats({-8, 8});
  EXPECT_TRUE(yields(dynamic_quant_of(x, {.format = Format::HiFloat8, .dst_type_max = 16}),
                     {{0xC0, 0x40}, {0.5}}));
  EXPECT_TRUE(yields(
      dynamic_quant_of(x, {.format = Format::HiFloat8, .symmetric = false, .dst_type_max = 16}),
      {{0xC0, 0x40}, {0.5}, {0}}));
  EXPECT_TRUE(yields(dynamic_quant_of(x, {.dst_type_max = 16}), {{-127, 127}}));
}

TEST(DynamicQuant, RowsOfZerosTinyValuesAndNaN) {
  EXPECT_TRUE(yields(dynamic_quant_of({Float32, {2, 4}, {0, 0, 0, 0, 1, -3, 0.5, 4}}, {}),
                     {{0, 0, 0, 0, 32, -95, 16, 127}, {0, 4.0F * (1.0F / 127)}}));
  EXPECT_TRUE(yields(dynamic_quant_of(floats({0, 1e-37, -1e-37}), {}), {{0, 127, -127}}));
  EXPECT_TRUE(
      yields(dynamic_quant_of(floats({1, -kNaN}), {.symmetric = false}), {{0, 0}, {kNaN}, {kNaN}}));
  EXPECT_TRUE(yields(dynamic_quant_of(floats({1, -kInf}), {}), {{0, 0}, {kInf}}));
}

TEST(DynamicQuant, AsymmetricRowsThatAreConstantOrVeryWide) {
  EXPECT_TRUE(yields(dynamic_quant_of(floats({-3, -3}), {.symmetric = false}),
                     {{-128, -128}, {3.0F * (1.0F / 255)}, {127}}));
  EXPECT_TRUE(yields(dynamic_quant_of(floats({-3e38, 3e38}), {.symmetric = false}),
                     {{-128, 127}, {2 * (3e38F * (1.0F / 255))}}));
}

TEST(DynamicQuant, EmptyTensorsGetScalesOfZero) {
  for (const Dims& shape : {Dims{0, 4}, Dims{3, 0}, Dims{2, 0, 4}}) {
    for (const QuantMode mode : {PerToken, PerChannel, PerTensor}) {
      EXPECT_TRUE(yields(dynamic_quant_of(bell(Float32, shape), {Format::Int8, mode, false}),
                         {{0}, {0}, {0}}));
    }
  }
}

TEST(DynamicQuant, RefusesBadOptions) {
  const Array x = bell(Float32, {4, 6});
  EXPECT_TRUE(throws([&] { dynamic_quant_of(x, {Format::UInt8}); }, "not uint8"));
  EXPECT_TRUE(throws([&] { dynamic_quant_of(x.resized({}), {}); }, "rank 1 to 8"));
  EXPECT_TRUE(throws([&] { dynamic_quant_of(x.resized({6}), {.mode = PerChannel}); }, "rank 2"));
  for (const float bad : {-1.0F, 32769.0F, static_cast<float>(kNaN)}) {
    EXPECT_TRUE(throws([&] { dynamic_quant_of(x, {.dst_type_max = bad}); }, "dst_type_max"));
  }
  EXPECT_TRUE(throws([&] { dynamic_quant_of(x, {.mode = PerChannel}, bell(Float32, {6})); },
                     "smooth_scales must have shape [4]"));
}

TEST(DynamicQuant, RefusesAnUnknownMode) {
  EXPECT_TRUE(
      throws([] { dynamic_quant_of(bell(Float32, {6, 4}), {.mode = static_cast<QuantMode>(3)}); },
             "mode"));
}

TEST(DynamicQuant, RefusesBadExperts) {
  const Array x = bell(Float32, {4, 6});
  const Array smooth = bell(Float32, {2, 6});
  EXPECT_TRUE(refuses(dynamic_quant_of(x, {}, smooth, int32s({-1, 4})), "must not be negative"));
  EXPECT_TRUE(refuses(dynamic_quant_of(x, {}, smooth, int32s({5, 4})), "must not decrease"));
  EXPECT_TRUE(refuses(dynamic_quant_of(x, {}, smooth, int32s({1, 3})), "row count 4, not 3"));
  EXPECT_TRUE(throws([&] { dynamic_quant_of(x, {}, smooth, floats({1, 4})); }, "not float32"));
  EXPECT_TRUE(throws([&] { dynamic_quant_of(x, {}, smooth, int32s({4})); }, "shape [1, 6]"));
  EXPECT_TRUE(throws([&] { dynamic_quant_of(x, {.mode = PerTensor}, smooth, int32s({1, 4})); },
                     "needs the mode pertoken"));
  const Array ends = int32s({4});
  EXPECT_TRUE(throws([&] { dynamic_quant_of(x, {.group_index = ends.view()}); },
                     "group_index needs smooth_scales"));
}

TEST(DynamicQuant, RefusesAMissingOrNeedlessZeroPoint) {
  Operation symmetric = dynamic_quant_of(bell(Float32, {4, 6}), {});
  Operation asymmetric = dynamic_quant_of(bell(Float32, {4, 6}), {.symmetric = false});
  std::swap(symmetric.outputs, asymmetric.outputs);
  EXPECT_TRUE(refuses(symmetric, "out has a zero_point"));
  EXPECT_TRUE(refuses(asymmetric, "out has no zero_point"));
}

}  // namespace
}  // namespace lowcast::test
