#include "ops/blocks.h"

#include <algorithm>
#include <cmath>

#include "ops/layout.h"

namespace lowcast {
namespace {

/// Whether `shape` is `counts` with any of its extents of 1 left out.
bool abbreviates(const Dims& shape, const Dims& counts) {
  int matched = 0;
  for (const int64_t count : counts) {
    if (matched < shape.rank() && shape[matched] == count) {
      ++matched;
    } else if (count != 1) {
      return false;
    }
  }
  return matched == shape.rank();
}

void check_scale_shape(const Check& check, const Dims& shape, const Quantization& quantization) {
  const Dims& actual = quantization.scale.shape;
  const Granularity& granularity = quantization.granularity;
  const Dims block = resolve_block(check, shape, granularity);
  const Dims counts = block_counts(shape, block);

  if (granularity.scheme == QScheme::PerTensorAffine) {
    if (actual.product() == 1) return;
    check.fail("scale must be one value when there is no axis or block, but its shape is ", actual);
  }
  if (abbreviates(actual, counts)) return;
  if (granularity.scheme == QScheme::PerChannelAffine) {
    check.fail("scale must have shape [", counts.product(), "] for axis ", granularity.axis, " of ",
               shape, ", not ", actual);
  }
  check.fail("scale must have shape ", counts, " for ", shape, " in blocks of ", block, ", not ",
             actual);
}

bool is_allowed(float scale, ScaleValues allowed) {
  return allowed == ScaleValues::Positive ? scale > 0 && scale < kInf : !(scale < 0);
}

/// Whether each Float8E4M3 is finite and positive. The loop has no branch, so it vectorises.
bool are_positive_codes(const std::byte* codes, int64_t count) {
  uint8_t greatest = 0;
  for (int64_t i = 0; i < count; ++i) {
    greatest = std::max(greatest, static_cast<uint8_t>(load_unaligned<uint8_t>(codes, i) - 1));
  }
  return greatest < row_of(Format::Float8E4M3FN).minifloat.max_code;
}

}  // namespace

Dims block_counts(const Dims& shape, const Dims& block) {
  Dims counts;
  for (int axis = 0; axis < shape.rank(); ++axis) {
    counts.push_back(block[axis] == 0 ? 1 : ceil_div(shape[axis], block[axis]));
  }
  return counts;
}

int resolve_axis(const Check& check, const Dims& shape, int axis) {
  if (axis < -shape.rank() || axis >= shape.rank()) {
    check.fail("axis ", axis, " is out of range for the shape ", shape);
  }
  return axis < 0 ? axis + shape.rank() : axis;
}

Dims resolve_block(const Check& check, const Dims& shape, const Granularity& granularity) {
  if (granularity.scheme > QScheme::PerBlockAffine) {
    check.fail("there is no scheme number ", static_cast<int>(granularity.scheme));
  }
  Dims block = shape;
  if (granularity.scheme == QScheme::PerChannelAffine) {
    block[resolve_axis(check, shape, granularity.axis)] = 1;
  } else if (granularity.scheme == QScheme::PerBlockAffine) {
    const Dims& given = granularity.block;
    const int missing = shape.rank() - given.rank();
    if (missing < 0) check.fail("block ", given, " has more axes than the shape ", shape);
    for (int axis = 0; axis < shape.rank(); ++axis) {
      block[axis] = axis < missing ? 1 : given[axis - missing];
      if (block[axis] < std::min<int64_t>(shape[axis], 1)) {
        check.fail("block must have positive extents, not ", given);
      }
    }
  }
  return block;
}

void check_quantization(const Check& check, const Dims& shape, const Quantization& quantization) {
  const TensorView& scale = quantization.scale;
  check.dtype("scale", scale.dtype, {DType::Float32, DType::Float8E8M0, DType::Float8E4M3});
  check.shape("scale", scale.shape);
  check_scale_shape(check, shape, quantization);
  if (const auto& zero_point = quantization.zero_point) {
    check.dtype("zero_point", zero_point->dtype, {DType::Int32, DType::Float32});
    if (zero_point->shape != scale.shape) {
      check.fail("zero_point must have the scale's shape ", scale.shape, ", not ",
                 zero_point->shape);
    }
  }
  if (const auto& global_scale = quantization.global_scale) {
    check.dtype("global_scale", global_scale->dtype, {DType::Float32});
    check.shape("global_scale", global_scale->shape);
    if (global_scale->size() != 1) {
      check.fail("global_scale must be one value, but its shape is ", global_scale->shape);
    }
  }
  check.memory({{"scale", scale},
                {"zero_point", quantization.zero_point},
                {"global_scale", quantization.global_scale}},
               {});
}

Dims check_quantized(const Check& check, const QuantizedView& q) {
  const FormatRow& format = check.format(q.quantization.format);
  const Dims shape = check.values_of(format, q.codes.dtype, q.codes.shape);
  check_quantization(check, shape, q.quantization);
  return shape;
}

void check_scale(const Check& check, float scale, int64_t index, ScaleValues allowed) {
  if (is_allowed(scale, allowed)) return;
  check.fail("scale must ",
             allowed == ScaleValues::Positive ? "be finite and positive" : "not be negative",
             ", but element ", index, " is ", scale);
}

void check_scales(const Check& check, const Call& call, const TensorView& view,
                  ScaleValues allowed) {
  const DenseInput dense = DenseInput::if_on_host(call, view);
  const Source scales = dense.source();
  if (!scales) return;
  if (scales.dtype == DType::Float8E4M3 && are_positive_codes(scales.data, view.size())) return;
  for (int64_t i = 0, count = view.size(); i < count; ++i) {
    // Small blocks have so many scales that this loop shows beside the kernel.
    const float scale =
        scales.dtype == DType::Float32 ? load_unaligned<float>(scales.data, i) : scales[i];
    if (!is_allowed(scale, allowed)) check_scale(check, scale, i, allowed);
  }
}

void check_global_scale(const Check& check, const Call& call,
                        const std::optional<TensorView>& view) {
  const DenseInput dense = DenseInput::if_on_host(call, view);
  if (dense.source() && !is_allowed(dense.source()[0], ScaleValues::Positive)) {
    check.fail("global_scale must be finite and positive, not ", dense.source()[0]);
  }
}

void check_zero_points(const Check& check, const Call& call, const std::optional<TensorView>& view,
                       const FormatRow& format) {
  const DenseInput dense = DenseInput::if_on_host(call, view);
  const Source zero_points = dense.source();
  if (!view || !zero_points) return;
  const bool is_int32 = zero_points.dtype == DType::Int32;
  for (int64_t i = 0, count = view->size(); i < count; ++i) {
    const double value = is_int32 ? load_unaligned<int32_t>(zero_points.data, i)
                                  : static_cast<double>(zero_points[i]);
    if (format.family != Family::Integer && value != 0) {
      check.fail("zero_point must be 0 for ", format.name, ", but element ", i, " is ", value);
    }
    if (format.family == Family::Integer &&
        (value < format.min || value > format.max || (!is_int32 && value != std::trunc(value)))) {
      check.fail("zero_point must be a whole number from ", static_cast<int64_t>(format.min),
                 " to ", static_cast<int64_t>(format.max), " for ", format.name, ", but element ",
                 i, " is ", value);
    }
  }
}

DenseScales::DenseScales(const Check& check, const Call& call, const Dims& shape,
                         const Quantization& quantization, Layout layout)
    : scale_(call, quantization.scale),
      zero_point_(call, quantization.zero_point),
      count_(quantization.scale.size()) {
  const Dims block = resolve_block(check, shape, quantization.granularity);
  const Dims strides = dense_strides(block_counts(shape, block));
  scales_ = {{in_memory_order(shape, layout), in_memory_order(block, layout),
              in_memory_order(strides, layout)},
             scale_.source(),
             zero_point_.source()};
  const auto& global_scale = quantization.global_scale;
  if (call.stream() == nullptr) {
    if (global_scale) scales_.global_scale = DenseInput(call, global_scale).source()[0];
  } else if (count_ > 0 && (global_scale || quantization.scale.dtype == DType::Float8E4M3)) {
    fold(call, global_scale);
  }
}

void DenseScales::fold(const Call& call, const std::optional<TensorView>& global_scale) {
  const DenseInput factor(call, global_scale);
  folded_ = {call.scratch(call.memory()), count_};
  const Source own = scales_.scale;
  const Sink out = Sink::of(folded_.data());
  if (const FormatRow* format = scale_format(own.dtype)) {
    call.run(DecodeTask{{own.data, format, {BlockGrid::whole(count_), factor.source()}}, out});
  } else {
    call.run(EpilogueTask{own, count_, 1, {}, factor.source(), {}, 1, {}, out});
  }
  scales_.scale = {out.data, out.dtype};
}

}  // namespace lowcast
