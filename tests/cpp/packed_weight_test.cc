#include "harness/harness.h"
#include "harness/products.h"

namespace lowcast::test {
namespace {

using enum DType;

TEST(PackedWeight, UnpacksToTheSameTensorFromAnyMemory) {
  for (const WeightKind& kind : weight_kinds()) {
    for (const auto& [rows, columns] : {std::pair{1, 2}, {16, 256}, {37, 270}, {50, 12}}) {
      const Operation repack = repack_of(weight_for(kind, rows, columns));
      ASSERT_TRUE(same_bytes(run(repack), repack.inputs)) << describe(repack);
      ASSERT_TRUE(agrees(repack, rows == 37 ? every_striding() : every_alignment()));
    }
  }
  EXPECT_TRUE(agrees_on_any_threads(repack_of(weight_for({Format::Int8}, 301, 1001))));
}

TEST(PackedWeight, TakesAboutTheBytesOfItsCodesAndScales) {
  const auto bytes = [](const WeightKind& kind) {
    return pack_spec(weight_for(kind, 64, 1024).view()).shape[0];
  };
  const auto groups = [](int64_t size) { return Granularity::per_block({1, size}); };
  EXPECT_EQ(bytes({Format::Int4, groups(128)}), 128 + 64 * (512 + 8 * 4));
  EXPECT_EQ(bytes({Format::Float4E2M1FN, groups(16), Float8E4M3}), 128 + 64 * (512 + 64));
  EXPECT_EQ(bytes({Format::Int8, groups(128), Float32, Int32}), 128 + 64 * (1024 + 8 * 5));
}

TEST(PackedWeight, GivesTheRowsThatDequantizeGives) {
  const Array indices{Int64, {2, 3}, {36, 0, 17, 17, 1, 16}};
  for (const WeightKind& kind : weight_kinds()) {
    const Weight weight = weight_for(kind, 37, 270);
    const Array values = values_of(weight);
    std::vector<double> expected(6 * 270);
    for (int64_t i = 0; i < 6 * 270; ++i) {
      expected[i] = values[static_cast<int64_t>(indices[i / 270]) * 270 + i % 270];
    }
    ASSERT_TRUE(yields(weight_rows_of(indices, weight), {expected}));
  }
  const Weight wide = weight_for({}, 20, 40'000);
  EXPECT_TRUE(
      agrees_on_any_threads(weight_rows_of(whole_numbers(Int32, {30}, 0, 19), wide, BFloat16)));
  EXPECT_TRUE(refuses(weight_rows_of(int32s({0, 20}), wide), "is 20, but the weight has 20 rows"));
  EXPECT_TRUE(refuses(weight_rows_of(int32s({-1}), wide), "element 0 of indices is -1"));
}

TEST(PackedWeight, RefusesWhatLinearCannotMultiply) {
  const auto packing = [](const Weight& weight) { return [=] { pack({}, weight.view()); }; };
  EXPECT_TRUE(throws(packing(weight_for({Format::HiFloat8}, 4, 8)), "pack: format must be int8"));
  EXPECT_TRUE(throws(packing(weight_for({Format::Int8, Granularity::per_channel(1)}, 4, 8)),
                     "but its blocks are [4, 1]"));
  const Weight vector{Array({Int8, {8}}), {Format::Int8, floats({1})}};
  EXPECT_TRUE(throws(packing(vector), "weight must have rank 2"));

  Weight weight = weight_for({Format::Float8E4M3FN}, 4, 8);
  weight.scales.zero_point = Array({Int32, weight.scales.scale.shape()});
  EXPECT_TRUE(throws(packing(weight), "only int8 and int4 weights may have zero points"));
  weight.scales.zero_point.reset();
  weight.scales.scale.set(0, 0x1p120);
  EXPECT_TRUE(throws(packing(weight), "must be below 2^120"));
  weight.codes.set(5, 0xFF);
  EXPECT_TRUE(throws(packing(weight), "weight holds NaN or Inf"));
  weight = weight_for({Format::Int4, Granularity::per_tensor(), Float32, Int32}, 4, 8);
  weight.scales.zero_point = Array(Int32, weight.scales.scale.shape(), {8});
  EXPECT_TRUE(throws(packing(weight), "zero_point must be a whole number from -8 to 7"));
  weight.scales.scale.set(0, kInf);
  EXPECT_TRUE(throws(packing(weight), "weight holds NaN or Inf"));
}

TEST(PackedWeight, RefusesBytesThatPackDidNotWrite) {
  const Weight weight = weight_for({Format::Int4, Granularity::per_block({1, 32})}, 20, 64);
  Array bytes(pack_spec(weight.view()));
  pack({}, weight.view(), bytes.mutable_view());
  const auto viewing = [](const Array& array) { return [=] { PackedView{array.view()}; }; };
  EXPECT_TRUE(throws(viewing(bytes.resized({bytes.size() - 1})), "of shape [20, 64] takes"));
  EXPECT_TRUE(throws(viewing(bytes.resized({9})), "as pack wrote it"));
  EXPECT_TRUE(throws(viewing(Array(bytes.spec())), "pack did not write these bytes"));

  // Whatever a changed header is taken for, using it stays within its memory.
  int refused = 0;
  for (int64_t at = 0; at < 128; ++at) {
    for (const int flip : {1, 2, 0x80}) {
      Array changed = bytes;
      changed.set(at, static_cast<int>(bytes[at]) ^ flip);
      Placed placed(changed.spec(), {}, std::byte{0});
      copy_elements(changed.view(), placed.view());
      try {
        const PackedView view(placed.view());
        const Array x = bell(Float32, {3, view.shape()[1]});
        Array y(linear_spec(x.spec(), view));
        linear({}, x.view(), view, {.activations = Activations::Int8Blocks}, y.mutable_view());
        QuantizedTensor unpacked(unpack_spec(view));
        unpack({}, view, unpacked.mutable_view());
      } catch (const Error&) {
        ++refused;
      }
    }
  }
  EXPECT_GT(refused, 100);
}

}  // namespace
}  // namespace lowcast::test
