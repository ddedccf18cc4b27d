// The names of the public enums, and the public view of the format table.
#include <array>
#include <span>

#include "format/table.h"
#include "lowcast/dynamic_quant.h"
#include "lowcast/format.h"
#include "lowcast/fused.h"
#include "lowcast/linear.h"
#include "lowcast/mx_quant.h"
#include "lowcast/quantized_tensor.h"
#include "ops/check.h"

namespace lowcast {
namespace {

using Names = std::span<const std::string_view>;

template <class T>
constexpr auto format_column(T FormatRow::* column) {
  std::array<T, table::kRows.size()> values{};
  for (size_t i = 0; i < values.size(); ++i) values[i] = table::kRows[i].*column;
  return values;
}

constexpr auto kFormats = format_column(&FormatRow::format);
constexpr auto kFormatNames = format_column(&FormatRow::name);
constexpr auto kRoundingNames =
    std::to_array<std::string_view>({"rint", "round", "floor", "hybrid"});
constexpr auto kModeNames =
    std::to_array<std::string_view>({"pertoken", "perchannel", "pertensor"});
constexpr auto kActivationNames = std::to_array<std::string_view>({"float", "int8", "int8-blocks"});
constexpr auto kRuleNames = std::to_array<std::string_view>({"floor", "ceil", "even"});
constexpr auto kGateNames = std::to_array<std::string_view>({"left", "right", "even"});
constexpr auto kRowModeNames = std::to_array<std::string_view>({"pertoken", "static", "mx"});
constexpr auto kSchemeNames = std::to_array<std::string_view>(
    {"per_tensor_affine", "per_channel_affine", "per_block_affine"});
constexpr auto kDTypeNames =
    std::to_array<std::string_view>({"float32", "float16", "bfloat16", "float64", "int8", "uint8",
                                     "int32", "int64", "float8_e8m0fnu", "float8_e4m3fn"});

template <class Enum>
std::string_view name_in(Names names, Enum value) {
  const auto index = static_cast<size_t>(value);
  return index < names.size() ? names[index] : "an unknown value";
}

template <class Enum>
Enum parse(std::string_view what, Names names, std::string_view text) {
  const auto found = std::find(names.begin(), names.end(), text);
  if (found != names.end()) return static_cast<Enum>(found - names.begin());
  throw Error(message(what, " must be ", alternatives(names), ", not '", text, "'"));
}

}  // namespace

std::string_view name(DType dtype) { return name_in(kDTypeNames, dtype); }
std::string_view name(Format format) { return name_in(kFormatNames, format); }
std::string_view name(Rounding rounding) { return name_in(kRoundingNames, rounding); }
std::string_view name(QuantMode mode) { return name_in(kModeNames, mode); }
std::string_view name(MxScaleRule rule) { return name_in(kRuleNames, rule); }
std::string_view name(Activations activations) { return name_in(kActivationNames, activations); }
std::string_view name(Gate gate) { return name_in(kGateNames, gate); }
std::string_view name(RowQuantMode mode) { return name_in(kRowModeNames, mode); }
std::string_view name(QScheme scheme) { return name_in(kSchemeNames, scheme); }

Format parse_format(std::string_view text) { return parse<Format>("format", kFormatNames, text); }

Rounding parse_rounding(std::string_view text) {
  return parse<Rounding>("rounding", kRoundingNames, text);
}

QuantMode parse_quant_mode(std::string_view text) {
  return parse<QuantMode>("mode", kModeNames, text);
}

Activations parse_activations(std::string_view text) {
  return parse<Activations>("activations", kActivationNames, text);
}

MxScaleRule parse_mx_scale_rule(std::string_view text) {
  return parse<MxScaleRule>("scale_rule", kRuleNames, text);
}

Gate parse_gate(std::string_view text) { return parse<Gate>("gate", kGateNames, text); }

RowQuantMode parse_row_quant_mode(std::string_view text) {
  return parse<RowQuantMode>("mode", kRowModeNames, text);
}

std::span<const Format> formats() { return kFormats; }

FormatInfo format_info(Format format) {
  const FormatRow& row = Check("format_info").format(format);
  return {row.name, row.bits, row.storage,
          row.min,  row.max,  {row.roundings.begin(), row.roundings.end()}};
}

}  // namespace lowcast
