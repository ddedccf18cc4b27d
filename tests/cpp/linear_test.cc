#include <cmath>

#include "harness/harness.h"
#include "harness/products.h"

namespace lowcast::test {
namespace {

using enum DType;

constexpr std::array kModes{Activations::Float, Activations::Int8, Activations::Int8Blocks};

Weight filled(Format format, int64_t rows, int64_t columns, const std::vector<double>& bytes) {
  const FormatInfo info = format_info(format);
  return {Array(info.storage, {rows, columns * info.bits / 8}, bytes), {format, floats({1})}};
}

Array some_rows(const Array& x, int64_t first, int64_t count) {
  const int64_t columns = x.shape()[1];
  Array rows({x.dtype(), {count, columns}});
  for (int64_t i = 0; i < rows.size(); ++i) rows.set(i, x[first * columns + i]);
  return rows;
}

TEST(Linear, MultipliesByTheTransposeAndAddsTheBias) {
  const Weight weight{
      Array(Int8, {2, 3}, {1, 2, 3, -4, 5, -128}),
      {Format::Int8, floats({0.5, 2}), int32s({1, 0}), Granularity::per_channel(0)}};
  const Array x{Float32, {1, 2, 3}, {127, 0, -1, 0, 254, 2}};
  for (const Activations mode : kModes) {
    EXPECT_TRUE(yields(linear_of(x, weight, mode, floats({10, -10})), {{9, -770, 139, 2018}}));
  }
}

TEST(Linear, IsCloseToTheProductInDoubles) {
  const Array x = bell(Float32, {3, 330});
  for (const WeightKind& kind : weight_kinds()) {
    const Weight weight = weight_for(kind, 21, 330);
    const Array values = values_of(weight);
    for (const Activations mode : kModes) {
      const Operation operation = linear_of(x, weight, mode);
      const Array y = run(operation)[0];
      double signal = 0;
      double noise = 0;
      for (int64_t i = 0; i < y.size(); ++i) {
        double sum = 0;
        for (int64_t k = 0; k < 330; ++k) sum += x[i / 21 * 330 + k] * values[i % 21 * 330 + k];
        signal += sum * sum;
        noise += (y[i] - sum) * (y[i] - sum);
      }
      EXPECT_LT(std::sqrt(noise / signal), mode == Activations::Float ? 1e-5 : 0.15)
          << describe(operation);
    }
  }
}

TEST(Linear, EveryKindOfWeightInEveryModeAndTile) {
  for (const WeightKind& kind : weight_kinds()) {
    for (const Activations mode : kModes) {
      for (const auto& [tokens, rows, columns] :
           {std::tuple{1, 49, 270}, {2, 16, 64}, {23, 17, 150}, {3, 1, 2}}) {
        const Operation operation =
            linear_of(bell(Float32, {tokens, columns}), weight_for(kind, rows, columns), mode,
                      bell(BFloat16, {rows}));
        ASSERT_TRUE(agrees(operation));
      }
    }
  }
}

// AMX takes 16 or 32 tokens by one panel or two, and 32 or 64 columns at a time.
TEST(Linear, ManyTokensInEveryShapeOfSquares) {
  for (const WeightKind& kind : weight_kinds()) {
    for (const Activations mode : {Activations::Int8, Activations::Int8Blocks}) {
      for (const auto& [tokens, rows, columns] :
           {std::tuple{9, 33, 64}, {16, 130, 40}, {17, 1, 150}, {33, 70, 136}, {100, 17, 200}}) {
        ASSERT_TRUE(agrees(
            linear_of(bell(Float32, {tokens, columns}), weight_for(kind, rows, columns), mode)));
      }
    }
  }
}

TEST(Linear, EveryLengthAndTypeAtEveryAlignment) {
  for (int64_t columns = 1; columns <= 70; ++columns) {
    const Format format = columns % 2 == 0 ? Format::Int4 : Format::Int8;
    const Weight weight =
        weight_for({format, Granularity::per_block({1, 16})}, columns % 19 + 1, columns);
    const Array x = bell(kInputTypes[columns % 4], {3, columns});
    ASSERT_TRUE(agrees(linear_of(x, weight, kModes[columns % 3]), every_alignment()));
  }
}

TEST(Linear, RowsLongerThanAChunk) {
  for (const WeightKind& kind : weight_kinds()) {
    const Weight weight = weight_for(kind, 17, 8300);
    for (const Activations mode : kModes) {
      ASSERT_TRUE(agrees(linear_of(bell(Float32, {1, 8300}), weight, mode)));
    }
    for (const Activations mode : {Activations::Int8, Activations::Int8Blocks}) {
      ASSERT_TRUE(agrees(linear_of(bell(Float32, {9, 2300}), weight_for(kind, 3, 2300), mode)));
    }
  }
}

TEST(Linear, OneTokenBySeveralLongPanels) {
  for (const WeightKind& kind : weight_kinds()) {
    const Weight weight = weight_for(kind, 70, 2100);
    const Array x = uniform(Float32, {1, 2100}, -1, 1);
    for (const Activations mode : kModes) ASSERT_TRUE(agrees(linear_of(x, weight, mode)));
  }
}

TEST(Linear, SumsOfExtremeCodesAreExact) {
  const std::vector<std::vector<double>> patterns{
      {-128}, {127}, {127, -128}, {-128, -128, 127, 127}, {64, 65}};
  for (const auto& codes : patterns) {
    const Array x{Int8, {5, 96}, codes};
    for (const auto& bytes : patterns) {
      double sum = 0;
      for (size_t k = 0; k < 96; ++k) sum += codes[k % codes.size()] * bytes[k % bytes.size()];
      const Weight weight = filled(Format::Int8, 17, 96, bytes);
      ASSERT_TRUE(yields(linear_of_codes(x, Array(Float32, {5}, {1}), weight), {{sum}}));
    }
  }
  for (const double sign : {1, -1}) {
    const Array x{Float32, {13, 96}, {127 * sign}};
    const auto with = [&](Format format, double byte) {
      return linear_of(x, filled(format, 17, 96, {byte}), Activations::Int8Blocks);
    };
    EXPECT_TRUE(yields(with(Format::Int8, -128), {{-128 * 127 * 96 * sign}}));
    EXPECT_TRUE(yields(with(Format::Int4, 0x77), {{7 * 127 * 96 * sign}}));
    EXPECT_TRUE(yields(with(Format::Int4, 0x88), {{-8 * 127 * 96 * sign}}));
    EXPECT_TRUE(yields(with(Format::Float4E2M1FN, 0x77), {{6 * 127 * 96 * sign}}));
    EXPECT_TRUE(yields(with(Format::Float4E2M1FN, 0xFF), {{-6 * 127 * 96 * sign}}));
  }
}

TEST(Linear, SumsTooLongForInt32AreCut) {
  for (const auto& [tokens, columns] :
       {std::pair{1, 131'071}, {1, 140'000}, {3, 131'071}, {3, 140'000}}) {
    const Array one{Float32, {tokens}, {1}};
    const Array x{Int8, {tokens, columns}, {-128}};
    Weight weight = filled(Format::Int8, 1, columns, {-128});
    EXPECT_TRUE(yields(linear_of_codes(x, one, weight), {{0x1p14 * static_cast<double>(columns)}}));
    weight.scales.zero_point = int32s({127});
    EXPECT_GT(run(linear_of_codes(x, one, weight))[0][0], 0.999 * 128 * 255 * columns);
    EXPECT_TRUE(agrees(linear_of_codes(x, one, weight)));
  }
}

TEST(Linear, TinyTokensAgree) {
  for (const double greatest : {1e-43, 2.5e-43, 1e-41, 1e-37}) {
    Weight weight = weight_for({Format::Int8}, 16, 64);
    weight.scales.scale = uniform(Float32, weight.scales.scale.shape(), 1e20, 2e20);
    for (const Activations mode : {Activations::Int8, Activations::Int8Blocks}) {
      EXPECT_TRUE(agrees(linear_of(uniform(Float32, {4, 64}, -greatest, greatest), weight, mode)));
    }
  }
}

TEST(Linear, ATokenDependsOnNoOther) {
  const Array x = bell(Float32, {21, 300});
  for (const WeightKind& kind : weight_kinds()) {
    const Weight weight = weight_for(kind, 35, 300);
    for (const Activations mode : kModes) {
      for (const std::string_view target : targets()) {
        const Array all = run(linear_of(x, weight, mode), {.target = target})[0];
        for (const int64_t count : {1, 2}) {
          const Operation few = linear_of(some_rows(x, 13, count), weight, mode);
          ASSERT_TRUE(same_bytes(run(few, {.target = target}), {some_rows(all, 13, count)}))
              << describe(few) << " on " << target;
        }
      }
    }
  }
}

TEST(Linear, ATokenWithNanOrInfGivesNanAndSpoilsNoOther) {
  Array x = bell(Float32, {4, 70});
  x.set(3, kNaN);
  x.set(2 * 70 + 69, kInf);
  x.set(3 * 70, -kInf);
  for (const WeightKind& kind : weight_kinds()) {
    for (const Activations mode : kModes) {
      const Operation operation = linear_of(x, weight_for(kind, 18, 70), mode);
      ASSERT_TRUE(agrees(operation));
      const Array y = run(operation)[0];
      for (int64_t i = 0; i < y.size(); ++i) {
        ASSERT_EQ(std::isnan(y[i]), i / 18 != 1) << describe(operation) << ", element " << i;
      }
    }
  }
}

TEST(Linear, OnAnyThreads) {
  const WeightKind kind{Format::Int4, Granularity::per_block({1, 32})};
  for (const Activations mode : kModes) {
    EXPECT_TRUE(agrees_on_any_threads(
        linear_of(bell(BFloat16, {1, 512}), weight_for(kind, 1001, 512), mode), {{}}, {3}));
    // More tokens than a batch has.
    EXPECT_TRUE(agrees_on_any_threads(
        linear_of(bell(Float32, {1201, 64}), weight_for(kind, 19, 64), mode), {{}}, {3}));
  }
}

TEST(Linear, EmptyOperands) {
  for (const Activations mode : kModes) {
    const Weight no_columns = filled(Format::Int8, 2, 0, {0});
    EXPECT_TRUE(
        yields(linear_of(Array({Float32, {3, 0}}), no_columns, mode, floats({1, 2})), {{1, 2}}));
    EXPECT_TRUE(agrees(linear_of(Array({Float32, {0, 8}}), weight_for({}, 3, 8), mode)));
    EXPECT_TRUE(agrees(linear_of(bell(Float32, {2, 8}), filled(Format::Int4, 0, 8, {0}), mode)));
  }
}

TEST(Linear, RefusesOperandsThatDoNotFit) {
  const Weight weight = weight_for({}, 3, 8);
  const Array x = bell(Float32, {2, 8});
  const Array codes({Int8, {2, 8}});
  EXPECT_TRUE(throws([&] { linear_of(bell(Float32, {8, 2}), weight, {}); },
                     "linear: the weight's shape is [3, 8], so x's last axis must have 8 values"));
  EXPECT_TRUE(refuses(linear_of(x, weight, {}, floats({1})), "bias must have shape [3], not [1]"));
  EXPECT_TRUE(refuses(linear_of(x, weight, static_cast<Activations>(3)), "no mode number 3"));
  EXPECT_TRUE(refuses(linear_of(codes, weight, {}), "an x that has no token_scale must be"));
  EXPECT_TRUE(refuses(linear_of_codes(x, floats({1, 1}), weight), "must be int8, not float32"));
  EXPECT_TRUE(refuses(linear_of_codes(codes, floats({1}), weight), "each of x's 2 rows"));
}

TEST(GroupedLinear, GivesEachGroupWhatItsWeightWould) {
  const std::vector<double> ends{0, 1, 1, 14, 16, 120, 120};
  const Array x = bell(Float32, {120, 48});
  const Array bias = bell(Float32, {7, 19});
  for (const WeightKind& kind : {weight_kinds().front(), weight_kinds().back()}) {
    std::vector<Weight> weights;
    for (int seed = 1; seed <= 7; ++seed) weights.push_back(weight_for(kind, 19, 48, seed));
    for (const Activations mode : kModes) {
      const Operation grouped = grouped_linear_of(x, weights, int32s(ends), mode, bias);
      ASSERT_TRUE(agrees(grouped, every_striding()));
      const Array y = run(grouped)[0];
      for (size_t i = 1; i < ends.size(); ++i) {
        const auto first = static_cast<int64_t>(ends[i - 1]);
        const auto count = static_cast<int64_t>(ends[i]) - first;
        const Operation one = linear_of(some_rows(x, first, count), weights[i], mode,
                                        some_rows(bias, i, 1).resized({19}));
        ASSERT_TRUE(same_bytes({some_rows(y, first, count)}, run(one))) << "group " << i;
      }
    }
  }
}

TEST(GroupedLinear, GroupsSpanBatchesAndThreads) {
  const std::vector weights{weight_for({}, 19, 64, 1), weight_for({}, 19, 64, 2)};
  EXPECT_TRUE(agrees_on_any_threads(
      grouped_linear_of(bell(Float32, {1300, 64}), weights, int32s({1200, 1300}), Activations::Int8,
                        bell(Float32, {2, 19})),
      {{}}, {3}));
}

TEST(GroupedLinear, RefusesGroupsThatDoNotFit) {
  const Weight weight = weight_for({}, 3, 8);
  const Array x = bell(Float32, {4, 8});
  const auto with = [&](const Weight& second, const std::vector<double>& ends) {
    return grouped_linear_of(x, {weight, second}, int32s(ends), Activations::Int8);
  };
  const PackedWeight packed = pack({}, weight.view());
  const std::array views{packed.view()};
  EXPECT_TRUE(
      throws([&] { grouped_linear_spec({Float32, {4, 5}}, views); }, "grouped_linear: the"));
  EXPECT_TRUE(throws([&] { grouped_linear_spec(x.spec(), {}); }, "must not be empty"));
  EXPECT_TRUE(refuses(with(weight, {4}), "an end for each of the 2 weights"));
  EXPECT_TRUE(refuses(with(weight, {1, 3}), "must be the row count 4, not 3"));
  EXPECT_TRUE(refuses(with(weight, {5, 4}), "must not decrease"));
  EXPECT_TRUE(refuses(with(weight_for({Format::Int8}, 3, 8), {1, 4}), "weight 1, int8 [3, 8]"));
}

}  // namespace
}  // namespace lowcast::test
