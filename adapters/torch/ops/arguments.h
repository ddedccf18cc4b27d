// Turns the arguments of a torch operator into the core's, and the core's specs into tensors.
#pragma once

#include <ATen/core/Tensor.h>

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "lowcast/context.h"
#include "lowcast/format.h"
#include "lowcast/quantized_tensor.h"
#include "runtime.h"

namespace lowcast::pytorch {

using OptionalTensor = std::optional<at::Tensor>;
using OptionalText = std::optional<std::string_view>;

struct Output {
  at::Tensor tensor;
  MutableTensorView view;
};

/// For an operator that has no CUDA kernel.
inline at::Tensor on_cpu(const char* op, const char* name, const at::Tensor& tensor) {
  TORCH_CHECK_VALUE(!tensor.is_cuda(), op, ": ", name, " is on ", tensor.device(),
                    ", but this operator runs only on the CPU");
  return tensor;
}

/// The arguments that say what codes stand for.
struct QuantizationArguments {
  std::string_view format;
  const at::Tensor& scale;
  const OptionalTensor& zero_point;
  std::optional<int64_t> axis;
  at::OptionalIntArrayRef block;
  const OptionalTensor& global_scale;
};

/// Reads one call's arguments. Views last as long as it does, and errors name the operator.
class Arguments {
 public:
  /// The call runs on the device of `data`.
  Arguments(const char* op, const at::Tensor& data);

  Context context() const;
  Output output(const TensorSpec& spec) const;
  /// Codes, in torch's own type for the format if it has one.
  Output output(const TensorSpec& spec, Format format) const;

  [[noreturn]] void fail(const std::string& reason) const;

  template <class Parse>
  auto choice(std::string_view text, const Parse& parse) const {
    try {
      return parse(text);
    } catch (const Error& error) {
      fail(error.what());
    }
  }
  Format format(std::string_view text) const;
  std::optional<Rounding> rounding(OptionalText text, std::string_view format) const;
  /// Absent means Float32.
  DType dtype(const char* name, std::optional<at::ScalarType> type) const;
  int small_integer(const char* name, int64_t value) const;
  float one_number(const char* name, const at::Tensor& tensor) const;

  TensorView input(const char* name, const at::Tensor& tensor) const;
  std::optional<TensorView> input(const char* name, const OptionalTensor& tensor) const;
  TensorView codes(const at::Tensor& tensor, Format format) const;
  /// Factors, in one of the float types that the core reads.
  TensorView floats(const char* name, const at::Tensor& tensor);
  /// Running totals. Floats are taken if they are whole, as `torch.histc` gives them.
  TensorView counts(const char* name, const at::Tensor& tensor);
  /// Int32, or Float32 that the core checks.
  TensorView whole_zero_points(const at::Tensor& tensor);

  /// For encoding values of this shape.
  Quantization quantization(const Dims& shape, const QuantizationArguments& given);
  /// For decoding. Zero points may be float offsets, as `dynamic_quant` gives them.
  QuantizedView quantized(const at::Tensor& codes, const QuantizationArguments& given);

 private:
  [[noreturn]] void fail_type(const std::string& reason) const;
  Output output_as(const TensorSpec& spec, at::ScalarType type) const;
  Dims dims(const char* name, at::IntArrayRef values) const;
  TensorView view(const char* name, const at::Tensor& tensor, DType dtype) const;
  at::Tensor converted(const char* name, const at::Tensor& tensor, at::ScalarType type) const;
  at::Tensor exactly(const char* name, const at::Tensor& tensor, at::ScalarType type) const;
  TensorView kept(const char* name, at::Tensor tensor);
  Quantization quantization(const Dims& shape, const QuantizationArguments& given,
                            const std::optional<TensorView>& zero_point);

  const char* op_;
  c10::Device device_;
  mutable std::optional<TorchGpu> gpu_;
  std::vector<at::Tensor> copies_;
};

}  // namespace lowcast::pytorch
