// RMS norm and SwiGLU, alone and before a quantizer.
#pragma once

#include <nanobind/nanobind.h>

namespace lowcast::python {

void bind_fused(nanobind::module_& module);

}  // namespace lowcast::python
