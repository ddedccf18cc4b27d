// Which formats each operator takes.
#pragma once

#include <string_view>

#include "format/table.h"

namespace lowcast {

/// `op` is the name that its errors begin with. One that only reads codes takes every format.
bool takes_format(std::string_view op, const FormatRow& format);

}  // namespace lowcast
