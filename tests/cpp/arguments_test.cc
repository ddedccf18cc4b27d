// What every operator does with views: any strides are taken, and unusable ones are refused.
#include "harness/harness.h"

namespace lowcast::test {
namespace {

using enum DType;

std::vector<Operation> small_operations() { return one_of_each(bell(Float32, {2, 3, 5, 70})); }

/// squared_error returns its sums, so it has no output to check.
std::vector<Operation> operations_with_outputs() {
  std::vector<Operation> operations = small_operations();
  std::erase_if(operations, [](const Operation& one) { return one.name == "squared_error"; });
  return operations;
}

using InputViews = std::vector<TensorView>;
using OutputViews = std::vector<MutableTensorView>;

/// The operation, with its views passed through `edit` on their way to the operator.
Operation edited(Operation operation, const std::function<void(InputViews&, OutputViews&)>& edit) {
  operation.call = [edit, call = operation.call](const Context& context, Inputs in, Outputs out) {
    InputViews inputs(in.begin(), in.end());
    OutputViews outputs(out.begin(), out.end());
    edit(inputs, outputs);
    call(context, inputs, outputs);
  };
  return operation;
}

TEST(Arguments, AnyAlignmentAndStridesInEitherLayout) {
  for (const DType dtype : kInputTypes) {
    for (const Layout layout : {Layout::RowMajor, Layout::ChannelsLast}) {
      for (const Operation& operation : one_of_each(bell(dtype, {2, 3, 5, 70}).in(layout))) {
        EXPECT_TRUE(agrees(operation, every_alignment()));
        EXPECT_TRUE(agrees(operation, every_striding()));
      }
    }
  }
}

TEST(Arguments, OutputsMayHaveAnotherLayoutThanInputs) {
  const Array x = bell(Float32, {2, 3, 5, 70});
  for (const Layout layout : {Layout::RowMajor, Layout::ChannelsLast}) {
    for (Operation& operation : one_of_each(x.in(layout))) {
      TensorSpec& first = operation.outputs[0];
      if (first.shape.rank() != 4) continue;
      const Results expected = run(operation);
      const Layout usual = first.layout;
      first.layout = usual == Layout::RowMajor ? Layout::ChannelsLast : Layout::RowMajor;
      Results actual = run(operation);
      actual[0] = actual[0].in(usual);
      EXPECT_TRUE(same_bytes(actual, expected)) << describe(operation);
    }
  }
}

TEST(Arguments, LargeStridedTensorsOnAnyThreads) {
  for (const Dims& shape : {Dims{17, 8300}, Dims{520, 270}, Dims{3, 5, 7, 37, 38}}) {
    const Operation operation = cast_of(bell(BFloat16, shape, 30), {});
    EXPECT_TRUE(agrees_on_any_threads(operation, every_striding(), {3}));
  }
}

TEST(Arguments, TransposedTensorsOfEveryElementSize) {
  const Placements transposed{every_striding().back()};
  for (const Dims& shape : {Dims{64, 64}, Dims{67, 530}, Dims{1290, 70}, Dims{70, 2, 194}}) {
    // Packed codes cannot be transposed, so their input is.
    for (const DType dtype : kInputTypes) {
      EXPECT_TRUE(agrees(cast_of(bell(dtype, shape, 3), {Format::Int4}), transposed));
    }
    EXPECT_TRUE(agrees(decode_of(random_codes(Format::Int8, shape), Format::Int8), transposed));
  }
  const Array streamed = bell(Float32, {10'007}, 3).resized({kStreamedBytes / 4096, 1024});
  EXPECT_TRUE(agrees(cast_of(streamed, {Format::Int4}), transposed));
}

/// Such a matrix is encoded as it lies, with its rows and columns in each other's roles.
TEST(Arguments, ATransposedMatrixWithCodesInEitherOrder) {
  constexpr int64_t kRows = 70;
  constexpr int64_t kColumns = 300;
  const Dims shape{kRows, kColumns};
  const Array x = bell(BFloat16, shape);
  const Array by_row = uniform(Float32, {kRows}, 0.5, 2);
  const Array by_column = uniform(Float32, {kColumns}, 0.5, 2);
  const Array ends = int32s({9, kRows});
  std::vector<Operation> operations{
      cast_of(x, {}),
      quant_max_of(x, floats({40})),
      grouped_quant_max_of(x, floats({40, 7}), ends),
      scale_cast_of(x, {by_column, by_column}),
      scale_cast_of(x, {by_row}, {.axis = 0}),
      dynamic_quant_of(x, {}, uniform(Float32, {2, kColumns}, 0.5, 2), ends),
      block_quant_of(x),
      block_quant_of(x, {.block_rows = 32, .block_columns = 64}),
      mx_quant_of(x, {.format = Format::Float8E4M3FN}),
      mx_quant_of(x, {.format = Format::Float8E4M3FN, .axis = 0})};
  for (const Granularity& granularity :
       {Granularity::per_tensor(), Granularity::per_channel(0), Granularity::per_channel(1),
        Granularity::per_block({8, 32})}) {
    operations.push_back(quantize_of(x, scales_for(Format::Int8, shape, granularity)));
  }
  for (const QuantMode mode : {QuantMode::PerToken, QuantMode::PerChannel, QuantMode::PerTensor}) {
    operations.push_back(dynamic_quant_of(x, {.mode = mode}));
    operations.push_back(dynamic_quant_of(x, {.mode = mode, .symmetric = false},
                                          mode == QuantMode::PerChannel ? by_row : by_column));
  }

  Array columns = bell(BFloat16, {kColumns, kRows});
  for (int64_t i = 0; i < kRows * kColumns; ++i) {
    columns.set(i % kColumns * kRows + i / kColumns, x[i]);
  }
  const auto turn = [&](InputViews& in, OutputViews& /*out*/) {
    in[0] = {columns.bytes().data(), BFloat16, shape, Dims{1, kRows}};
  };
  for (const Operation& operation : operations) {
    EXPECT_TRUE(agrees(operation, {every_striding().back()}));
    EXPECT_TRUE(same_bytes(run(edited(operation, turn)), run(operation))) << describe(operation);
  }
}

TEST(Arguments, ZeroStridesRepeatAnInput) {
  const Array row = bell(Float32, {70});
  for (const Operation& operation : one_of_each(row.resized({2, 3, 5, 70}))) {
    if (operation.inputs[0].dtype() != Float32 || operation.inputs[0].shape().back() != 70)
      continue;
    const Operation broadcast = edited(operation, [&](InputViews& in, OutputViews& /*out*/) {
      Dims strides = Dims::filled(in[0].rank(), 0);
      strides.back() = 1;
      in[0] = {row.view().data, Float32, in[0].shape, strides};
    });
    EXPECT_TRUE(same_bytes(run(broadcast), run(operation))) << describe(operation);
  }
}

TEST(Arguments, RefusesAnInputOfAnotherType) {
  for (const Operation& operation : small_operations()) {
    for (size_t i = 0; i < operation.inputs.size(); ++i) {
      Operation wrong = operation;
      DType dtype = operation.inputs[i].dtype() == Int32 ? UInt8 : Int64;
      // These take a scale and an offset of any real type.
      if (i > 0 && operation.name.starts_with("scale_")) dtype = Float8E8M0;
      wrong.inputs[i] = Array({dtype, operation.inputs[i].shape()});
      EXPECT_TRUE(refuses(wrong, "not " + std::string(name(dtype))));
      EXPECT_THROW(run(wrong), DTypeError);
    }
  }
}

TEST(Arguments, RefusesAnOutputOfAnotherTypeOrShape) {
  for (const Operation& operation : operations_with_outputs()) {
    for (size_t i = 0; i < operation.outputs.size(); ++i) {
      Operation wrong = operation;
      wrong.outputs[i].dtype = Int64;
      EXPECT_TRUE(refuses(wrong, "not int64"));
      wrong = operation;
      // The backward pass reads the input's height and width off its output.
      Dims& shape = wrong.outputs[i].shape;
      if (shape.rank() == 0) shape.push_back(1);
      (operation.name.ends_with("backward") ? shape[0] : shape.back()) += 1;
      EXPECT_TRUE(refuses(wrong, "must have shape"));
    }
  }
}

TEST(Arguments, RefusesNullDataAndMissingStrides) {
  for (const Operation& operation : small_operations()) {
    for (size_t i = 0; i < operation.inputs.size(); ++i) {
      const auto null = [i](InputViews& in, OutputViews& /*out*/) { in[i].data = nullptr; };
      EXPECT_TRUE(refuses(edited(operation, null), "null data pointer"));
      const auto bare = [i](InputViews& in, OutputViews& /*out*/) { in[i].strides = {}; };
      EXPECT_TRUE(refuses(edited(operation, bare), "but the strides []"));
    }
  }
}

TEST(Arguments, RefusesStridesThatNoMemoryCouldHold) {
  for (const Operation& operation : small_operations()) {
    for (const int64_t stride : {INT64_MIN, INT64_MAX / 2}) {
      const auto far = [=](InputViews& in, OutputViews& /*out*/) {
        for (int axis = 0; axis < in[0].rank(); ++axis) in[0].strides[axis] = stride;
      };
      EXPECT_TRUE(refuses(edited(operation, far), "reach over 2^48 elements"));
    }
  }
}

TEST(Arguments, RefusesAnOutputThatOverlapsAnything) {
  for (const Operation& operation : operations_with_outputs()) {
    for (size_t output = 0; output < operation.outputs.size(); ++output) {
      for (size_t input = 0; input < operation.inputs.size(); ++input) {
        const auto alias = [=](InputViews& in, OutputViews& out) {
          in[input].data = out[output].data;
        };
        EXPECT_TRUE(refuses(edited(operation, alias), " overlaps "));
      }
      if (output > 0) {
        const auto alias = [=](InputViews& /*in*/, OutputViews& out) {
          out[output].data = out[0].data;
        };
        EXPECT_TRUE(refuses(edited(operation, alias), " overlaps "));
      }
      if (operation.outputs[output].shape.product() > 1) {
        const auto fold = [=](InputViews& /*in*/, OutputViews& out) { out[output].strides[0] = 0; };
        EXPECT_TRUE(refuses(edited(operation, fold), "overlaps itself"));
      }
    }
  }
}

TEST(Arguments, TakesAnOutputThatOnlyTouchesAnInput) {
  std::array<float, 3> memory{1.5F, -2, 0};
  const TensorView x(memory.data(), Float32, {2});
  auto* after = reinterpret_cast<int8_t*>(&memory[2]);
  EXPECT_TRUE(throws([&] { cast({}, x, {}, {after - 1, Int8, {2}}); }, "out overlaps x"));
  cast({}, x, {}, {after, Int8, {2}});
  EXPECT_EQ(after[0], 2);
  EXPECT_EQ(after[1], -2);
}

}  // namespace
}  // namespace lowcast::test
