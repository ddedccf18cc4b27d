#include "ops/operator_formats.h"

#include <array>
#include <string>

#include "lowcast/error.h"
#include "ops/check.h"

namespace lowcast {
namespace {

bool is_minifloat(const FormatRow& format) { return format.family == Family::Minifloat; }

bool is_float8(const FormatRow& format) {
  return is_dynamic(format) && format.family != Family::Integer;
}

bool is_byte_integer(const FormatRow& format) {
  return format.family == Family::Integer && format.bits == 8;
}

bool is_weight_grid(const FormatRow& format) {
  return is_minifloat(format) || (format.family == Family::Integer && is_dynamic(format));
}

bool is_multiplied(const FormatRow& format) {
  return is_weight_grid(format) && format.format != Format::Float4E1M2FN;
}

struct Restriction {
  std::string_view op;
  bool (*takes)(const FormatRow&);
};

constexpr auto kRestrictions = std::to_array<Restriction>({
    {"cast", is_encodable},
    {"quantize", is_encodable},
    {"empty_quantized", is_encodable},
    {"scale_cast", is_encodable},
    {"grouped_scale_cast", is_encodable},
    {"rms_norm_quant", is_encodable},
    {"swiglu_quant", is_encodable},
    {"dynamic_quant", is_dynamic},
    {"block_quant", is_dynamic},
    {"mx_quant", is_minifloat},
    {"gptq_quant", is_weight_grid},
    {"gptq_search", is_weight_grid},
    {"gptq_sweep", is_weight_grid},
    {"pack", is_multiplied},
    {"quant_max", is_float8},
    {"grouped_quant_max", is_float8},
    {"adaptive_avg_pool2d", is_byte_integer},
});

}  // namespace

bool takes_format(std::string_view op, const FormatRow& format) {
  for (const Restriction& restriction : kRestrictions) {
    if (restriction.op == op) return restriction.takes(format);
  }
  return true;
}

std::vector<Format> formats(std::string_view op) {
  std::vector<Format> taken;
  for (const FormatRow& row : table::kRows) {
    if (takes_format(op, row)) taken.push_back(row.format);
  }
  return taken;
}

Format parse_format_for(std::string_view op, std::string_view text) {
  std::string given = message("'", text, "'");  // A real format's name needs no quotes.
  for (const FormatRow& row : table::kRows) {
    if (row.name != text) continue;
    if (takes_format(op, row)) return row.format;
    given = text;
  }
  throw Error(message("format must be ", alternatives(formats(op)), ", not ", given));
}

Rounding parse_rounding_for(Format format, std::string_view text) {
  const Roundings& allowed = Check("parse_rounding_for").format(format).roundings;
  for (const Rounding rounding : allowed) {
    if (name(rounding) == text) return rounding;
  }
  throw Error(message("rounding for ", format, " must be ",
                      alternatives(std::span(allowed.begin(), allowed.end())), ", not '", text,
                      "'"));
}

}  // namespace lowcast
