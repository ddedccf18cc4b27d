#include "lowcast/quantized_tensor.h"

#include "ops/blocks.h"

namespace lowcast {
namespace {

constexpr Check kCheck("QuantizedTensor");

}  // namespace

Dims QuantizedView::shape() const {
  return kCheck.values_of(kCheck.format(quantization.format), codes.dtype, codes.shape);
}

Dims QuantizedView::block() const {
  return resolve_block(kCheck, shape(), quantization.granularity);
}

std::optional<int> QuantizedView::axis() const {
  if (quantization.granularity.scheme != QScheme::PerChannelAffine) return std::nullopt;
  return resolve_axis(kCheck, shape(), quantization.granularity.axis);
}

void QuantizedView::validate() const {
  check_quantized(kCheck, *this);
  const Call call({});
  check_scales(kCheck, call, quantization.scale, ScaleValues::NotNegative);
  check_global_scale(kCheck, call, quantization.global_scale);
  // A Float32 zero point is an offset from dynamic_quant, and may be any number.
  if (quantization.zero_point && quantization.zero_point->dtype == DType::Int32) {
    check_zero_points(kCheck, call, quantization.zero_point, row_of(quantization.format));
  }
}

QuantizedTensor::QuantizedTensor(const QuantizedSpec& spec)
    : format_(spec.format),
      granularity_(spec.granularity),
      codes_(spec.codes),
      scale_(spec.scale),
      zero_point_(spec.zero_point),
      global_scale_(spec.global_scale) {
  check_quantized(kCheck, view());
}

QuantizedView QuantizedTensor::view() const {
  QuantizedView view{codes_.view(), {format_, scale_.view(), std::nullopt, granularity_}};
  if (zero_point_) view.quantization.zero_point = zero_point_->view();
  if (global_scale_) view.quantization.global_scale = global_scale_->view();
  return view;
}

MutableQuantizedView QuantizedTensor::mutable_view() {
  MutableQuantizedView view{codes_.view(), scale_.view()};
  if (zero_point_) view.zero_point = zero_point_->view();
  if (global_scale_) view.global_scale = global_scale_->view();
  return view;
}

}  // namespace lowcast
