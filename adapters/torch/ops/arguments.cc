#include "arguments.h"

#include <ATen/EmptyTensor.h>
#include <ATen/ops/empty_strided.h>

#include <algorithm>
#include <array>
#include <iomanip>
#include <limits>
#include <utility>

namespace lowcast::pytorch {
namespace {

constexpr auto kTypes = std::to_array<std::pair<DType, at::ScalarType>>({
    {DType::Float32, at::kFloat},
    {DType::Float16, at::kHalf},
    {DType::BFloat16, at::kBFloat16},
    {DType::Float64, at::kDouble},
    {DType::Int8, at::kChar},
    {DType::UInt8, at::kByte},
    {DType::Int32, at::kInt},
    {DType::Int64, at::kLong},
    {DType::Float8E8M0, at::kFloat8_e8m0fnu},
    {DType::Float8E4M3, at::kFloat8_e4m3fn},
});

at::ScalarType torch_type(DType dtype) {
  return std::ranges::find(kTypes, dtype, &std::pair<DType, at::ScalarType>::first)->second;
}

at::ScalarType torch_type(Format format, DType storage) {
  switch (format) {
    case Format::Float8E4M3FN:
      return at::kFloat8_e4m3fn;
    case Format::Float8E5M2:
      return at::kFloat8_e5m2;
    case Format::Float8E8M0FNU:
      return at::kFloat8_e8m0fnu;
    default:
      return torch_type(storage);
  }
}

std::string shown(at::ScalarType type) {
  if (type == at::ScalarType::Undefined) return "None";
  return std::string(c10::getDtypeNames(type).first);
}

at::IntArrayRef as_array(const Dims& dims) { return {dims.begin(), dims.end()}; }

Memory memory_of(const at::Tensor& tensor) {
  return tensor.is_cuda() ? Memory::Cuda : Memory::Host;
}

/// The first element of `view`, in every place of `shape`.
TensorView repeated(const TensorView& view, const Dims& shape) {
  return {view.data, view.dtype, shape, Dims::filled(shape.rank(), 0), view.memory};
}

/// Makes a vector of one number, or of what a reduction with `keepdim` returns.
TensorView per_channel(const TensorView& view, const Dims& shape, int axis) {
  if (axis < 0) axis += shape.rank();
  if (axis < 0 || axis >= shape.rank()) return view;  // The core refuses it.
  if (view.rank() == 0) return repeated(view, {shape[axis]});
  Dims kept = Dims::filled(shape.rank(), 1);
  kept[axis] = shape[axis];
  if (view.shape != kept) return view;
  return {view.data, view.dtype, {shape[axis]}, Dims{view.strides[axis]}, view.memory};
}

}  // namespace

Arguments::Arguments(const char* op, const at::Tensor& data) : op_(op), device_(data.device()) {
  if (!device_.is_cuda()) return;
  static const CudaStatus kStatus = cuda_status();
  TORCH_CHECK(kStatus.usable(), op, ": cannot run on ", device_, ": ", kStatus.reason);
  gpu_.emplace(device_);
}

Context Arguments::context() const { return gpu_ ? gpu_->context() : host_context(); }

Output Arguments::output(const TensorSpec& spec) const {
  return output_as(spec, torch_type(spec.dtype));
}

Output Arguments::output(const TensorSpec& spec, Format format) const {
  return output_as(spec, torch_type(format, spec.dtype));
}

Output Arguments::output_as(const TensorSpec& spec, at::ScalarType type) const {
  const Dims strides = dense_strides(spec.shape, spec.layout);
  at::Tensor tensor;
  if (gpu_) {
    tensor = at::empty_strided(as_array(spec.shape), as_array(strides),
                               at::TensorOptions(type).device(device_));
  } else {
    tensor = at::detail::empty_strided_generic(as_array(spec.shape), as_array(strides),
                                               output_allocator(),
                                               c10::DispatchKeySet(c10::DispatchKey::CPU), type);
  }
  return {tensor, {tensor.mutable_data_ptr(), spec.dtype, spec.shape, strides, memory_of(tensor)}};
}

void Arguments::fail(const std::string& reason) const { throw Error(c10::str(op_, ": ", reason)); }

void Arguments::fail_type(const std::string& reason) const {
  throw DTypeError(c10::str(op_, ": ", reason));
}

Format Arguments::format(std::string_view text) const {
  return choice(text, [&](std::string_view given) { return parse_format_for(op_, given); });
}

std::optional<Rounding> Arguments::rounding(OptionalText text, std::string_view format) const {
  if (!text) return std::nullopt;
  const Format parsed = this->format(format);
  return choice(*text, [&](std::string_view given) { return parse_rounding_for(parsed, given); });
}

DType Arguments::dtype(const char* name, std::optional<at::ScalarType> type) const {
  if (!type) return DType::Float32;
  for (const auto& [ours, theirs] : kTypes) {
    if (theirs == *type) return ours;
  }
  fail_type(c10::str(name, " cannot be ", shown(*type)));
}

int Arguments::small_integer(const char* name, int64_t value) const {
  if (!std::in_range<int>(value)) fail(c10::str(name, " is out of range: ", value));
  return static_cast<int>(value);
}

float Arguments::one_number(const char* name, const at::Tensor& tensor) const {
  if (tensor.numel() != 1) {
    fail(c10::str(name, " must be one value, but its shape is ", tensor.sizes()));
  }
  return *converted(name, tensor, at::kFloat).cpu().const_data_ptr<float>();
}

Dims Arguments::dims(const char* name, at::IntArrayRef values) const {
  if (values.size() > kMaxRank) {
    fail(c10::str(name, " has rank ", values.size(), ", and the limit is ", kMaxRank));
  }
  return Dims(std::span(values.data(), values.size()));
}

TensorView Arguments::view(const char* name, const at::Tensor& tensor, DType dtype) const {
  // The core says which of a GPU call's tensors may be on the CPU.
  if (tensor.is_cuda() && tensor.device() != device_) {
    fail(c10::str(name, " is on ", tensor.device(), ", but this call runs on ", device_));
  }
  return {tensor.const_data_ptr(), dtype, dims(name, tensor.sizes()), dims(name, tensor.strides()),
          memory_of(tensor)};
}

TensorView Arguments::input(const char* name, const at::Tensor& tensor) const {
  return view(name, tensor, dtype(name, tensor.scalar_type()));
}

std::optional<TensorView> Arguments::input(const char* name, const OptionalTensor& tensor) const {
  if (!tensor) return std::nullopt;
  return input(name, *tensor);
}

TensorView Arguments::codes(const at::Tensor& tensor, Format format) const {
  const DType storage = format_info(format).storage;
  const at::ScalarType type = tensor.scalar_type();
  const at::ScalarType expected = torch_type(format, storage);
  if (type != expected && type != torch_type(storage) &&
      (type != at::kFloat4_e2m1fn_x2 || format != Format::Float4E2M1FN)) {
    fail_type(
        c10::str("codes of ", name(format), " must be ", shown(expected), ", not ", shown(type)));
  }
  return view("codes", tensor, storage);
}

at::Tensor Arguments::converted(const char* name, const at::Tensor& tensor,
                                at::ScalarType type) const {
  const at::ScalarType given = tensor.scalar_type();
  if (given == type) return tensor;
  const bool is_real =
      at::isFloatingType(given) || at::isIntegralType(given, /*includeBool=*/false);
  if (!is_real || given == at::kFloat4_e2m1fn_x2) {
    fail_type(c10::str(name, " must hold real numbers, not ", shown(given)));
  }
  return tensor.to(type);
}

at::Tensor Arguments::exactly(const char* name, const at::Tensor& tensor,
                              at::ScalarType type) const {
  // To look at a GPU's values would be to wait for it.
  if (tensor.scalar_type() == type || tensor.is_cuda()) return converted(name, tensor, type);
  const at::Tensor wide = converted(name, tensor, at::kDouble);
  at::Tensor whole = wide.to(type);
  if (!whole.to(at::kDouble).equal(wide)) {
    fail(c10::str(name, " must hold whole numbers that fit ", shown(type), ", not ",
                  std::setprecision(std::numeric_limits<double>::max_digits10),
                  wide.masked_select(whole.ne(wide))[0].item<double>()));
  }
  return whole;
}

TensorView Arguments::kept(const char* name, at::Tensor tensor) {
  return input(name, copies_.emplace_back(std::move(tensor)));
}

TensorView Arguments::floats(const char* name, const at::Tensor& tensor) {
  if (tensor.is_floating_point() && tensor.element_size() > 1) return input(name, tensor);
  return kept(name, converted(name, tensor, at::kFloat));
}

TensorView Arguments::counts(const char* name, const at::Tensor& tensor) {
  if (tensor.scalar_type() == at::kInt) return input(name, tensor);
  return kept(name, exactly(name, tensor, at::kLong));
}

TensorView Arguments::whole_zero_points(const at::Tensor& tensor) {
  if (tensor.scalar_type() == at::kFloat) return input("zero_point", tensor);
  return kept("zero_point", exactly("zero_point", tensor, at::kInt));
}

Quantization Arguments::quantization(const Dims& shape, const QuantizationArguments& given) {
  if (!given.zero_point) return quantization(shape, given, std::nullopt);
  return quantization(shape, given, whole_zero_points(*given.zero_point));
}

QuantizedView Arguments::quantized(const at::Tensor& codes, const QuantizationArguments& given) {
  const Format format = this->format(given.format);
  const TensorView stored = this->codes(codes, format);
  Dims shape = stored.shape;
  if (format_info(format).bits == 4 && shape.rank() > 0) shape.back() *= 2;
  if (!given.zero_point || !given.zero_point->is_floating_point()) {
    return {stored, quantization(shape, given)};
  }
  const at::Tensor offsets = converted("zero_point", *given.zero_point, at::kFloat);
  return {stored, quantization(shape, given, kept("zero_point", offsets))};
}

Quantization Arguments::quantization(const Dims& shape, const QuantizationArguments& given,
                                     const std::optional<TensorView>& zero_point) {
  if (given.axis && given.block) {
    fail(c10::str("give axis or block, not both: they are ", *given.axis, " and ", *given.block));
  }
  const at::ScalarType type = given.scale.scalar_type();
  const bool is_narrow = type == at::kFloat8_e8m0fnu || type == at::kFloat8_e4m3fn;
  Quantization result{
      format(given.format),
      kept("scale", is_narrow ? given.scale : converted("scale", given.scale, at::kFloat)),
      zero_point};
  auto& [format, scales, zeros, granularity, global_scale] = result;
  if (given.global_scale) {
    global_scale = kept("global_scale", converted("global_scale", *given.global_scale, at::kFloat));
  }
  if (given.block) granularity = Granularity::per_block(dims("block", *given.block));
  if (given.axis) {
    granularity = Granularity::per_channel(small_integer("axis", *given.axis));
    scales = per_channel(scales, shape, granularity.axis);
    if (zeros) zeros = per_channel(*zeros, shape, granularity.axis);
  }
  if (zeros && (zeros->rank() == 0 || (zeros->size() == 1 && scales.size() == 1))) {
    zeros = repeated(*zeros, scales.shape);
  }
  return result;
}

}  // namespace lowcast::pytorch
