#include "harness/fused.h"

#include <cfloat>
#include <cmath>

#include "harness/harness.h"

namespace lowcast::test {
namespace {

using enum DType;
using enum RowQuantMode;

constexpr std::array kGates{Gate::Left, Gate::Right, Gate::Even};

/// One of each mode, for rows of `length`.
class Quantizers {
 public:
  Quantizers(int64_t rows, int64_t length)
      : ends_(int32s({1, 1, static_cast<double>(rows)})),
        factors_(uniform(BFloat16, {3, length}, 0.5, 40)),
        offsets_(uniform(Float32, {length}, -9, 9)) {}

  std::vector<RowQuantOptions> all() const {
    const bool packs = offsets_.size() % 2 == 0;
    return {{},
            {.format = packs ? Format::Int4 : Format::HiFloat8,
             .round_first = true,
             .smooth_scales = factors_.view(),
             .group_index = ends_.view()},
            {.mode = Static,
             .group_index = ends_.view(),
             .scale = factors_.view(),
             .offset = offsets_.view()},
            {.format = packs ? Format::Float4E2M1FN : Format::Float8E4M3FN, .mode = Mx}};
  }

 private:
  Array ends_;
  Array factors_;
  Array offsets_;
};

TEST(RmsNorm, DividesTheUnroundedSumByItsRootMeanSquare) {
  const Array x{Float32, {2, 2}, {1, -5, 0, 0}};
  const Array residual{Float32, {2, 2}, {1, 3, 0, 0}};
  const Array weight = floats({3, 6});
  const Array bias = floats({0.25, 0});
  EXPECT_TRUE(yields(rms_norm_of(x, {weight.view(), bias.view(), residual.view(), 0x1p-40F}),
                     {{3.25, -6, 0.25, 0}, {2, -2, 0, 0}, {0.5, 0x1p20}}));
  // 257 is no bfloat16.
  const Array one{BFloat16, {1}, {1}};
  EXPECT_TRUE(yields(rms_norm_of({BFloat16, {1}, {256}}, {.residual = one.view(), .eps = 0}),
                     {{1}, {256}, {1 / 257.0F}}));
}

TEST(RmsNorm, SquaresNeitherOverflowNorVanish) {
  for (const double size : {0x1p126, 0x1p-126}) {
    EXPECT_TRUE(
        yields(rms_norm_of({Float32, {100}, {size, -size}}, {.eps = 0}), {{1, -1}, {1 / size}}));
  }
}

TEST(RmsNorm, ANanOrAnInfSpoilsOnlyItsOwnRow) {
  EXPECT_TRUE(yields(rms_norm_of({Float32, {3, 2}, {kNaN, 1, 2, 2, kInf, 1}}, {.eps = 0}),
                     {{kNaN, kNaN, 1, 1, kNaN, 0}, {kNaN, 0.5, 0}}));
}

TEST(Swiglu, FindsItsGatesAndClips) {
  // The sigmoid of a large gate is 1.
  const Array x = floats({40, 50, 60, 70});
  EXPECT_TRUE(yields(swiglu_of(x, {.up_bias = 1}), {{40 * 61, 50 * 71}}));
  EXPECT_TRUE(yields(swiglu_of(x, {.gate = Gate::Right, .up_bias = 1}), {{60 * 41, 70 * 51}}));
  EXPECT_TRUE(yields(swiglu_of(x, {.gate = Gate::Even, .up_bias = 1}), {{40 * 51, 60 * 71}}));
  EXPECT_TRUE(yields(swiglu_of(floats({9, 4, kNaN, 9, 9, -9, 1, kNaN}), {.alpha = 9, .limit = 7}),
                     {{49, -28, kNaN, kNaN}}));
}

TEST(Swiglu, GatesAtTheEndsOfTheRange) {
  const Array x{
      Float32, {7, 2}, {kInf, 1, FLT_MAX, 1, 0x1p-140, 1, -0.0, 1, -89, 1, -FLT_MAX, 1, -kInf, 1}};
  EXPECT_TRUE(yields(swiglu_of(x), {{kInf, FLT_MAX, 0x1p-141, -0.0, -0.0, -0.0, kNaN}}));
}

TEST(Swiglu, IsWithinAFewStepsOfTheExactValue) {
  const Array gates = finite_only(around_every_tie(Float32));
  Array x{Float32, {gates.size(), 2}, {1}};
  for (int64_t i = 0; i < gates.size(); ++i) x.set(2 * i, gates[i]);
  const Operation operation = swiglu_of(x.resized({x.size()}), {.gate = Gate::Even});
  ASSERT_TRUE(agrees(operation));
  const Array y = run(operation)[0];
  for (int64_t i = 0; i < gates.size(); ++i) {
    if (gates[i] < -88) continue;
    const double exact = gates[i] / (1 + std::exp(-gates[i]));
    ASSERT_NEAR(y[i], exact, 3 * FLT_EPSILON * std::abs(exact) + FLT_TRUE_MIN) << gates[i];
  }
}

TEST(Swiglu, ScalesTheSumsOfEachExpert) {
  const Array x{Int32, {2, 2}, {INT32_MAX, 3, 99, 3}};
  const Array bias{Int32, {2}, {1, -1}};
  const Array weight_scale{Float32, {3, 2}, {0x1p-26, 1, 9, 9, 0.5, 0.25}};
  const Array ends = int32s({1, 1, 2});
  const Array token_scale = floats({1, 2});
  const Array one = floats({1});
  EXPECT_TRUE(
      yields(swiglu_of(x, {}, {{.mode = Static, .group_index = ends.view(), .scale = one.view()}},
                       {bias.view(), weight_scale.view(), token_scale.view()}),
             {{64, 100}}));
}

TEST(Fused, RoundingFirstGivesTheBytesOfTwoCalls) {
  const Array factors = uniform(Float32, {150}, 0.01, 2);
  for (const DType dtype : kInputTypes) {
    const Array x = bell(dtype, {5, 300});
    const Array y = run(swiglu_of(x))[0];
    const auto same = [&](RowQuantOptions quant, const Operation& second) {
      quant.round_first = true;
      return same_bytes(run(swiglu_of(x, {}, quant)), run(second));
    };
    EXPECT_TRUE(same({.smooth_scales = factors.view()}, dynamic_quant_of(y, {}, factors)));
    EXPECT_TRUE(
        same({.mode = Static, .scale = factors.view(), .offset = factors.view(), .divide = true},
             scale_cast_of(y, {factors, factors}, {.divide = true})));
    EXPECT_TRUE(
        same({.format = Format::Float8E5M2, .mode = Mx, .scale_rule = MxScaleRule::Ceil},
             mx_quant_of(y, {.format = Format::Float8E5M2, .scale_rule = MxScaleRule::Ceil})));
  }
}

void expect_agreement(DType dtype, int64_t rows, int64_t length, const Placements& placements) {
  const Array x = bell(dtype, {rows, length});
  const Array residual = bell(dtype, {rows, length}, 3, /*seed=*/7);
  const Array weight = uniform(Float16, {length}, -2, 2);
  const RmsNormOptions norm{weight.view(), weight.view(), residual.view()};
  const Array pairs = bell(dtype, {rows, 2 * length}, 3);
  const Array sums = whole_numbers(Int32, pairs.shape(), -1e8, 1e8);
  const Array bias = whole_numbers(Int32, {2 * length}, -1e8, 1e8);
  const Array scale = uniform(Float32, {2 * length}, 0, 1e-7);
  const SwigluOptions gating{kGates[length / 4 % 3], 1.7F, length % 5 == 0 ? 2 : INFINITY, 1};

  std::vector operations{rms_norm_of(x), rms_norm_of(x, norm), swiglu_of(pairs, gating),
                         swiglu_of(sums, gating, RowQuantOptions{}, {bias.view(), scale.view()})};
  const Quantizers quantizers(rows, length);
  for (const RowQuantOptions& quant : quantizers.all()) {
    operations.push_back(rms_norm_of(x, norm, quant));
    operations.push_back(swiglu_of(pairs, gating, quant));
  }
  for (const Operation& operation : operations) ASSERT_TRUE(agrees(operation, placements));
}

TEST(Fused, EveryLengthAtEveryAlignment) {
  for (const int64_t length : lengths()) {
    expect_agreement(kInputTypes[(length + length / 12) % 4], 2, length, every_alignment());
  }
}

TEST(Fused, RowsTooLongToKeep) {
  expect_agreement(BFloat16, 2, 2 * 32768 + 6, {Placement{}});
  expect_agreement(Float64, 2, 32768 + 1001, {Placement{}});
}

TEST(Fused, AnyBitsOnAnyThreads) {
  for (const DType dtype : kOutputTypes) {
    // Some rows of the second have no NaN, so that their other values count.
    for (const Array& x : {random_bits(dtype, {350, 400}), random_bits(dtype, {7000, 20})}) {
      const Array residual = random_bits(dtype, x.shape(), /*seed=*/9);
      EXPECT_TRUE(agrees_on_any_threads(swiglu_of(x), {Placement{}}, {3}));
      EXPECT_TRUE(agrees_on_any_threads(swiglu_of(x, {.limit = 1e30F}, RowQuantOptions{}),
                                        {Placement{}}, {3}));
      EXPECT_TRUE(agrees_on_any_threads(
          rms_norm_of(x, {.residual = residual.view()}, RowQuantOptions{}), {Placement{}}, {3}));
    }
  }
}

TEST(Fused, OutputsThatAreStreamed) {
  const Array x = bell(Float32, {10'007}).resized({kStreamedBytes / 4 / 1024, 1024});
  const Array scale = floats({1e6});
  const RowQuantOptions wide{.format = Format::Int32, .mode = Static, .scale = scale.view()};
  EXPECT_TRUE(agrees(rms_norm_of(x, {.residual = x.view()}), aligned_and_not()));
  EXPECT_TRUE(agrees(rms_norm_of(x, {}, wide)));
}

TEST(Fused, EmptyTensors) {
  EXPECT_TRUE(
      yields(rms_norm_of(Array({Float32, {2, 0}}), {}, RowQuantOptions{}), {{0}, {0}, {0}}));
  EXPECT_TRUE(agrees(swiglu_of(Array({BFloat16, {0, 8}}), {}, RowQuantOptions{})));
}

TEST(Fused, RefusesWhatItWouldIgnoreOrMisread) {
  const Array x({Float32, {3, 4}});
  const Array sums({Int32, {3, 4}});
  const Array three = floats({1, 2, 3});
  const Array four = floats({1, 2, 3, 4});
  const Array ends = int32s({1, 2});
  EXPECT_TRUE(refuses(rms_norm_of(x, {three.view()}), "weight must have shape [4]"));
  EXPECT_TRUE(refuses(rms_norm_of(x, {.residual = four.view()}), "residual must have x's shape"));
  EXPECT_TRUE(refuses(rms_norm_of(x, {.eps = -1}), "eps must be finite and not negative, not -1"));
  EXPECT_TRUE(refuses(rms_norm_of(x, {}, {{.group_index = ends.view()}}), "row count 3, not 2"));
  EXPECT_TRUE(refuses(swiglu_of(x, {.alpha = 0}), "alpha must be finite and positive"));
  EXPECT_TRUE(refuses(swiglu_of(x, {.limit = NAN}), "limit must be positive"));
  EXPECT_TRUE(refuses(swiglu_of(sums, {}, RowQuantOptions{}), "int32 needs a weight_scale"));
  EXPECT_TRUE(refuses(swiglu_of(x, {}, RowQuantOptions{}, {.token_scale = three.view()}),
                      "need an x of int32, not float32"));
  EXPECT_TRUE(refuses(swiglu_of(sums, {}, RowQuantOptions{}, {{}, four.view(), four.view()}),
                      "token_scale must have shape [3]"));
  EXPECT_TRUE(throws([&] { swiglu_of(three); }, "swiglu: each gate has a value"));
  EXPECT_TRUE(throws([&] { swiglu_of(x, {}, {{.mode = Static}}); }, "static needs a scale"));
  EXPECT_TRUE(throws([&] { swiglu_of(x, {}, {{.mode = Mx}}); }, "in mode mx, not int8"));
  EXPECT_TRUE(
      throws([&] { swiglu_of(x, {}, {{.divide = true}}); }, "divide needs the mode static"));
  EXPECT_TRUE(throws([&] { swiglu_of(x, {}, {{.smooth_scales = four.view()}}); }, "shape [2]"));
  for (const Operation& operation : {rms_norm_of(x), swiglu_of(x)}) {
    EXPECT_TRUE(throws([&] { run(operation, {.cuda = CudaContext{}}); }, "on the host alone"));
  }
}

}  // namespace
}  // namespace lowcast::test
