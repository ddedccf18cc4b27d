#include "arrays.h"

#include <nanobind/ndarray.h>

#include <array>
#include <bit>
#include <memory>
#include <vector>

namespace lowcast::python {

namespace {

constexpr int kNotSwapped = 0x200;
constexpr int kWritable = 0x400;

constexpr std::array kDTypes{DType::Float32,    DType::Float16,   DType::BFloat16, DType::Float64,
                             DType::Int8,       DType::UInt8,     DType::Int32,    DType::Int64,
                             DType::Float8E8M0, DType::Float8E4M3};

/// Looked up once, and never released: the interpreter may be gone when statics are destroyed.
struct NumPy {
  nb::handle ndarray;
  nb::handle array_struct_name;
  std::array<nb::handle, kDTypes.size()> dtypes;
  std::vector<nb::handle> code_dtypes;
};

NumPy find_numpy() {
  const nb::module_ ml_dtypes = nb::module_::import_("ml_dtypes");
  const nb::module_ numpy = nb::module_::import_("numpy");
  const auto dtype_named = [&](std::string_view name) {
    return numpy.attr("dtype")(nb::str(name.data(), name.size())).release();
  };
  NumPy found{nb::object(numpy.attr("ndarray")).release(),
              PyUnicode_InternFromString("__array_struct__"),
              {},
              {}};
  for (const DType dtype : kDTypes)
    found.dtypes[static_cast<size_t>(dtype)] = dtype_named(name(dtype));
  for (const Format format : formats()) {
    const FormatInfo info = format_info(format);
    const bool has_own =
        info.bits == 8 && nb::hasattr(ml_dtypes, nb::str(info.name.data(), info.name.size()));
    found.code_dtypes.push_back(dtype_named(has_own ? info.name : name(info.storage)));
  }
  return found;
}

/// First called while the module is imported, so no other thread waits here with the GIL held.
const NumPy& numpy() {
  static const auto* const found = new NumPy(find_numpy());
  return *found;
}

/// From this size on, the core's memory is worth the cost of wrapping it: it has no page faults.
constexpr int64_t kLargeArray = int64_t{2} << 20;

nb::object new_buffer(const TensorSpec& spec) {
  auto tensor = std::make_unique<Tensor>(spec);
  auto* bytes = tensor->data<uint8_t>();
  const auto size = static_cast<size_t>(tensor->size_in_bytes());
  return nb::ndarray<nb::numpy, uint8_t>(bytes, {size}, keep_alive(std::move(tensor))).cast();
}

template <class Array>
nb::tuple as_unsigned(const Array& tensor) {
  const nb::dlpack::dtype type = tensor.dtype();
  const std::vector<size_t> shape(tensor.shape_ptr(), tensor.shape_ptr() + tensor.ndim());
  // Given a null pointer, NumPy would allocate an array and leave it uninitialised.
  if (tensor.data() == nullptr && tensor.size() > 0) throw nb::value_error("it has no memory");
  for (size_t axis = 0; axis < shape.size(); ++axis) {
    // In bytes, which NumPy counts, such a stride could wrap round to a small one.
    const int64_t stride = tensor.stride(axis);
    if (shape[axis] > 1 && tensor.size() > 0 && (stride > kMaxElements || stride < -kMaxElements)) {
      throw nb::value_error("its strides reach over 2^48 elements");
    }
  }
  const nb::capsule owner = keep_alive(std::make_unique<Array>(tensor));
  const nb::dlpack::dtype bits{static_cast<uint8_t>(nb::dlpack::dtype_code::UInt),
                               static_cast<uint8_t>(type.bits * type.lanes), 1};
  using Result =
      std::conditional_t<Array::ReadOnly, nb::ndarray<nb::numpy, nb::ro>, nb::ndarray<nb::numpy>>;
  return nb::make_tuple(
      Result(tensor.data(), shape.size(), shape.data(), owner, tensor.stride_ptr(), bits),
      type.code);
}

}  // namespace

ArrayInfo::ArrayInfo(nb::handle array) : array_(array) {
  if (nb::isinstance(array, numpy().ndarray)) {
    read_numpy_array();
  } else {
    read_device_array();
  }
}

void ArrayInfo::read_numpy_array() {
  capsule_ = nb::getattr(array_, numpy().array_struct_name);
  const void* interface = PyCapsule_GetPointer(capsule_.ptr(), nullptr);
  if (interface == nullptr) throw nb::python_error();
  interface_ = *static_cast<const Interface*>(interface);
}

void ArrayInfo::read_device_array() {
  for (const char* part : {"shape", "strides"}) {
    const nb::tuple values(array_.attr(part));
    for (const nb::handle value : values) extents_.push_back(nb::cast<Py_intptr_t>(value));
  }
  const size_t rank = extents_.size() / 2;
  const nb::object dtype = array_.attr("dtype");
  memory_ = Memory::Cuda;
  interface_.rank = static_cast<int>(rank);
  interface_.kind = nb::cast<char>(dtype.attr("kind"));
  interface_.item_size = nb::cast<int>(dtype.attr("itemsize"));
  interface_.flags = kNotSwapped | (nb::cast<bool>(array_.attr("_writable")) ? kWritable : 0);
  interface_.shape = extents_.data();
  interface_.strides = extents_.data() + rank;
  interface_.data = std::bit_cast<void*>(nb::cast<uintptr_t>(array_.attr("_address")));
}

std::optional<DType> ArrayInfo::dtype() const {
  const int size = interface_.item_size;
  switch (interface_.kind) {
    case 'f':
      if (size == 2) return DType::Float16;
      if (size == 4) return DType::Float32;
      if (size == 8) return DType::Float64;
      break;
    case 'i':
      if (size == 1) return DType::Int8;
      if (size == 4) return DType::Int32;
      if (size == 8) return DType::Int64;
      break;
    case 'u':
      if (size == 1) return DType::UInt8;
      break;
    default:
      const nb::object scalar_type = array_.attr("dtype").attr("type");
      for (const DType dtype : {DType::BFloat16, DType::Float8E8M0, DType::Float8E4M3}) {
        if (scalar_type.is(numpy_dtype(dtype).attr("type"))) return dtype;
      }
  }
  return std::nullopt;
}

int ArrayInfo::rank() const { return interface_.rank; }

bool ArrayInfo::writable() const { return (interface_.flags & kWritable) != 0; }

bool ArrayInfo::viewable() const {
  for (int axis = 0; axis < rank(); ++axis) {
    if (interface_.shape[axis] > 1 && interface_.strides[axis] % interface_.item_size != 0) {
      return false;
    }
  }
  return (interface_.flags & kNotSwapped) != 0 || interface_.item_size == 1;
}

MutableTensorView ArrayInfo::view(DType dtype) const {
  MutableTensorView view{interface_.data, dtype, Dims{}, Dims{}, memory_};
  for (int axis = 0; axis < rank(); ++axis) {
    view.shape.push_back(interface_.shape[axis]);
    view.strides.push_back(interface_.strides[axis] / interface_.item_size);
  }
  return view;
}

nb::handle numpy_dtype(Format format) { return numpy().code_dtypes[static_cast<size_t>(format)]; }

nb::handle numpy_dtype(DType dtype) { return numpy().dtypes[static_cast<size_t>(dtype)]; }

nb::object new_array(const TensorSpec& spec, nb::handle dtype) {
  const int64_t size = spec.shape.product() * size_of(spec.dtype);
  if (size < kLargeArray && spec.layout == Layout::RowMajor) {
    return numpy().ndarray(to_tuple(spec.shape), dtype);
  }
  const nb::object buffer = size < kLargeArray ? nb::none() : new_buffer(spec);
  return numpy().ndarray(to_tuple(spec.shape), dtype, buffer, 0, strides_of(spec));
}

nb::tuple strides_of(const TensorSpec& spec) {
  Dims strides = dense_strides(spec.shape, spec.layout);
  for (int axis = 0; axis < strides.rank(); ++axis) strides[axis] *= size_of(spec.dtype);
  return to_tuple(strides);
}

nb::tuple to_tuple(const Dims& dims) {
  auto tuple = nb::steal<nb::tuple>(PyTuple_New(dims.rank()));
  for (int axis = 0; axis < dims.rank(); ++axis) {
    PyTuple_SetItem(tuple.ptr(), axis, nb::int_(dims[axis]).release().ptr());
  }
  return tuple;
}

nb::tuple from_dlpack(nb::handle tensor) {
  nb::ndarray<> writable;
  if (nb::try_cast(tensor, writable, /*convert=*/false)) return as_unsigned(writable);
  return as_unsigned(nb::cast<nb::ndarray<nb::ro>>(tensor, /*convert=*/false));
}

}  // namespace lowcast::python
