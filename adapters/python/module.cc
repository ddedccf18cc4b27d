// lowcast._core: private to the package, whose Python functions are the interface.
#include <nanobind/nanobind.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include "arguments.h"
#include "calibrator.h"
#include "fused.h"
#include "gpu.h"
#include "lowcast/context.h"
#include "operators.h"
#include "products.h"

namespace lowcast::python {
namespace {

void translate_error(const std::exception_ptr& error, void* /*payload*/) {
  try {
    std::rethrow_exception(error);
  } catch (const DTypeError& wrong_type) {
    PyErr_SetString(PyExc_TypeError, wrong_type.what());
  }
}

std::vector<std::string_view> format_names(std::string_view op) {
  std::vector<std::string_view> names;
  for (const Format format : formats(op)) names.push_back(name(format));
  return names;
}

/// Returns (name, bits, min, max, roundings, dtype of the codes).
nb::tuple describe_format(nb::handle name) {
  const Format format = Arguments("format_info").format(name);
  const FormatInfo info = format_info(format);
  nb::list roundings;
  for (const Rounding rounding : info.roundings) roundings.append(lowcast::name(rounding));
  return nb::make_tuple(info.name, info.bits, info.min, info.max, nb::tuple(roundings),
                        numpy_dtype(format));
}

void py_set_num_threads(nb::handle n) {
  set_num_threads(Arguments("set_num_threads").small_integer("n", n));
}

void py_set_target(nb::handle name) { set_target(Arguments("set_target").text("name", name)); }

void define_module(nb::module_& module) {
  numpy_dtype(DType::Float32);  // Looks NumPy up now, under the import lock.
  // Any other lowcast::Error is a std::invalid_argument, which nanobind raises as ValueError.
  nb::register_exception_translator(translate_error);

  bind_gpu(module);
  bind_operators(module);
  bind_products(module);
  bind_fused(module);
  bind_calibrator(module);
  module.def("from_dlpack", from_dlpack);
  module.def("formats", format_names, nb::arg("op") = "");
  module.def("format_info", describe_format, nb::arg().none());
  module.def("set_num_threads", py_set_num_threads, nb::arg().none());
  module.def("get_num_threads", get_num_threads);
  module.def("targets", targets);
  module.def("set_target", py_set_target, nb::arg().none());
  module.def("active_target", active_target);
  module.def("backends", backends);
  module.def("version", version);
}

}  // namespace
}  // namespace lowcast::python

NB_MODULE(_core, module) { lowcast::python::define_module(module); }
