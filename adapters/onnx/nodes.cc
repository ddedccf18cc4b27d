#include "nodes.h"

#include <algorithm>
#include <array>
#include <charconv>

#include "lowcast/dynamic_quant.h"
#include "lowcast/ifmr.h"
#include "lowcast/scale_cast.h"

namespace lowcast::onnx {
namespace {

using enum AscendType;

constexpr ElementType kFloat = ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT;

/// Most nodes name packed int4 by the int32 that holds it, too.
AscendType packed(AscendType type) { return type == Int32 ? Int4 : type; }

TensorSpec value_spec(const Description& x) { return {value_dtype(x.type, "x"), x.shape}; }

MutableTensorView codes_output(const Call& call, const TensorSpec& codes, AscendType type) {
  return {call.allocate_output(0, node_codes(codes, type)), codes.dtype, codes.shape};
}

MutableTensorView float_output(const Call& call, size_t index, const Dims& shape) {
  return {call.allocate_output(index, {kFloat, shape}), DType::Float32, shape};
}

class DynamicQuant : public Node {
 public:
  explicit DynamicQuant(const Attributes& attributes)
      : type_(packed(read_type(attributes, "dst_type", Int8,
                               {Int8, Int32, Int4, HiFloat8, Float8E5M2, Float8E4M3FN}))),
        options_{.format = format_of(type_)} {}

  std::vector<Description> outputs(const Description& x) const override {
    const QuantizedSpec spec = dynamic_quant_spec(value_spec(x), options_);
    const Description scale{kFloat, spec.scale.shape};
    std::vector<Description> outputs{node_codes(spec.codes, type_), scale};
    if (has_offset_) outputs.push_back(scale);
    return outputs;
  }

  void run(Call& call) const override {
    const TensorView x = call.values(0, "x");
    DynamicQuantOptions options = options_;
    options.smooth_scales = call.optional_values(1, "smooth_scales");
    options.group_index = call.optional_values(2, "group_index");
    const QuantizedSpec spec = dynamic_quant_spec({x.dtype, x.shape}, options);

    MutableQuantizedView out{codes_output(call, spec.codes, type_),
                             float_output(call, 1, spec.scale.shape)};
    if (has_offset_) {
      const MutableTensorView offset = float_output(call, 2, spec.scale.shape);
      if (options.symmetric) {
        std::fill_n(static_cast<float*>(offset.data), offset.size(), 0.0F);
      } else {
        out.zero_point = offset;
      }
    }
    dynamic_quant(call.context(), x, options, out);
  }

 protected:
  void read_version_2(const Attributes& attributes) {
    options_.symmetric = attributes.flag("is_symmetrical", 0);
    options_.mode = parse_quant_mode(attributes.get<std::string>("quant_mode", "pertoken"));
    options_.dst_type_max = attributes.get<float>("dst_type_max", 0.0F);
    has_offset_ = true;
  }

 private:
  AscendType type_;
  DynamicQuantOptions options_;
  bool has_offset_ = false;
};

class DynamicQuantV2 final : public DynamicQuant {
 public:
  explicit DynamicQuantV2(const Attributes& attributes) : DynamicQuant(attributes) {
    read_version_2(attributes);
  }
};

/// The double that was written as this float32 attribute: 0.9, not 0.899999976. A percentile is
/// compared with counts, where the difference can be a whole bin.
double as_written(float value) {
  std::array<char, 32> text{};
  double written = value;
  std::from_chars(text.data(), std::to_chars(text.data(), &text.back(), value).ptr, written);
  return written;
}

float single_value(Call& call, size_t index, const char* name) {
  const TensorView input = call.values(index, name);
  if (input.size() != 1) fail(name, " must hold one value, but its shape is ", input.shape);
  // One times the input, which has the core widen it.
  const int8_t one = 1;
  float value = 0;
  scale_decode(call.context(), {&one, DType::Int8, {1}}, Format::Int8,
               {{input.data, input.dtype, {1}}}, {&value, DType::Float32, {1}});
  return value;
}

class Ifmr final : public Node {
 public:
  explicit Ifmr(const Attributes& attributes)
      : options_{.min_percentile = as_written(attributes.get<float>("min_percentile")),
                 .max_percentile = as_written(attributes.get<float>("max_percentile")),
                 .search_start = attributes.get<float>("search_start"),
                 .search_end = attributes.get<float>("search_end"),
                 .search_step = attributes.get<float>("search_step"),
                 .with_offset = attributes.flag("with_offset"),
                 .ascend_epsilon = true} {}

  std::vector<Description> outputs(const Description& data_min) const override {
    return {{kFloat, data_min.shape}, {kFloat, data_min.shape}};
  }

  void run(Call& call) const override {
    IfmrOptions options = options_;
    options.histogram = {single_value(call, 1, "data_min"), single_value(call, 2, "data_max"),
                         call.values(3, "cumsum")};
    const Description result{kFloat, call.input(1).description.shape};
    const TensorSpec spec = ifmr_spec();
    ifmr(call.context(), call.values(0, "data"), options,
         {call.allocate_output(0, result), spec.dtype, spec.shape},
         {call.allocate_output(1, result), spec.dtype, spec.shape});
  }

