#include "ops/check.h"

#include <algorithm>
#include <array>
#include <cstdlib>
#include <utility>

#include "ops/operator_formats.h"

namespace lowcast {
namespace {

struct AddressRange {
  uintptr_t begin = 0;
  uintptr_t end = 0;

  bool meets(const AddressRange& other) const { return begin < other.end && other.begin < end; }
};

/// Within this bound, no offset in bytes overflows.
bool has_reachable_elements(const TensorView& view) {
  for (int axis = 0; axis < view.rank(); ++axis) {
    if (view.shape[axis] <= 1) continue;
    const int64_t longest = kMaxElements / (view.shape[axis] - 1);
    if (view.strides[axis] > longest || view.strides[axis] < -longest) return false;
  }
  return true;
}

AddressRange addresses_of(const std::optional<TensorView>& view) {
  if (!view || view->size() == 0) return {};
  const auto first = reinterpret_cast<uintptr_t>(view->data);
  const int64_t element = size_of(view->dtype);
  AddressRange range{first, first + element};
  for (int axis = 0; axis < view->rank(); ++axis) {
    const int64_t reach = (view->shape[axis] - 1) * view->strides[axis] * element;
    (reach < 0 ? range.begin : range.end) += reach;
  }
  return range;
}

/// Whether each axis steps over all the axes of smaller stride, so that no address repeats.
bool has_distinct_elements(const TensorView& view) {
  if (view.size() == 0) return true;
  std::array<std::pair<int64_t, int64_t>, kMaxRank> axes{};
  for (int axis = 0; axis < view.rank(); ++axis) {
    // The stride of an axis with one element is unchecked, and may have no absolute value.
    if (view.shape[axis] > 1) axes[axis] = {std::abs(view.strides[axis]), view.shape[axis]};
  }
  std::sort(axes.begin(), axes.end());
  int64_t reach = 0;
  for (const auto& [stride, extent] : axes) {
    if (extent == 0) continue;
    if (stride <= reach) return false;
    reach += (extent - 1) * stride;
  }
  return true;
}

}  // namespace

void Check::dtype(std::string_view name, DType actual, std::initializer_list<DType> allowed) const {
  if (std::find(allowed.begin(), allowed.end(), actual) != allowed.end()) return;
  throw DTypeError(message(op_, ": ", name, " must be ", alternatives(allowed), ", not ", actual));
}

void Check::float_input(std::string_view name, DType actual) const {
  dtype(name, actual, {DType::Float32, DType::Float16, DType::BFloat16, DType::Float64});
}

void Check::float_output(std::string_view name, DType actual) const {
  dtype(name, actual, {DType::Float32, DType::Float16, DType::BFloat16});
}

void Check::shape(std::string_view name, const Dims& shape) const {
  int64_t elements = 1;
  for (const int64_t extent : shape) {
    if (extent < 0) fail(name, " has the shape ", shape, ", with a negative extent");
    if (__builtin_mul_overflow(elements, std::max<int64_t>(extent, 1), &elements) ||
        elements > kMaxElements) {
      fail(name, " has the shape ", shape, ", which is over the limit of 2^48 elements");
    }
  }
}

void Check::rank(std::string_view name, const Dims& shape, int least, int most) const {
  this->shape(name, shape);
  if (shape.rank() >= least && shape.rank() <= most) return;
  if (least == most) fail(name, " must have rank ", least, ", but its shape is ", shape);
  fail(name, " must have rank ", least, " to ", most, ", but its shape is ", shape);
}

const FormatRow& Check::format(Format format) const {
  if (static_cast<size_t>(format) >= table::kRows.size()) {
    fail("there is no format number ", static_cast<int>(format));
  }
  if (takes_format(op_, row_of(format))) return row_of(format);
  fail("format must be ", alternatives(formats(op_)), ", not ", format);
}

Rounding Check::rounding(const FormatRow& format, std::optional<Rounding> rounding) const {
  const Roundings& allowed = format.roundings;
  if (!rounding) return format.default_rounding();
  if (std::find(allowed.begin(), allowed.end(), *rounding) != allowed.end()) return *rounding;
  fail("rounding for ", format.name, " must be ",
       alternatives(std::span(allowed.begin(), allowed.end())), ", not ", *rounding);
}

float Check::limit(const FormatRow& format, float dst_type_max) const {
  const double greatest = row_of(Format::HiFloat8).max;
  if (!(dst_type_max >= 0 && dst_type_max <= greatest)) {
    fail("dst_type_max must be from 0 to ", greatest, ", not ", dst_type_max);
  }
  const bool applies = format.family == Family::HiFloat && dst_type_max != 0;
  return applies ? dst_type_max : static_cast<float>(format.max);
}

TensorSpec Check::codes_for(const FormatRow& format, const Dims& shape, Layout layout) const {
  TensorSpec codes{format.storage, shape, layout};
  if (!format.packed()) return codes;
  if (shape.rank() == 0 || shape.back() % 2 != 0) {
    fail(format.name,
         " packs two codes to a byte, so the last axis must be even, but the shape is ", shape);
  }
  codes.shape.back() /= 2;
  return codes;
}

Dims Check::values_of(const FormatRow& format, DType dtype, const Dims& codes) const {
  if (dtype != format.storage) {
    throw DTypeError(
        message(op_, ": codes of ", format.name, " must be ", format.storage, ", not ", dtype));
  }
  rank("codes", codes, format.packed() ? 1 : 0, kMaxRank);
  Dims values = codes;
  if (format.packed()) values.back() *= 2;
  return values;
}

void Check::output(std::string_view name, const MutableTensorView& view,
                   const TensorSpec& spec) const {
  dtype(name, view.dtype, {spec.dtype});
  if (view.shape != spec.shape) fail(name, " must have shape ", spec.shape, ", not ", view.shape);
}

void Check::outputs(const MutableQuantizedView& out, const QuantizedSpec& spec) const {
  output("out.codes", out.codes, spec.codes);
  output("out.scale", out.scale, spec.scale);
  if (out.zero_point && spec.zero_point) {
    output("out.zero_point", *out.zero_point, *spec.zero_point);
  } else if (out.zero_point || spec.zero_point) {
    fail(out.zero_point ? "out has a zero_point, but a symmetric result has none"
                        : "out has no zero_point, but an asymmetric result needs one");
  }
  if (out.global_scale && spec.global_scale) {
    output("out.global_scale", *out.global_scale, *spec.global_scale);
  } else if (out.global_scale || spec.global_scale) {
    fail(out.global_scale ? "out has a global_scale, but the result has none"
                          : "out has no global_scale, but the result needs one");
  }
}

void Check::memory(Arguments data, Arguments parameters, Arguments outputs) const {
  for (const auto& arguments : {data, parameters, outputs}) {
    for (const auto& [name, view] : arguments) {
      if (!view) continue;
      if (view->strides.rank() != view->rank()) {
        fail(name, " has the shape ", view->shape, " but the strides ", view->strides);
      }
      if (view->size() > 0 && !has_reachable_elements(*view)) {
        fail(name, " has the strides ", view->strides, ", which reach over 2^48 elements");
      }
      if (view->data == nullptr && view->size() > 0) fail(name, " has a null data pointer");
    }
  }
  for (const Argument& output : outputs) {
    if (output.view && !has_distinct_elements(*output.view)) {
      fail(output.name, " overlaps itself: its shape is ", output.view->shape, " and its strides ",
           output.view->strides);
    }
    const AddressRange written = addresses_of(output.view);
    for (const auto& arguments : {data, parameters, outputs}) {
      for (const Argument& other : arguments) {
        if (&other != &output && written.meets(addresses_of(other.view))) {
          fail(output.name, " overlaps ", other.name, " in memory");
        }
      }
    }
  }
}

void Check::lies_in(Memory memory, Arguments arguments) const {
  for (const auto& [name, view] : arguments) {
    if (!view || view->memory == memory) continue;
    fail(name, memory == Memory::Cuda ? " is in host memory, but the call runs on a GPU"
                                      : " is in a GPU's memory, but the call runs on the host");
  }
}

}  // namespace lowcast
