// Reads the arguments of one call from Python, with errors that name the operator.
#pragma once

#include <nanobind/nanobind.h>

#include <functional>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "arrays.h"
#include "lowcast/context.h"
#include "lowcast/error.h"
#include "lowcast/quantized_tensor.h"

namespace lowcast::python {

/// An array for a result, and the view that the core writes through.
struct Output {
  nb::object array;
  MutableTensorView view;
};

template <class Function>
auto without_gil(const Function& function) {
  const nb::gil_scoped_release released;
  return function();
}

/// Every argument is positional, and may be None.
template <class Result, class... Handles>
void bind(nb::module_& module, const char* name, Result (*function)(Handles...)) {
  module.def(name, function, (static_cast<void>(sizeof(Handles)), nb::arg().none())...);
}

/// From a Stream of lowcast._arrays.cuda.
CudaContext cuda_context(nb::handle stream);

class Arguments {
 public:
  /// `gpu` is None, or the Call of lowcast._arrays.cuda that makes this call's results and orders
  /// it after other streams' work on its arrays.
  explicit Arguments(std::string_view op, nb::handle gpu = Py_None) : op_(op), gpu_(gpu) {}

  /// Calls `op(context)` without the GIL, on the CPU or on the call's stream.
  template <class Operator>
  auto run(const Operator& op) const {
    Context context;
    if (!gpu_.is_none()) context.cuda = cuda_context(gpu_.attr("stream"));
    return without_gil([&] { return op(context); });
  }

  using ScaledOperator = std::function<void(const Context&, const MutableQuantizedView&)>;
  /// Runs an operator that gives codes with their scales. `out` is (codes, scale, zero_point,
  /// global_scale) or None. Returns (codes, scale, zero_point, axis, block, global_scale).
  nb::tuple run_scaled(const QuantizedSpec& spec, nb::handle out, const ScaledOperator& op) const;

  bool flag(const char* name, nb::handle value) const;
  int64_t integer(const char* name, nb::handle value) const;
  /// An integer that is refused, not wrapped, if it needs more than 32 bits.
  int small_integer(const char* name, nb::handle value) const;
  double number(const char* name, nb::handle value) const;
  /// A number, rounded to single precision.
  float single(const char* name, nb::handle value) const;
  std::string_view text(const char* name, nb::handle value) const;
  /// A sequence of integers, or a single one.
  Dims dims(const char* name, nb::handle value) const;

  template <class Parse>
  auto choice(const char* name, nb::handle value, const Parse& parse) const {
    const std::string_view text = this->text(name, value);
    try {
      return parse(text);
    } catch (const Error& error) {
      fail(error.what());
    }
  }

  Format format(nb::handle value) const;
  std::optional<Rounding> rounding(nb::handle value, nb::handle format) const;
  /// The type of a result, from a NumPy dtype.
  DType dtype(nb::handle value, const char* name = "dtype") const;

  /// `array` is a NumPy array or a DeviceArray. The view lasts as long as it and this object do.
  TensorView input(const char* name, nb::handle array);
  std::optional<TensorView> optional_input(const char* name, nb::handle array);
  /// Also takes an array whose dtype has the format's name.
  TensorView codes(const char* name, nb::handle array, Format format);

  /// From (format, scale, zero_point, axis, block, global_scale).
  Quantization quantization(nb::handle described);
  QuantizedView quantized(nb::handle codes, nb::handle described);

  /// `out`, or a new array if that is None.
  Output output(const char* name, nb::handle out, const TensorSpec& spec) const;
  Output output(const char* name, nb::handle out, const TensorSpec& spec, Format format) const;

  /// An array of the package's own, to be written whatever its type and shape.
  MutableTensorView target(const char* name, nb::handle array) const;

  [[noreturn]] void fail(const std::string& reason) const;
  [[noreturn]] void fail_type(const char* name, const std::string& expected, nb::handle got) const;

 private:
  DType dtype_of(const char* name, nb::handle array, const ArrayInfo& info) const;
  void order(const char* name, nb::handle array, const ArrayInfo& info, bool writes) const;
  nb::object new_result(const TensorSpec& spec, nb::handle dtype) const;
  TensorView view_of(const char* name, nb::handle array, const ArrayInfo& info, DType dtype);
  Output output_as(const char* name, nb::handle out, const TensorSpec& spec,
                   nb::handle dtype) const;
  void check_rank(const char* name, int rank) const;

  std::string_view op_;
  nb::handle gpu_;
  std::vector<nb::object> copies_;
};

}  // namespace lowcast::python
