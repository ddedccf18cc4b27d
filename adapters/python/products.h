// Packed weights and matrix products.
#pragma once

#include <nanobind/nanobind.h>

namespace lowcast::python {

void bind_products(nanobind::module_& module);

}  // namespace lowcast::python