 private:
  IfmrOptions options_;
};

class Quantize final : public Node {
 public:
  explicit Quantize(const Attributes& attributes)
      : type_(read_type(attributes, "dtype", std::nullopt,
                        {Int8, Int32, UInt8, Int4, HiFloat8, Float8E5M2, Float8E4M3FN})) {
    options_.divide = attributes.flag("div_mode", 1);
    int64_t axis = attributes.get<int64_t>("axis", 1);
    if (!options_.divide) {
      if (axis < -2) fail("the attribute axis must be -2 or more where div_mode is 0, not ", axis);
      axis = std::min<int64_t>(axis, -1);
      type_ = packed(type_);
    }
    if (axis < -kMaxRank || axis >= kMaxRank) fail("the attribute axis is out of range: ", axis);
    options_.axis = static_cast<int>(axis);
    options_.format = format_of(type_);
  }

  std::vector<Description> outputs(const Description& x) const override {
    return {node_codes(scale_cast_spec(value_spec(x), options_.format), type_)};
  }

  void run(Call& call) const override {
    const TensorView x = call.values(0, "x");
    const ScaleShift shift{call.values(1, "scales"), call.optional_values(2, "zero_points")};
    const TensorSpec codes = scale_cast_spec({x.dtype, x.shape}, options_.format);
    scale_cast(call.context(), x, shift, options_, codes_output(call, codes, type_));
  }

 private:
  AscendType type_;
  ScaleCastOptions options_;
};

class AntiQuant final : public Node {
 public:
  explicit AntiQuant(const Attributes& attributes)
      : result_(element_type(
            read_type(attributes, "dst_dtype", Float16, {Float32, Float16, BFloat16}))),
        source_(packed(read_type(attributes, "src_dtype", Int8,
                                 {Int8, Int32, Int4, HiFloat8, Float8E5M2, Float8E4M3FN}))) {}

  std::vector<Description> outputs(const Description& x) const override {
    const Format format = format_in(x.type);
    return {{result_, scale_decode_spec(core_codes(x.shape, format), format).shape}};
  }

  void run(Call& call) const override {
    const auto [x, data] = call.input(0);
    const Format format = format_in(x.type);
    const TensorSpec codes = core_codes(x.shape, format);
    const ScaleShift shift{call.values(1, "scale"), call.optional_values(2, "offset")};
    const TensorSpec y = scale_decode_spec(codes, format, value_dtype(result_, "y"));
    scale_decode(call.context(), {data, codes.dtype, codes.shape}, format, shift,
                 {call.allocate_output(0, {result_, y.shape}), y.dtype, y.shape});
  }

 private:
  /// x's type gives the format. A src_dtype other than the default has to agree.
  Format format_in(ElementType x) const {
    for (const AscendType type : {Int8, Int4, HiFloat8, Float8E5M2, Float8E4M3FN}) {
      if (element_type(type) != x) continue;
      if (source_ != Int8 && source_ != type) {
        fail("src_dtype means ", name(format_of(source_)), ", but x is ", type_name(x));
      }
      return format_of(type);
    }
    fail("x must be int8, int32 (packed int4), uint8 (hifloat8) or FP8, not ", type_name(x));
  }

  ElementType result_;
  AscendType source_;
};

class GroupQuant final : public Node {
 public:
  explicit GroupQuant(const Attributes& attributes)
      : type_(packed(read_type(attributes, "dst_type", Int8, {Int8, Int32, Int4}))),
        format_(format_of(type_)) {}

  std::vector<Description> outputs(const Description& x) const override {
    return {node_codes(grouped_scale_cast_spec(value_spec(x), format_), type_)};
  }

  void run(Call& call) const override {
    const TensorView x = call.values(0, "x");
    const ScaleShift shift{call.values(1, "scale"), call.optional_values(3, "offset")};
    const TensorSpec codes = grouped_scale_cast_spec({x.dtype, x.shape}, format_);
    grouped_scale_cast(call.context(), x, shift, call.values(2, "group_index"), format_,
                       codes_output(call, codes, type_));
  }

 private:
  AscendType type_;
  Format format_;
};

template <class Kind>
std::unique_ptr<Node> make(const Attributes& attributes) {
  return std::make_unique<Kind>(attributes);
}

}  // namespace

std::span<const Schema> schemas() {
  static const std::vector<AscendType> codes{Int8, Int32, UInt8, Float8E5M2, Float8E4M3FN};
  static const std::array<Schema, 6> all{{
      // name, required inputs, inputs, outputs, the input that shapes them, ...
      {"NPUDynamicQuant", 1, 3, 2, 0, codes, make<DynamicQuant>},
      {"NPUDynamicQuantV2", 1, 3, 3, 0, codes, make<DynamicQuantV2>},
      {"NPUIfmr", 4, 4, 2, 1, {Float32}, make<Ifmr>},
      {"NPUQuantize", 2, 3, 1, 0, codes, make<Quantize>},
      {"NPUAntiQuant", 2, 3, 1, 0, {Float16, BFloat16, Float32}, make<AntiQuant>},
      {"NPUGroupQuant", 3, 4, 1, 0, {Int8, Int32}, make<GroupQuant>},
  }};
  return all;
}

}  // namespace lowcast::onnx
