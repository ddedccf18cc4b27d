#include "ops/packed_header.h"

#include <algorithm>
#include <cstring>

#include "ops/blocks.h"
#include "ops/operator_formats.h"

namespace lowcast {
namespace {

constexpr Check kView("PackedWeight");

/// Each row gets its own copy of a block's scale, so a smaller block would outweigh its codes.
constexpr int64_t kLeastSharedGroup = 16;

std::array<int64_t, 2> first_two(const Dims& dims) {
  return {dims.rank() > 0 ? dims[0] : 1, dims.rank() > 1 ? dims[1] : 1};
}

Dims with_rank(const std::array<int64_t, 2>& first, int rank) {
  Dims dims = Dims::filled(rank, 1);
  for (int axis = 0; axis < std::min(rank, 2); ++axis) dims[axis] = first[axis];
  return dims;
}

ZeroPoints zero_points_of(const Check& check, const Quantization& quantization) {
  if (!quantization.zero_point) return ZeroPoints::None;
  if (row_of(quantization.format).family != Family::Integer) {
    check.fail("only int8 and int4 weights may have zero points, not ", quantization.format);
  }
  return quantization.zero_point->dtype == DType::Int32 ? ZeroPoints::Integer : ZeroPoints::Float;
}

bool is_possible(const PackedShape& shape) {
  const auto [rows, columns, group, format, scale_dtype, zero_points] = shape;
  if (static_cast<size_t>(format) >= table::kRows.size()) return false;
  const FormatRow& row = row_of(format);
  const bool has_scales = scale_dtype == DType::Float32 || scale_dtype == DType::Float8E8M0 ||
                          scale_dtype == DType::Float8E4M3;
  return takes_format("pack", row) && has_scales && columns >= 0 && columns <= kMostPackedColumns &&
         (!row.packed() || columns % 2 == 0) && rows >= 0 &&
         rows <= kMaxElements / std::max<int64_t>(columns, 1) && group >= 1 &&
         group <= std::max<int64_t>(columns, 1) &&
         zero_points <= (row.family == Family::Integer ? ZeroPoints::Float : ZeroPoints::None);
}

/// Whether the tensor that `unpack` is to fill has room for the scales.
bool describes_its_scales(const PackedHeader& header, const PackedLayout& layout) {
  const auto is_rank = [](int rank, int least, int most) { return rank >= least && rank <= most; };
  if (header.block_rows < 1 || !is_rank(header.block_rank, 0, 2) ||
      !is_rank(header.scale_rank, 0, kMaxRank) ||
      !is_rank(header.global_scale_rank, -1, kMaxRank)) {
    return false;
  }
  const Dims shape = with_rank(header.scale_shape, std::min<int>(header.scale_rank, 2));
  const auto [first, second] = first_two(shape);
  int64_t count = 0;
  return !__builtin_mul_overflow(first, second, &count) &&
         (layout.rows == 0 || layout.columns == 0 ||
          count == ceil_div(layout.rows, header.block_rows) * layout.groups);
}

}  // namespace

PackedHeader header_for(const Check& check, const QuantizedView& weight) {
  const Quantization& quantization = weight.quantization;
  const Granularity& granularity = quantization.granularity;
  const Dims shape = check_quantized(check, weight);
  check.rank("weight", shape, 2, 2);
  if (shape[1] > kMostPackedColumns) {
    check.fail("weight may have ", kMostPackedColumns, " columns at most, not ", shape[1]);
  }
  const Dims block = resolve_block(check, shape, granularity);
  const int64_t block_rows = std::clamp<int64_t>(block[0], 1, std::max<int64_t>(shape[0], 1));
  const int64_t group = std::clamp<int64_t>(block[1], 1, std::max<int64_t>(shape[1], 1));
  if (block_rows > 1 && group < std::min(shape[1], kLeastSharedGroup)) {
    check.fail("weight must have a scale for the tensor, for each row or group of a row, or for ",
               "blocks of ", kLeastSharedGroup, " columns or more, but its blocks are ", block);
  }

  PackedHeader header;
  std::memset(&header, 0, sizeof header);  // The padding too, so that equal weights pack alike.
  header.magic = PackedHeader::kMagic;
  header.shape.rows = shape[0];
  header.shape.columns = shape[1];
  header.shape.group = group;
  header.shape.format = quantization.format;
  header.shape.scale_dtype = quantization.scale.dtype;
  header.shape.zero_points = zero_points_of(check, quantization);
  header.global_scale = 1;
  header.axis = granularity.axis;
  header.block_rows = block_rows;
  header.block = first_two(granularity.block);
  header.scale_shape = first_two(quantization.scale.shape);
  header.scheme = granularity.scheme;
  header.block_rank = static_cast<int8_t>(std::min(granularity.block.rank(), 2));
  header.scale_rank = static_cast<int8_t>(quantization.scale.rank());
  header.global_scale_rank =
      static_cast<int8_t>(quantization.global_scale ? quantization.global_scale->rank() : -1);
  return header;
}

PackedView::PackedView(const TensorView& bytes) : data_(bytes.data) {
  kView.dtype("its bytes", bytes.dtype, {DType::UInt8});
  kView.lies_in(Memory::Host, {{"it", bytes}});
  if (bytes.rank() != 1 || bytes.strides != Dims{1} || bytes.size() < PackedHeader::kBytes ||
      data_ == nullptr) {
    kView.fail("its bytes must be a vector with no gaps, as pack wrote it, but their shape is ",
               bytes.shape, " and their strides are ", bytes.strides);
  }
  const PackedHeader header = header_of(*this);
  if (header.magic != PackedHeader::kMagic) {
    kView.fail("pack did not write these bytes, or a later release's did");
  }
  if (!is_possible(header.shape)) kView.fail("its header is damaged");
  const PackedLayout layout(header.shape);
  if (!describes_its_scales(header, layout)) kView.fail("its header is damaged");
  if (layout.bytes() != bytes.size()) {
    kView.fail("a weight of shape ", shape(), " takes ", layout.bytes(), " bytes, not ",
               bytes.size());
  }
}

Dims PackedView::shape() const {
  const PackedShape shape = header_of(*this).shape;
  return {shape.rows, shape.columns};
}

Format PackedView::format() const { return header_of(*this).shape.format; }

QuantizedSpec unpack_spec(const PackedView& weight) {
  const PackedHeader header = header_of(weight);
  const PackedShape& shape = header.shape;
  QuantizedSpec spec{shape.format,
                     {header.scheme, header.axis, with_rank(header.block, header.block_rank)},
                     kView.codes_for(row_of(shape.format), weight.shape(), Layout::RowMajor),
                     {shape.scale_dtype, with_rank(header.scale_shape, header.scale_rank)}};
  if (shape.zero_points != ZeroPoints::None) {
    const bool is_float = shape.zero_points == ZeroPoints::Float;
    spec.zero_point = TensorSpec{is_float ? DType::Float32 : DType::Int32, spec.scale.shape};
  }
  if (header.global_scale_rank >= 0) {
    spec.global_scale = TensorSpec{DType::Float32, Dims::filled(header.global_scale_rank, 1)};
  }
  return spec;
}

}  // namespace lowcast
