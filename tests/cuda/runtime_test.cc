// Streams, graphs, copies, bad arguments, and tensors too large for 32-bit indices.
#include <algorithm>
#include <array>

#include "gpu.h"

namespace lowcast::test {
namespace {

using enum DType;

Verdict throws_cuda_error(const std::function<void()>& action, std::string_view cause) {
  try {
    action();
  } catch (const CudaError& error) {
    return Verdict(std::string_view(error.what()).find(cause) != std::string_view::npos)
           << error.what();
  }
  return testing::AssertionFailure() << "there was no error about \"" << cause << "\"";
}

MutableTensorView on_device(const DeviceBytes& bytes, const TensorSpec& spec) {
  return {bytes.get(), spec.dtype, spec.shape, spec.layout, Memory::Cuda};
}

TEST(Graphs, ReplayEveryHotOperator) {
  for (const Operation& operation : one_of_each_for_a_gpu(bell(BFloat16, {2, 8, 5, 128}))) {
    if (operation.name == "ifmr") continue;
    EXPECT_TRUE(gpu_agrees(operation, {.in_graph = true}));
    EXPECT_TRUE(gpu_agrees(operation, {.placement = every_striding()[0],
                                       .device = device_count() - 1,
                                       .host_parameters = true,
                                       .in_graph = true}));
  }
}

TEST(Graphs, RefuseWhatMustWait) {
  const Operation operation = ifmr_of(bell(Float32, {100}));
  EXPECT_TRUE(throws_cuda_error([&] { run_on_gpu(operation, {.in_graph = true}); },
                                "a CUDA graph cannot capture it"));
}

TEST(Graphs, AreNotSpoiledByMemoryAndEventsOfOtherStreams) {
  const SideStream captured;
  const SideStream other;
  const DeviceBytes value = device_bytes(4);
  const Array seven = floats({7});
  const CudaEvent event(other.context());
  cuda_synchronize(other.context());
  const auto replay = captured.capture([&] {
    EXPECT_TRUE(cuda_is_capturing(captured.context()) && !cuda_is_capturing(other.context()));
    EXPECT_TRUE(event.done());
    cuda_free(other.context(), cuda_allocate(other.context(), 100));
    cuda_copy(captured.context(), seven.view(), on_device(value, seven.spec()));
  });
  replay();
  float result = 0;
  captured.download(value.get(), &result, sizeof result);
  EXPECT_TRUE(result == 7);
}

TEST(Streams, WaitForEachOther) {
  const SideStream first;
  const SideStream second;
  const Array x = bell(Float32, {1000});
  const DeviceBytes bytes = device_bytes(x.bytes().size());
  cuda_copy(first.context(), x.view(), on_device(bytes, x.spec()));
  const CudaEvent copied(first.context());
  cuda_wait(second.context(), first.context().stream);
  Array back(x.spec());
  cuda_copy(second.context(), on_device(bytes, x.spec()), back.mutable_view());
  EXPECT_TRUE(same_bytes({back}, {x}));
  cuda_synchronize_device(0);
  EXPECT_TRUE(copied.done());
}

TEST(Parameters, OfAnySizeTravelFromTheHost) {
  for (const int64_t count : {1, 33, 1001, 70000}) {
    const Scales scales = scales_for(Format::Int8, {count, 2}, Granularity::per_channel(0));
    const Operation operation = quantize_of(bell(Float16, {count, 2}), scales);
    EXPECT_TRUE(gpu_agrees(operation, {.host_parameters = true}));
    EXPECT_TRUE(gpu_agrees(operation, {.host_parameters = true, .in_graph = true}));
  }
}

TEST(Parameters, BadScalesOnTheDeviceGiveWhatIeeeDoes) {
  const Array x(Float32, {64}, {1, -2});
  for (const auto& [scale, codes] : {std::pair<double, std::vector<double>>{0, {127, -128}},
                                     {-1, {-1, 2}},
                                     {kInf, {0}},
                                     {kNaN, {0}}}) {
    const Operation operation = quantize_of(x, {Format::Int8, floats({scale})});
    EXPECT_TRUE(same_bytes(run_on_gpu(operation), {Array(Int8, {64}, codes)})) << scale;
    EXPECT_TRUE(throws([&] { run_on_gpu(operation, {.host_parameters = true}); }, "scale must"));
  }
}

TEST(Parameters, BadGroupListsOnTheDeviceStayInBounds) {
  const Array x = bell(BFloat16, {300, 64});
  const Array rows_of_factors = uniform(Float32, {3, 64}, 1, 50);
  const std::array<std::function<Operation(const Array&)>, 3> operators{
      [&](const Array& ends) { return grouped_quant_max_of(x, floats({2, 4, 8}), ends); },
      [&](const Array& ends) { return dynamic_quant_of(x, {}, rows_of_factors, ends); },
      [&](const Array& ends) { return grouped_scale_cast_of(x, {rows_of_factors}, ends); }};
  using Ends = std::vector<double>;
  for (const auto& with : operators) {
    for (const auto& [bad, meant] : {std::pair<Ends, Ends>{{5, 200, 201}, {5, 200, 300}},
                                     {{-7, 0x1p62, 0x1p62}, {0, 300, 300}},
                                     {{-0x1p63, -0x1p40, -1}, {0, 0, 300}}}) {
      EXPECT_TRUE(same_bytes(run_on_gpu(with(Array(Int64, {3}, bad))),
                             run(with(int32s(meant)), kReference)));
    }
  }
  // With ends that decrease, each row still gets one group's scale.
  const Array ones(Float32, {300, 64}, {1});
  const Array codes = run_on_gpu(
      grouped_scale_cast_of(ones, {Array(Float32, {4, 64}, {3})}, int32s({290, 7, 150, 2})))[0];
  EXPECT_TRUE(same_bytes({codes}, {Array(Int8, ones.shape(), {3})}));
}

TEST(Copy, TransposesAndConverts) {
  const auto copy_of = [](const Array& x, DType dtype) {
    return Operation{"cuda_copy",
                     "",
                     {x},
                     {{dtype, x.shape()}},
                     [](const Context& context, Inputs in, Outputs out) {
                       cuda_copy(context.cuda.value_or(CudaContext{}), in[0], out[0]);
                     }};
  };
  for (const DType dtype : {UInt8, Float16, Float32, Float64}) {
    const Array x = random_bits(dtype, {2, 37, 5, 9});
    const Operation operation = copy_of(x.in(Layout::ChannelsLast), dtype);
    EXPECT_TRUE(same_bytes(run_on_gpu(operation), {x}));
    for (const Placement& placement : every_striding()) {
      EXPECT_TRUE(same_bytes(run_on_gpu(operation, {.placement = placement}), {x}));
    }
  }
  const Array values(Float64, {6}, {1.75, -1.75, 3e9, -kInf, kNaN, 16777217});
  EXPECT_TRUE(same_bytes(run_on_gpu(copy_of(values, Int32)),
                         {int32s({1, -1, 0x1p31 - 1, -0x1p31, 0, 16777217})}));
  EXPECT_TRUE(same_bytes(run_on_gpu(copy_of(Array(Int64, {2}, {-3, 0x1p40}), BFloat16)),
                         {Array(BFloat16, {2}, {-3, 0x1p40})}));
}

TEST(Errors, NameTheCause) {
  const Array x = bell(Float32, {8});
  Array codes({Int8, {8}});
  const DeviceBytes bytes = device_bytes(32);
  const TensorView x_on_device = on_device(bytes, x.spec());
  const Context gpu{.cuda = CudaContext{}};
  const CastOptions options{Format::Int8};
  EXPECT_TRUE(throws([&] { cast(gpu, x.view(), options, codes.mutable_view()); },
                     "cast: x is in host memory"));
  EXPECT_TRUE(throws([&] { cast(gpu, x_on_device, options, codes.mutable_view()); },
                     "cast: out is in host memory"));
  EXPECT_TRUE(throws([&] { cast({}, x_on_device, options, codes.mutable_view()); },
                     "cast: x is in a GPU's memory"));
  EXPECT_TRUE(throws([&] { Calibrator().update({}, x_on_device); }, "GPU"));
  EXPECT_TRUE(throws([&] { Calibrator().update(gpu, x_on_device); }, "GPU"));
  EXPECT_TRUE(throws_cuda_error([] { cuda_allocate({.device = 99}, 1); }, "no GPU number 99"));
  // compute-sanitizer counts a failed call as an error.
  if (is_quick()) return;
  EXPECT_TRUE(throws_cuda_error([] { cuda_allocate({}, size_t{1} << 50); }, "could not allocate"));
}

/// Runs an operator whose rows are independent on over 2^32 elements. Only the last rows are set,
/// and only they are compared.
void expect_last_rows_agree(const Operation& operation, int64_t repeats) {
  const SideStream stream;
  std::vector<DeviceBytes> memory;
  const auto grown = [&](const TensorSpec& spec) {
    TensorSpec large = spec;
    large.shape[0] *= repeats;
    const size_t bytes = large.shape.product() * size_of(spec.dtype);
    return on_device(memory.emplace_back(device_bytes(bytes)), large);
  };
  const auto last_rows = [&](const MutableTensorView& view) {
    return static_cast<std::byte*>(view.data) +
           view.size() / repeats * (repeats - 1) * size_of(view.dtype);
  };
  const Array& x = operation.inputs[0];
  const MutableTensorView large_x = grown(x.spec());
  std::vector<TensorView> inputs{large_x};
  for (size_t i = 1; i < operation.inputs.size(); ++i) inputs.push_back(operation.inputs[i].view());
  std::vector<MutableTensorView> outputs;
  outputs.reserve(operation.outputs.size());
  for (const TensorSpec& spec : operation.outputs) outputs.push_back(grown(spec));
  if (std::ranges::count(memory, nullptr) > 0) return note_skipped("the GPU has too little memory");

  stream.upload(x.bytes().data(), last_rows(large_x), x.bytes().size());
  operation.call({.cuda = stream.context()}, inputs, outputs);
  Results results;
  for (size_t i = 0; i < outputs.size(); ++i) {
    Array& result = results.emplace_back(operation.outputs[i]);
    stream.download(last_rows(outputs[i]), result.mutable_view().data, result.bytes().size());
  }
  EXPECT_TRUE(same_bytes(results, run(operation, kReference))) << describe(operation);
}

TEST(Indices, Pass32Bits) {
  if (is_quick()) return note_skipped("it is long");
  const Array x = bell(BFloat16, {4, 1056});
  const Array codes = random_codes(Format::Int8, x.shape());
  const Scales columns = scales_for(Format::Int8, x.shape(), Granularity::per_channel(1));
  const Array images = random_codes(Format::Int8, {4, 66, 4, 4});
  const Array gradients = whole_numbers(BFloat16, {4, 66, 4, 4}, -9, 9);
  for (const Operation& operation :
       {quantize_of(x, columns), dequantize_of(codes, columns, Float16), dynamic_quant_of(x, {}),
        block_quant_of(x, {.block_rows = 4}), mx_quant_of(x, {.format = Format::Float4E2M1FN}),
        pool_of(images, scales_for(Format::Int8, images.shape()), {4, 2}),
        pool_backward_of(gradients, {4, 4}),
        epilogue_of(whole_numbers(Int32, x.shape(), -99, 99), {floats({1.5})}, Int8)}) {
    expect_last_rows_agree(operation, (int64_t{1} << 32) / x.size() + 2);
  }
}

}  // namespace
}  // namespace lowcast::test
