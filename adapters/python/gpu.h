// The core's CUDA runtime and DLPack's capsules, on which lowcast._arrays.cuda is built.
#pragma once

#include <nanobind/nanobind.h>

namespace lowcast::python {

void bind_gpu(nanobind::module_& module);

}  // namespace lowcast::python
