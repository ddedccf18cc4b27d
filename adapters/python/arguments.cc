#include "arguments.h"

#include <bit>
#include <limits>

namespace lowcast::python {
namespace {

std::string shown(nb::handle value) { return nb::repr(value).c_str(); }

nb::object dtype_name(nb::handle array) { return array.attr("dtype").attr("name"); }

}  // namespace

CudaContext cuda_context(nb::handle stream) {
  return {.device = nb::cast<int>(stream.attr("device")),
          .stream = std::bit_cast<void*>(nb::cast<uintptr_t>(stream.attr("handle")))};
}

void Arguments::fail(const std::string& reason) const {
  throw Error(std::string(op_) + ": " + reason);
}

void Arguments::fail_type(const char* name, const std::string& expected, nb::handle got) const {
  throw DTypeError(std::string(op_) + ": " + name + " must be " + expected + ", not " + shown(got));
}

bool Arguments::flag(const char* name, nb::handle value) const {
  if (PyBool_Check(value.ptr())) return value.is(Py_True);
  // NumPy's booleans, 0 and 1, but not a string such as "false".
  if (PyNumber_Check(value.ptr()) != 0) {
    const double number = this->number(name, value);
    if (number == 0 || number == 1) return number == 1;
  }
  fail_type(name, "True or False", value);
}

int64_t Arguments::integer(const char* name, nb::handle value) const {
  const nb::object index = nb::steal(PyNumber_Index(value.ptr()));
  if (!index.is_valid() || PyBool_Check(value.ptr())) {
    PyErr_Clear();
    fail_type(name, "an integer", value);
  }
  int64_t result = 0;
  if (!nb::try_cast(index, result)) fail(std::string(name) + " is out of range: " + shown(value));
  return result;
}

int Arguments::small_integer(const char* name, nb::handle value) const {
  const int64_t result = integer(name, value);
  if (result != static_cast<int>(result))
    fail(std::string(name) + " is out of range: " + shown(value));
  return static_cast<int>(result);
}

double Arguments::number(const char* name, nb::handle value) const {
  double result = 0;
  if (!nb::try_cast(value, result)) fail_type(name, "a number", value);
  return result;
}

float Arguments::single(const char* name, nb::handle value) const {
  return static_cast<float>(number(name, value));
}

Dims Arguments::dims(const char* name, nb::handle value) const {
  const Py_ssize_t length = PyObject_Length(value.ptr());
  if (length < 0) {
    PyErr_Clear();
    return {integer(name, value)};
  }
  check_rank(name, static_cast<int>(std::min<Py_ssize_t>(length, std::numeric_limits<int>::max())));
  const std::string each = std::string("each extent of ") + name;
  Dims dims;
  for (const nb::handle item : value) dims.push_back(integer(each.c_str(), item));
  return dims;
}

std::string_view Arguments::text(const char* name, nb::handle value) const {
  if (!nb::isinstance<nb::str>(value)) fail_type(name, "a string", value);
  Py_ssize_t size = 0;
  const char* bytes = PyUnicode_AsUTF8AndSize(value.ptr(), &size);
  if (bytes == nullptr) throw nb::python_error();
  return {bytes, static_cast<size_t>(size)};
}

Format Arguments::format(nb::handle value) const {
  return choice("format", value,
                [&](std::string_view text) { return parse_format_for(op_, text); });
}

std::optional<Rounding> Arguments::rounding(nb::handle value, nb::handle format) const {
  if (value.is_none()) return std::nullopt;
  const Format parsed = this->format(format);
  return choice("rounding", value,
                [&](std::string_view text) { return parse_rounding_for(parsed, text); });
}

DType Arguments::dtype(nb::handle value, const char* name) const {
  for (const DType dtype : {DType::Float32, DType::Float16, DType::BFloat16}) {
    if (value.equal(numpy_dtype(dtype))) return dtype;
  }
  fail_type(name, "float32, float16 or bfloat16", nb::str(value));
}

void Arguments::check_rank(const char* name, int rank) const {
  if (rank <= kMaxRank) return;
  fail(std::string(name) + " has rank " + std::to_string(rank) + ", and the limit is " +
       std::to_string(kMaxRank));
}

void Arguments::order(const char* name, nb::handle array, const ArrayInfo& info,
                      bool writes) const {
  if (info.memory() == Memory::Cuda && !gpu_.is_none()) gpu_.attr("order")(name, array, writes);
}

TensorView Arguments::view_of(const char* name, nb::handle array, const ArrayInfo& info,
                              DType dtype) {
  check_rank(name, info.rank());
  order(name, array, info, /*writes=*/false);
  if (info.viewable()) return info.view(dtype);
  copies_.push_back(array.attr("astype")(array.attr("dtype").attr("newbyteorder")("=")));
  return ArrayInfo(copies_.back()).view(dtype);
}

DType Arguments::dtype_of(const char* name, nb::handle array, const ArrayInfo& info) const {
  const std::optional<DType> dtype = info.dtype();
  if (!dtype) {
    throw DTypeError(std::string(op_) + ": " + name + " has the unsupported dtype " +
                     nb::str(dtype_name(array)).c_str());
  }
  return *dtype;
}

TensorView Arguments::input(const char* name, nb::handle array) {
  const ArrayInfo info(array);
  return view_of(name, array, info, dtype_of(name, array, info));
}

std::optional<TensorView> Arguments::optional_input(const char* name, nb::handle array) {
  if (array.is_none()) return std::nullopt;
  return input(name, array);
}

TensorView Arguments::codes(const char* name, nb::handle array, Format format) {
  const ArrayInfo info(array);
  const FormatInfo expected = format_info(format);
  const auto has_formats_name = [&] {
    return array.attr("dtype").is(numpy_dtype(format)) ||
           (expected.bits == 8 && text(name, dtype_name(array)) == expected.name);
  };
  if (info.dtype() != expected.storage && !has_formats_name()) {
    throw DTypeError(std::string(op_) + ": " + name + " of " + std::string(expected.name) +
                     " must be " + nb::str(numpy_dtype(format)).c_str() + ", not " +
                     nb::str(dtype_name(array)).c_str());
  }
  return view_of(name, array, info, expected.storage);
}

Quantization Arguments::quantization(nb::handle described) {
  const nb::object axis = described[3];
  const nb::object block = described[4];
  Quantization result{format(described[0]), input("scale", described[1]),
                      optional_input("zero_point", described[2])};
  result.global_scale = optional_input("global_scale", described[5]);
  if (!axis.is_none() && !block.is_none()) {
    fail("give axis or block, not both: they are " + shown(axis) + " and " + shown(block));
  }
  if (!axis.is_none()) result.granularity = Granularity::per_channel(small_integer("axis", axis));
  if (!block.is_none()) result.granularity = Granularity::per_block(dims("block", block));
  return result;
}

QuantizedView Arguments::quantized(nb::handle codes, nb::handle described) {
  const Quantization quantization = this->quantization(described);
  return {this->codes("codes", codes, quantization.format), quantization};
}

Output Arguments::output(const char* name, nb::handle out, const TensorSpec& spec) const {
  return output_as(name, out, spec, numpy_dtype(spec.dtype));
}

Output Arguments::output(const char* name, nb::handle out, const TensorSpec& spec,
                         Format format) const {
  return output_as(name, out, spec, numpy_dtype(format));
}

nb::tuple Arguments::run_scaled(const QuantizedSpec& spec, nb::handle out,
                                const ScaledOperator& op) const {
  const auto given = [&](int part) { return out.is_none() ? nb::none() : nb::object(out[part]); };
  const Output codes = output("out.codes", given(0), spec.codes, spec.format);
  const Output scale = output("out.scale", given(1), spec.scale);
  MutableQuantizedView view{codes.view, scale.view};
  // The core refuses an `out` in which such a part is missing or not wanted.
  const auto optional_part = [&](const char* name, nb::object array,
                                 const std::optional<TensorSpec>& wanted,
                                 std::optional<MutableTensorView>& to) {
    if (wanted && (out.is_none() || !array.is_none())) {
      const Output part = output(name, array, *wanted);
      to = part.view;
      return part.array;
    }
    if (!array.is_none()) to = target(name, array);
    return array;
  };
  const nb::object zero_point =
      optional_part("out.zero_point", given(2), spec.zero_point, view.zero_point);
  const nb::object global_scale =
      optional_part("out.global_scale", given(3), spec.global_scale, view.global_scale);
  run([&](const Context& context) { op(context, view); });

  const auto& [scheme, axis, block] = spec.granularity;
  return nb::make_tuple(
      codes.array, scale.array, zero_point,
      scheme == QScheme::PerChannelAffine ? nb::object(nb::int_(axis)) : nb::none(),
      scheme == QScheme::PerBlockAffine ? nb::object(to_tuple(block)) : nb::none(), global_scale);
}

MutableTensorView Arguments::target(const char* name, nb::handle array) const {
  const ArrayInfo info(array);
  order(name, array, info, /*writes=*/true);
  return info.view(dtype_of(name, array, info));
}

nb::object Arguments::new_result(const TensorSpec& spec, nb::handle dtype) const {
  if (gpu_.is_none()) return new_array(spec, dtype);
  return gpu_.attr("new_result")(to_tuple(spec.shape), strides_of(spec), dtype);
}

Output Arguments::output_as(const char* name, nb::handle out, const TensorSpec& spec,
                            nb::handle dtype) const {
  nb::object array = out.is_none() ? new_result(spec, dtype) : nb::borrow(out);
  const ArrayInfo info(array);
  if (!out.is_none()) {
    const nb::object actual = out.attr("dtype");
    if (!actual.equal(dtype)) {
      throw DTypeError(std::string(op_) + ": " + name + " must be " + nb::str(dtype).c_str() +
                       ", not " + nb::str(actual).c_str());
    }
    check_rank(name, info.rank());
    if (!info.writable()) fail(std::string(name) + " is read-only");
    if (!info.viewable()) fail(std::string(name) + " has strides that are not whole elements");
    order(name, out, info, /*writes=*/true);
  }
  return {array, info.view(spec.dtype)};
}

}  // namespace lowcast::python
