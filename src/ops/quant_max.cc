#include "lowcast/quant_max.h"

#include "ops/blocks.h"
#include "ops/cumulative.h"

namespace lowcast {
namespace {

constexpr Check kSingle("quant_max");
constexpr Check kGrouped("grouped_quant_max");

Encoding encoding_of(const Check& check, const QuantMaxOptions& options) {
  const FormatRow& format = check.format(options.format);
  return Encoding::sat(format, check.rounding(format, options.rounding));
}

QuantMaxSpec spec_of(const Check& check, const TensorSpec& x, int64_t groups,
                     const QuantMaxOptions& options) {
  check.float_input("x", x.dtype);
  check.shape("x", x.shape);
  return {check.codes_for(*encoding_of(check, options).format, x.shape, x.layout),
          {result_dtype(x.dtype), {groups}}};
}

struct Operands {
  const TensorView& x;
  const TensorView& scale;
  std::optional<TensorView> group_list;
  const MutableTensorView& codes;
  const MutableTensorView& amax;
};

void check_operands(const Check& check, const Operands& operands, const QuantMaxSpec& spec) {
  const auto& [x, scale, group_list, codes, amax] = operands;
  check.float_input("scale", scale.dtype);
  check.shape("scale", scale.shape);
  if (scale.rank() > 1 || scale.size() != spec.amax.shape[0]) {
    check.fail("scale must have shape ", spec.amax.shape, ", not ", scale.shape);
  }
  check.output("out codes", codes, spec.codes);
  check.output("out amax", amax, spec.amax);
}

/// The ends of the groups, in elements. Empty if they are on a GPU.
std::pmr::vector<int64_t> element_ends(const Call& call, const Operands& operands,
                                       const GroupEnds& groups) {
  if (!operands.group_list) return {{operands.x.size()}, call.scratch()};
  std::pmr::vector<int64_t> ends(groups.values(), call.scratch());
  for (int64_t& end : ends) end *= groups.list().row_size;
  return ends;
}

void check_group_scales(const Check& check, const Call& call, const TensorView& scale,
                        std::span<const int64_t> ends) {
  const DenseInput dense = DenseInput::if_on_host(call, scale);
  for (int64_t group = 0; dense.source() && group < std::ssize(ends); ++group) {
    // A scale taken from the last step's amax is Inf for an empty group, and does no harm.
    const bool empty = ends[group] == (group > 0 ? ends[group - 1] : 0);
    if (!empty) check_scale(check, dense.source()[group], group, ScaleValues::Positive);
  }
}

void run(const Check& check, const Context& context, const Operands& operands,
         const QuantMaxOptions& options) {
  const Call call(check, context, {{"x", operands.x}},
                  {{"scale", operands.scale}, {"group_list", operands.group_list}},
                  {{"out codes", operands.codes}, {"out amax", operands.amax}});
  const int64_t rows = operands.group_list ? operands.x.shape[0] : 1;
  const GroupEnds groups(check, call, "group_list", operands.group_list, rows,
                         operands.x.size() / std::max<int64_t>(rows, 1));
  const std::pmr::vector<int64_t> ends = element_ends(call, operands, groups);
  check_group_scales(check, call, operands.scale, ends);
  if (operands.x.size() == 0) return fill_zero(call, operands.amax);

  const Encoding encoding = encoding_of(check, options);
  // Groups need axis 0 outermost, and in a channels-last [C,H,W] or matrix it is innermost.
  const Layout layout = operands.group_list && operands.x.rank() <= 3
                            ? Layout::RowMajor
                            : encoding_layout(operands.x, operands.codes, *encoding.format);
  const DenseInput input(call, operands.x, layout);
  const DenseInput scale(call, operands.scale);
  const DenseOutput codes(call, operands.codes, layout);
  const DenseOutput amax(call, operands.amax);
  call.run(QuantMaxTask{input.source(), ends, scale.source(), encoding, codes.sink().data,
                        amax.sink(), groups.list()});
  codes.commit();
  amax.commit();
}

}  // namespace

QuantMaxSpec quant_max_spec(const TensorSpec& x, const QuantMaxOptions& options) {
  return spec_of(kSingle, x, 1, options);
}

void quant_max(const Context& context, const TensorView& x, const TensorView& scale,
               const QuantMaxOptions& options, const MutableTensorView& codes,
               const MutableTensorView& amax) {
  const Operands operands{x, scale, std::nullopt, codes, amax};
  check_operands(kSingle, operands, quant_max_spec(x.spec(), options));
  run(kSingle, context, operands, options);
}

QuantMaxSpec grouped_quant_max_spec(const TensorSpec& x, const TensorSpec& group_list,
                                    const QuantMaxOptions& options) {
  kGrouped.rank("x", x.shape, 1, kMaxRank);
  return spec_of(kGrouped, x, check_cumulative(kGrouped, "group_list", group_list), options);
}

void grouped_quant_max(const Context& context, const TensorView& x, const TensorView& scale,
                       const TensorView& group_list, const QuantMaxOptions& options,
                       const MutableTensorView& codes, const MutableTensorView& amax) {
  const Operands operands{x, scale, group_list, codes, amax};
  check_operands(kGrouped, operands, grouped_quant_max_spec(x.spec(), group_list.spec(), options));
  run(kGrouped, context, operands, options);
}

}  // namespace lowcast
