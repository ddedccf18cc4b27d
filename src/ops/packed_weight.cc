#include "lowcast/packed_weight.h"

#include <algorithm>
#include <cmath>
#include <cstring>

#include "cpu/matmul/packing.h"
#include "lowcast/quantize.h"
#include "ops/blocks.h"
#include "ops/packed_header.h"

namespace lowcast {
namespace {

using cpu::matmul::PlainWeight;

constexpr Check kPack("pack");
constexpr Check kUnpack("unpack");
constexpr Check kRows("weight_rows");

/// `weight_rows` unpacks about this many codes at a time.
constexpr int64_t kCodesAtOnce = int64_t{1} << 20;

/// Of the bits under `mask`. The loop has no branch, so it vectorises.
template <class Bits>
Bits greatest_bits(const std::byte* data, int64_t count, Bits mask) {
  Bits greatest = 0;
  for (int64_t i = 0; i < count; ++i) {
    greatest = std::max<Bits>(greatest, load_unaligned<Bits>(data, i) & mask);
  }
  return greatest;
}

bool are_finite(Source values, int64_t count) {
  if (values.dtype == DType::Float32) {
    return greatest_bits(values.data, count, kMagnitudeMask) < kInfBits;
  }
  const uint8_t magnitude = values.dtype == DType::Float8E8M0 ? 0xFF : 0x7F;
  return greatest_bits(values.data, count, magnitude) < magnitude;
}

void check_values(const Call& call, const QuantizedView& weight, Source codes, Source scales,
                  Source zero_points) {
  const Quantization& quantization = weight.quantization;
  const FormatRow& format = row_of(quantization.format);
  const int64_t count = quantization.scale.size();
  const bool has_offsets = zero_points && zero_points.dtype == DType::Float32;
  const bool is_float8 = format.family == Family::Minifloat && !format.packed();
  if (!are_finite(scales, count) || (has_offsets && !are_finite(zero_points, count)) ||
      (is_float8 &&
       greatest_bits<uint8_t>(codes.data, weight.codes.size(), 0x7F) > format.minifloat.max_code)) {
    kPack.fail("weight holds NaN or Inf");
  }
  if (!has_offsets) check_zero_points(kPack, call, quantization.zero_point, format);
}

/// Kernels read an e4m3 code as a 256th of its value, and make up for that in the scale.
void check_e4m3_scales(Source scales, int64_t count, float global_scale) {
  for (int64_t i = 0; i < count; ++i) {
    if (const float scale = std::abs(scales[i]) * global_scale; scale >= 0x1p120F) {
      kPack.fail("the scales of float8_e4m3fn must be below 2^120, but element ", i, " is ", scale);
    }
  }
}

void check_indices(Source indices, int64_t count, int64_t rows) {
  for (int64_t i = 0; i < count; ++i) {
    const int64_t index = indices.integer(i);
    if (index >= 0 && index < rows) continue;
    kRows.fail("element ", i, " of indices is ", index, ", but the weight has ", rows, " rows");
  }
}

}  // namespace

TensorSpec pack_spec(const QuantizedView& weight) {
  return {DType::UInt8, {PackedLayout(header_for(kPack, weight).shape).bytes()}};
}

void pack(const Context& context, const QuantizedView& weight, const MutableTensorView& out) {
  const Quantization& quantization = weight.quantization;
  PackedHeader header = header_for(kPack, weight);
  const PackedLayout layout(header.shape);
  kPack.output("out", out, {DType::UInt8, {layout.bytes()}});
  check_on_host(kPack, context);
  const Call call(kPack, context, {{"codes", weight.codes}},
                  {{"scale", quantization.scale},
                   {"zero_point", quantization.zero_point},
                   {"global_scale", quantization.global_scale}},
                  {{"out", out}});
  const DenseInput codes(call, weight.codes);
  const DenseInput scales(call, quantization.scale);
  const DenseInput zero_points(call, quantization.zero_point);
  check_values(call, weight, codes.source(), scales.source(), zero_points.source());
  if (const auto& global_scale = quantization.global_scale) {
    std::memcpy(&header.global_scale, global_scale->data, sizeof(float));
    check_scale(kPack, header.global_scale, 0, ScaleValues::Positive);
  }

  if (layout.format == Format::Float8E4M3FN) {
    check_e4m3_scales(scales.source(), quantization.scale.size(), header.global_scale);
  }

  const DenseOutput output(call, out);
  std::byte* packed = output.sink().data;
  std::memset(packed, 0, layout.columns == 0 ? layout.bytes() : PackedHeader::kBytes);
  std::memcpy(packed, &header, sizeof header);
  if (weight.codes.size() > 0) {
    cpu::matmul::pack_panels(
        call.runtime(), layout,
        {codes.source().data, scales.source().data, zero_points.source().data, header.block_rows},
        packed);
  }
  output.commit();
}

PackedWeight::PackedWeight(const Context& context, const QuantizedView& weight)
    : bytes_(pack_spec(weight)) {
  pack(context, weight, bytes_.view());
}

void unpack(const Context& context, const PackedView& weight, const MutableQuantizedView& out) {
  const PackedHeader header = header_of(weight);
  const PackedLayout layout(header.shape);
  kUnpack.outputs(out, unpack_spec(weight));
  check_on_host(kUnpack, context);
  const Call call(kUnpack, context, {{"weight", view_of(weight, layout)}}, {},
                  {{"out.codes", out.codes},
                   {"out.scale", out.scale},
                   {"out.zero_point", out.zero_point},
                   {"out.global_scale", out.global_scale}});
  const DenseOutput codes(call, out.codes);
  const DenseOutput scales(call, out.scale);
  const DenseOutput zero_points(call, out.zero_point);
  if (out.global_scale) std::memcpy(out.global_scale->data, &header.global_scale, sizeof(float));
  if (out.codes.size() == 0) {  // Its scales stood for nothing, and were not kept.
    fill_zero(call, out.scale);
    if (out.zero_point) fill_zero(call, *out.zero_point);
    return;
  }
  cpu::matmul::unpack_rows(
      call.runtime(), layout, bytes_of(weight), {}, layout.rows,
      {codes.sink().data, scales.sink().data, zero_points.sink().data, header.block_rows});
  codes.commit();
  scales.commit();
  zero_points.commit();
}

TensorSpec weight_rows_spec(const PackedView& weight, const TensorSpec& indices, DType dtype) {
  kRows.dtype("indices", indices.dtype, {DType::Int32, DType::Int64});
  kRows.rank("indices", indices.shape, 0, kMaxRank - 1);
  kRows.float_output("dtype", dtype);
  Dims shape = indices.shape;
  shape.push_back(weight.shape()[1]);
  kRows.shape("the result", shape);
  return {dtype, shape};
}

void weight_rows(const Context& context, const PackedView& weight, const TensorView& indices,
                 const MutableTensorView& out) {
  const PackedHeader header = header_of(weight);
  const PackedLayout layout(header.shape);
  kRows.output("out", out, weight_rows_spec(weight, indices.spec(), out.dtype));
  check_on_host(kRows, context);
  const Call call(kRows, context, {{"weight", view_of(weight, layout)}, {"indices", indices}}, {},
                  {{"out", out}});
  const DenseInput rows(call, indices);
  check_indices(rows.source(), indices.size(), layout.rows);
  if (out.size() == 0) return;

  const QuantizedSpec whole = unpack_spec(weight);
  const int64_t row_bytes = whole.codes.shape[1];
  const int64_t at_once = std::min(indices.size(), ceil_div(kCodesAtOnce, layout.columns));
  const cpu::Scratch<std::byte> codes(call.scratch(), at_once * row_bytes);
  const cpu::Scratch<std::byte> scales(call.scratch(), at_once * layout.groups * 8);
  const PlainWeight<std::byte> plain{codes.data(), scales.data(),
                                     scales.data() + at_once * layout.groups * 4, 1};
  const DenseOutput output(call, out);
  cpu::Span{0, indices.size()}.for_each_tile(at_once, [&](cpu::Span some) {
    cpu::matmul::unpack_rows(call.runtime(), layout, bytes_of(weight), rows.source() + some.begin,
                             some.size(), plain);
    const Dims counts{some.size(), layout.groups};
    Quantization quantization{layout.format,
                              {plain.scales, layout.scale_dtype, counts},
                              std::nullopt,
                              Granularity::per_block({1, layout.group})};
    if (whole.zero_point) {
      quantization.zero_point = TensorView(plain.zero_points, whole.zero_point->dtype, counts);
    }
    if (whole.global_scale) {
      quantization.global_scale = TensorView(&header.global_scale, DType::Float32, {});
    }
    dequantize(context, {{plain.codes, whole.codes.dtype, {some.size(), row_bytes}}, quantization},
               {(output.sink() + some.begin * layout.columns).data,
                out.dtype,
                {some.size(), layout.columns}});
  });
  output.commit();
}

}  // namespace lowcast
