#include "harness/harness.h"

namespace lowcast::test {
namespace {

using enum DType;

/// One row. The second column gets all of the first one's error, and the third half of both.
Panel three_columns() {
  return {{Float32, {3, 1}, {0.375, 0.25, 9}},
          {Float32, {3, 1}, {0, 0, -8}},
          {Float32, {3, 3}, {1, kNaN, kNaN, 2, 2, kNaN, 2, 2, 4}}};
}

/// Columns that pass nothing on.
Panel unrelated(const Array& values, Format format) {
  const Dims shape{1, values.size()};
  return {values.resized(shape), Array({Float32, shape}), {Float32, {1, 1}, {1}}, format};
}

TEST(Gptq, EachColumnMakesUpForTheErrorsBeforeIt) {
  EXPECT_TRUE(yields(gptq_sweep_of(three_columns(), {Float32, {3, 1}, {1, 1, 2}}), {{0, 1, 3}}));
}

TEST(Gptq, ALossIsTheWeightedSumOfSquaredMisses) {
  // With the scale 1 the targets are 0.375, 0.625 and 6.8125. With 0 the last is 7.3125.
  const double first = 0.375 * 0.375;
  EXPECT_TRUE(yields(gptq_search_of(three_columns(), {Float32, {2, 1}, {1, 0}}),
                     {{first + 0.75 * 0.75 * 2, first + 1.25 * 1.25 + 29.25 * 29.25}}));
}

TEST(Gptq, CodesSpanTheFormatAndAScaleOfZeroGivesZero) {
  const Array values = floats({1e9, -kInf, kNaN, 5, -0.1});
  const Array scale{Float32, {1, 5}, {1, 1, 1, 0, 1000}};
  const auto sweep = [&](Format format) { return gptq_sweep_of(unrelated(values, format), scale); };
  EXPECT_TRUE(yields(sweep(Format::Int4), {{7, -8, -8, 0, 0}}));
  EXPECT_TRUE(yields(sweep(Format::Int8), {{127, -128, -128, 0, 0}}));
  EXPECT_TRUE(yields(sweep(Format::Float8E4M3FN), {{448, -448, -448, 0, 0}}));
  EXPECT_TRUE(yields(sweep(Format::Float4E2M1FN), {{6, -6, -6, 0, 0}}));
}

TEST(Gptq, AZeroPointMovesTheRangeOfTheCodes) {
  const Panel panel = unrelated(floats({99, -99, 99, -99, 2.5}), Format::Int4);
  const Array ones{Float32, {1, 5}, {1}};
  EXPECT_TRUE(yields(gptq_sweep_of(panel, ones, Array(Float32, {1, 5}, {-8, -8, 7, 7, 1})),
                     {{15, 0, 0, -15, 2}}));
  EXPECT_TRUE(yields(gptq_search_of(panel, ones, Array(Float32, {1, 5}, {-8})),
                     {{84 * 84, 99 * 99, 84 * 84, 99 * 99, 0.25}}));
  EXPECT_TRUE(refuses(gptq_sweep_of(panel, ones, Array(Float32, {1, 5}, {8})), "from -8 to 7"));
  EXPECT_TRUE(refuses(gptq_sweep_of(unrelated(ones, Format::Float8E5M2), ones, ones),
                      "takes no zero_points"));
}

TEST(Gptq, RoundsEveryTieAsTheCodecDoes) {
  const Array values = around_every_tie(Float32);
  for (const Format format : formats("gptq_sweep")) {
    const Panel panel = unrelated(values, format);
    EXPECT_TRUE(agrees(gptq_sweep_of(panel, {Float32, panel.weight.shape(), {1}})));
  }
}

TEST(Gptq, EveryShapeAtEveryAlignment) {
  for (const int64_t columns : {int64_t{1}, int64_t{7}, kMaxPanelColumns}) {
    for (const int64_t rows : {0, 1, 31, 32, 33, 70}) {
      const Panel panel = panel_for(bell(Float32, {columns, rows}), Format::Int4);
      const Array scale = uniform(Float32, {columns, rows}, 0.1, 0.5);
      ASSERT_TRUE(agrees(gptq_sweep_of(panel, scale), every_alignment()));
      ASSERT_TRUE(agrees(gptq_search_of(panel, scale.resized({2, rows})), every_alignment()));
      const Array zero_points = whole_numbers(Float32, {columns, rows}, -8, 7);
      ASSERT_TRUE(agrees(gptq_sweep_of(panel, scale, zero_points), aligned_and_not()));
    }
  }
}

TEST(Gptq, AnyValuesOnAnyThreads) {
  const Dims shape{64, 530};
  const Array scale = uniform(Float32, shape, 0, 1);
  for (const Array& weight : {bell(Float32, shape), random_bits(Float32, shape)}) {
    const Panel panel = panel_for(weight, Format::Float4E2M1FN);
    EXPECT_TRUE(agrees_on_any_threads(gptq_sweep_of(panel, scale)));
    EXPECT_TRUE(agrees_on_any_threads(gptq_search_of(panel, scale.resized({5, shape[1]}))));
  }
}

TEST(Gptq, RefusesWhatItCannotSweep) {
  const Panel good = three_columns();
  const Array ones{Float32, {3, 1}, {1}};
  const auto with = [&](const Array& carried, const Array& factor, Format format = Format::Int4) {
    return gptq_sweep_of({good.weight, carried, factor, format}, ones);
  };
  EXPECT_TRUE(refuses(with(good.factor, good.factor), "carried must have shape [3, 1]"));
  EXPECT_TRUE(refuses(with(ones, ones), "factor must have shape [3, 3]"));
  EXPECT_TRUE(refuses(with(ones, Array({Float32, {3, 3}})), "finite and positive, not 0"));
  EXPECT_TRUE(refuses(with(ones, good.factor, Format::HiFloat8), "not hifloat8"));
  EXPECT_TRUE(refuses(gptq_sweep_of(good, {Float32, {3, 1}, {1, -2}}), "not negative, not -2"));
  EXPECT_TRUE(refuses(gptq_search_of(good, {Float32, {1, 1}, {kInf}}), "scales must be finite"));
  EXPECT_TRUE(refuses(gptq_search_of(good, good.factor), "candidates must have shape [3, 1]"));
  const Array wide({Float32, {kMaxPanelColumns + 1, 1}});
  EXPECT_TRUE(refuses(gptq_sweep_of(panel_for(wide, Format::Int4), wide), "1 to 128 columns"));
}

}  // namespace
}  // namespace lowcast::test
