#include <algorithm>

#include "harness/harness.h"

namespace lowcast::test {
namespace {

using enum DType;

/// The one candidate is the starting range itself.
IfmrOptions no_search(double percentile) {
  return {.min_percentile = percentile,
          .max_percentile = percentile,
          .search_start = 1,
          .search_end = 1.1F,
          .search_step = 1};
}

/// With one candidate there is no choice, and so no allowance for rounding.
Operation exactly(Operation operation) {
  operation.close_enough = nullptr;
  return operation;
}

/// Shapes of data on which bounds and shortcuts could go wrong.
std::vector<Array> distributions(DType dtype, int64_t size) {
  const Array ordinary = bell(dtype, {size});
  Array rectified = ordinary;
  Array heavy_tailed = ordinary;
  Array one_outlier = ordinary;
  for (int64_t i = 0; i < size; ++i) {
    rectified.set(i, std::max(ordinary[i], 0.0));
    heavy_tailed.set(i, ordinary[i] * ordinary[i] * ordinary[i]);
  }
  one_outlier.set(size / 2, 6e4);
  return {ordinary,
          rectified,
          heavy_tailed,
          one_outlier,
          uniform(dtype, {size}, -3, -1),
          uniform(dtype, {size}, 1000, 1000.5),
          uniform(dtype, {size}, -1.0001, 1.0001),
          whole_numbers(dtype, {size}, -100, 155),
          bell(dtype, {size}, 2e-6),
          {dtype, {size}, {0.3, -0.7, 0.1}},
          {dtype, {size}, {5.1}},
          {dtype, {size}, {0, -0.0}}};
}

TEST(Ifmr, ChoosesALeastLossOnEveryDistribution) {
  for (const DType dtype : kInputTypes) {
    for (const Array& data : distributions(dtype, 3001)) {
      for (const int bits : {2, 4, 8, 10, 11, 16}) {
        const bool with_offset = (bits / 2 + size_of(dtype) / 4) % 2 == 0;
        EXPECT_TRUE(agrees(ifmr_of(data, {.with_offset = with_offset, .bits = bits})));
      }
      EXPECT_TRUE(agrees(ifmr_of(data, {.min_percentile = 0.9, .max_percentile = 0.99})));
    }
  }
}

TEST(Ifmr, TellsCloseCandidatesApart) {
  const IfmrOptions fine{.search_start = 0.98F, .search_end = 1.02F, .search_step = 1e-5F};
  for (const Array& data : distributions(Float32, 300)) EXPECT_TRUE(agrees(ifmr_of(data, fine)));
}

TEST(Ifmr, DataOfAnyMagnitude) {
  for (const DType dtype : {Float32, BFloat16}) {
    for (const double limit : {1e-42, 1e-38, 1e-20, 1e-4, 1e15, 1e20, 3.3e38}) {
      const Array data = uniform(dtype, {1000}, -limit, limit);
      for (const int bits : {2, 8, 12}) {
        EXPECT_TRUE(agrees(ifmr_of(data, {.bits = bits})));
        EXPECT_TRUE(agrees(ifmr_of(data, {.with_offset = false, .bits = bits})));
      }
    }
  }
}

TEST(Ifmr, OnlyAscendsRuleReplacesATinyScale) {
  const Array data = floats({-55 * 0x1p-30, 200 * 0x1p-30});
  IfmrOptions options = no_search(1);
  EXPECT_TRUE(yields(ifmr_of(data, options), {{0x1p-30}, {55 - 128}}));
  options.ascend_epsilon = true;
  EXPECT_TRUE(yields(ifmr_of(data, options), {{1}, {-128}}));
}

TEST(Ifmr, TheOffsetOfADenormalScaleFitsItsBits) {
  EXPECT_TRUE(yields(ifmr_of(floats({-300 * 0x1p-149}), no_search(1)), {{0x1p-149}, {127}}));
}

TEST(Ifmr, EveryFiniteHalfValue) {
  for (const DType dtype : kHalfTypes) {
    const Array data = finite_only(every_pattern(dtype));
    EXPECT_TRUE(agrees(ifmr_of(data)));
    EXPECT_TRUE(agrees(ifmr_of(data, {.min_percentile = 0.8, .max_percentile = 0.9, .bits = 12})));
  }
}

TEST(Ifmr, EveryLengthAtEveryAlignment) {
  // A call clears megabytes of counters, so each length gets one type and one placement.
  const Placements placements = every_alignment();
  for (const int64_t length : lengths()) {
    const Array data = bell(kInputTypes[length % 4], {length}, 1, length);
    ASSERT_TRUE(agrees(ifmr_of(data, {.bits = 12}), {placements[length / 4 % 4]}));
  }
}

TEST(Ifmr, StartsFromExactOrderStatistics) {
  for (const DType dtype : {Float32, Float16}) {
    for (const Array& data : distributions(dtype, 5000)) {
      for (const double percentile : {0.51, 0.9, 0.9995, 1.0}) {
        EXPECT_TRUE(agrees(exactly(ifmr_of(data, no_search(percentile)))));
      }
    }
  }
  // The second smallest and the second largest of these eight are 255 apart.
  EXPECT_TRUE(yields(ifmr_of(floats({900, 0, -55, 1, 200, 2, -900, 3}), no_search(0.75)),
                     {{1}, {55 - 128}}));
}

TEST(Ifmr, AnyThreads) {
  for (const DType dtype : {Float32, BFloat16}) {
    const Array data = bell(dtype, {800'003});
    EXPECT_TRUE(agrees_on_any_threads(ifmr_of(data, {.search_step = 0.05F})));
    EXPECT_TRUE(agrees_on_any_threads(ifmr_of(data, {.search_step = 0.05F, .bits = 14})));
    EXPECT_TRUE(agrees_on_any_threads(exactly(ifmr_of(data, no_search(0.7)))));
  }
}

TEST(Ifmr, AnExecutorThatCannotCountItsThreads) {
  // std::thread::hardware_concurrency() may return 0.
  ScrambledExecutor executor(0);
  const Operation operation = ifmr_of(bell(Float32, {100}));
  EXPECT_TRUE(same_bytes(run(operation, {.executor = &executor}), run(operation)));
}

TEST(Ifmr, CountsMoreValuesThanOneThreadsCountersHold) {
  // One thread takes two rounds over these, and eight take one.
  constexpr int64_t kRound = 1 << 25;
  const Array late = bell(Float16, {1 << 20}, 3);
  Array data = bell(Float16, {10'007}).resized({kRound + late.size()});
  for (int64_t i = 0; i < late.size(); ++i) data.set(kRound + i, late[i]);

  const Operation operation = ifmr_of(data, {.min_percentile = 0.99, .max_percentile = 0.99});
  ScrambledExecutor one(1);
  ScrambledExecutor eight(8);
  EXPECT_TRUE(same_bytes(run(operation, {.executor = &one}), run(operation, {.executor = &eight})));
}

TEST(Ifmr, StartsFromAHistogram) {
  const Array data = uniform(Float32, {100}, -255, 765);
  // One of the four totals is under 20% and three are under 80%: the range is [-255, 255].
  IfmrOptions options = no_search(0.8);
  options.histogram = {-510, 510};
  for (const DType dtype : {Int32, Int64}) {
    const Array cumsum(dtype, {4}, {10, 50, 70, 100});
    EXPECT_TRUE(yields(ifmr_of(data, options, cumsum), {{2}, {0}}));
    EXPECT_TRUE(agrees(ifmr_of(data, {.histogram = options.histogram}, cumsum), every_striding()));
  }
}

TEST(Ifmr, ConstantAndVeryWideDataGetAUsableScale) {
  EXPECT_TRUE(yields(ifmr_of({Float32, {8}, {0}}), {{1}, {-128}}));
  EXPECT_TRUE(yields(ifmr_of(floats({-0x1p127, 0x1p127}), no_search(1)), {{0x1p128 / 255}}));
}

TEST(Ifmr, RefusesDataThatIsEmptyOrNotFinite) {
  EXPECT_TRUE(refuses(ifmr_of(bell(Float32, {0, 3})), "data is empty"));
  for (const DType dtype : kInputTypes) {
    for (const double bad : {kInf, -kInf, kNaN, -kNaN}) {
      Array data = bell(dtype, {100});
      data.set(99, bad);
      EXPECT_TRUE(refuses(ifmr_of(data), "data must be finite"));
    }
  }
  EXPECT_TRUE(refuses(ifmr_of({Float64, {2}, {1, 1e300}}), "data must be finite"));
}

TEST(Ifmr, RefusesBadOptions) {
  const Array data = bell(Float32, {10});
  EXPECT_TRUE(refuses(ifmr_of(data, {.min_percentile = 0.5}), "min_percentile"));
  EXPECT_TRUE(refuses(ifmr_of(data, {.max_percentile = 1.0000001}), "not 1.0000001"));
  EXPECT_TRUE(refuses(ifmr_of(data, {.max_percentile = kNaN}), "max_percentile"));
  EXPECT_TRUE(refuses(ifmr_of(data, {.search_start = 0}), "search_start"));
  EXPECT_TRUE(refuses(ifmr_of(data, {.search_end = 0.7F}), "search_end"));
  EXPECT_TRUE(refuses(ifmr_of(data, {.search_step = 0}), "search_step"));
  EXPECT_TRUE(refuses(ifmr_of(data, {.search_start = 1, .search_end = 4097, .search_step = 1}),
                      "4097 candidates"));
  EXPECT_TRUE(refuses(ifmr_of(data, {.bits = 1}), "bits must be from 2 to 16, not 1"));
  EXPECT_TRUE(refuses(ifmr_of(data, {.bits = 17}), "not 17"));
  EXPECT_TRUE(refuses(ifmr_of(data, {IfmrHistogram{1, -1}}, int32s({10})), "in order"));
  EXPECT_TRUE(refuses(ifmr_of(data, {IfmrHistogram{-1, 1}}, int32s({7, 6})), "must not decrease"));
  EXPECT_TRUE(refuses(ifmr_of(data, {IfmrHistogram{-1, 1}}, floats({10})), "not float32"));
}

}  // namespace
}  // namespace lowcast::test
