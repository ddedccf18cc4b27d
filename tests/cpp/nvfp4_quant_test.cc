// nvfp4_quant, and global scales in the operators that take a quantized tensor.
#include <cmath>

#include "harness/harness.h"

namespace lowcast::test {
namespace {

using enum DType;

constexpr std::array kModes{Nvfp4QuantOptions{}, Nvfp4QuantOptions{.search = true},
                            Nvfp4QuantOptions{0.0123F}, Nvfp4QuantOptions{0.0123F, true}};

/// One block that begins with these values.
Array block_of(std::vector<double> values) {
  values.resize(kNvfp4BlockSize);
  return floats(values);
}

/// Random values whose size changes by `binades` from the first element to the last.
Array sloping(DType dtype, int64_t size, int binades) {
  Array x = bell(dtype, {size});
  for (int64_t i = 0; i < size; ++i)
    x.set(i, std::ldexp(x[i], static_cast<int>(binades * i / size)));
  return x;
}

TEST(Nvfp4Quant, CodesComeFromTheRoundedScale) {
  // 6.3 / 6 rounds to the scale 1, whose code is 0x38. Under 1.05, 5.1 would become 4.
  EXPECT_TRUE(yields(nvfp4_quant_of(block_of({6.3, 5.1, -0.25, 0.75}), {1.0F}),
                     {{0x77, 0x28, 0, 0, 0, 0, 0, 0}, {0x38}, {1}}));
}

TEST(Nvfp4Quant, TheSearchPutsTheGreatestValueOnFourWhereThatIsExact) {
  const Array x = block_of({6, 4.5});
  EXPECT_TRUE(yields(nvfp4_quant_of(x, {1.0F}), {{0x67, 0, 0, 0, 0, 0, 0, 0}, {0x38}}));
  EXPECT_TRUE(yields(nvfp4_quant_of(x, {1.0F, true}), {{0x56, 0, 0, 0, 0, 0, 0, 0}, {0x3C}}));
}

TEST(Nvfp4Quant, AScaleIsPositiveAndNaNOnlyForABlockThatIsNotFinite) {
  const Array x{Float32, {5, 2}, {0, 0, 1e-30, 0, 1536, 0, kInf, 1, 1, kNaN}};
  for (const bool search : {false, true}) {
    EXPECT_TRUE(yields(nvfp4_quant_of(x, {.search = search}),
                       {{0, 0, 7, 0, 0}, {1, 1, 0x78, 0x7F, 0x7F}, {1}}));
  }
  EXPECT_TRUE(yields(nvfp4_quant_of(floats({1e9, 0}), {1.0F}), {{7}, {0x7E}}));
}

TEST(Nvfp4Quant, TheGlobalScaleIsAPowerOfTwo) {
  EXPECT_EQ(nvfp4_global_scale(1536), 1);
  EXPECT_EQ(nvfp4_global_scale(1537), 2);
  EXPECT_EQ(nvfp4_global_scale(0), 1);
  EXPECT_EQ(nvfp4_global_scale(1e-44F), 0x1p-117F);
  EXPECT_EQ(nvfp4_global_scale(std::numeric_limits<float>::max()), 0x1p118F);
  EXPECT_TRUE(throws([] { nvfp4_global_scale(-1); }, "not negative, not -1"));
}

TEST(Nvfp4Quant, EveryHalfValueAndEveryTie) {
  for (const Array& x :
       {every_pattern(Float16), every_pattern(BFloat16), around_every_tie(Float32)}) {
    for (const auto& options : kModes) EXPECT_TRUE(agrees(nvfp4_quant_of(x, options)));
    for (const float extreme : {0x1p-117F, 0x1p118F}) {
      EXPECT_TRUE(agrees(nvfp4_quant_of(x, {extreme})));
    }
  }
}

TEST(Nvfp4Quant, EveryLengthAtEveryAlignment) {
  for (const int64_t length : lengths(Format::Float4E2M1FN)) {
    const Array x = bell(kInputTypes[length / 2 % 3], {3, length}, 1, length);
    ASSERT_TRUE(agrees(nvfp4_quant_of(x), every_alignment()));
    ASSERT_TRUE(agrees(nvfp4_quant_of(x, {.search = true}), aligned_and_not()));
  }
}

/// Parts are encoded under global scales of their own, and some must then be done again.
TEST(Nvfp4Quant, ValuesOfVeryUnequalSizeOnAnyThreads) {
  for (const auto& [dtype, binades] :
       {std::pair{Float16, -22}, {BFloat16, 20}, {Float32, -150}, {Float64, 9}}) {
    Array x = sloping(dtype, 140'000, binades);
    for (int64_t i = 8000; i < 13'000; ++i) x.set(i, 0);
    x.set(70'001, kNaN);
    EXPECT_TRUE(agrees_on_any_threads(nvfp4_quant_of(x), aligned_and_not(), {3}));
  }
  EXPECT_TRUE(
      agrees_on_any_threads(nvfp4_quant_of(sloping(BFloat16, 140'000, 20), {.search = true})));
}

TEST(Nvfp4Quant, StreamedOutput) {
  const Array x = bell(BFloat16, {4096 * 3}).resized({2 * kStreamedBytes});
  const Results tile = run(nvfp4_quant_of(x.resized({4096 * 3})), kReference);
  const Operation whole = nvfp4_quant_of(x);
  EXPECT_TRUE(same_bytes(run(whole), {tile[0].resized(whole.outputs[0].shape),
                                      tile[1].resized(whole.outputs[1].shape), tile[2]}));
}

TEST(Nvfp4Quant, RefusesBadArguments) {
  for (const float bad : {0.0F, -1.0F, 1e-38F, 1e38F, static_cast<float>(kNaN)}) {
    EXPECT_TRUE(throws([&] { nvfp4_quant_spec({Float32, {4}}, {bad}); }, "global_scale must be"));
  }
  EXPECT_TRUE(throws([] { nvfp4_quant_spec({Float32, {3}}, {}); }, "even"));
  EXPECT_TRUE(throws([] { nvfp4_quant_spec({Float32, {}}, {}); }, "rank"));
  const Array x = bell(Float32, {16});
  QuantizedTensor q(nvfp4_quant_spec(x.spec(), {}));
  MutableQuantizedView out = q.mutable_view();
  out.global_scale.reset();
  EXPECT_TRUE(throws([&] { nvfp4_quant({}, x.view(), {}, out); }, "has no global_scale"));
}

TEST(GlobalScale, MultipliesEveryKindOfScale) {
  // Each of these scales is 2.
  for (const Array& scale :
       {floats({2}), Array(Float8E8M0, {1}, {128}), Array(Float8E4M3, {1}, {0x40})}) {
    const Scales scales{Format::Int8, scale, int32s({1}), {}, floats({0.25})};
    EXPECT_TRUE(yields(dequantize_of({Int8, {2}, {4, -1}}, scales), {{1.5, -1}}));
    EXPECT_TRUE(yields(quantize_of(floats({1.5, -1}), scales), {{4, -1}}));
    EXPECT_TRUE(
        yields(squared_error_of(floats({1.5, 1}), {Int8, {2}, {4, -1}}, scales), {{3.25, 4}}));
    const QuantizedTensor empty = empty_quantized({2}, scales.view());
    EXPECT_TRUE(empty.global_scale().has_value());
  }
}

TEST(GlobalScale, AnyE4M3ScalesInShortBlocks) {
  for (const Dims& shape : {Dims{5, 48}, Dims{3, 1368}, Dims{35, 4112}}) {
    Scales scales = scales_for(Format::Float4E2M1FN, shape, Granularity::per_block({16}));
    scales.scale = random_bits(Float8E4M3, scales.scale.shape());
    const Array codes = random_codes(scales.format, shape);
    EXPECT_TRUE(agrees(dequantize_of(codes, scales)));
    scales.global_scale = floats({1e-3});
    for (const DType dtype : kOutputTypes) {
      EXPECT_TRUE(agrees(dequantize_of(codes, scales, dtype), aligned_and_not()));
    }
  }
}

TEST(GlobalScale, IsOneNumberThatCanBeDividedBy) {
  const auto with = [](const Array& scale, const Array& global_scale) {
    return quantize_of(floats({1}), {Format::Int8, scale, {}, {}, global_scale});
  };
  EXPECT_TRUE(refuses(with(floats({1}), floats({0})), "global_scale must be finite and positive"));
  EXPECT_TRUE(refuses(with(floats({1}), floats({1, 2})), "global_scale must be one value"));
  EXPECT_TRUE(refuses(with(floats({1e30}), floats({1e30})), "scale * global_scale must be"));
  EXPECT_TRUE(refuses(with({Float8E4M3, {1}, {0x7F}}, floats({1})), "finite and positive"));
}

}  // namespace
}  // namespace lowcast::test
