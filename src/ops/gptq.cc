#include "lowcast/gptq.h"

#include <algorithm>

#include "ops/blocks.h"
#include "ops/call.h"

namespace lowcast {
namespace {

constexpr Check kSearch("gptq_search");
constexpr Check kSweep("gptq_sweep");

TensorSpec float_matrix(const Check& check, std::string_view name, const TensorSpec& spec) {
  check.dtype(name, spec.dtype, {DType::Float32});
  check.rank(name, spec.shape, 2, 2);
  return {DType::Float32, spec.shape};
}

void check_matrix(const Check& check, std::string_view name, const TensorView& view,
                  const Dims& shape) {
  check.dtype(name, view.dtype, {DType::Float32});
  if (view.shape != shape) check.fail(name, " must have shape ", shape, ", not ", view.shape);
}

void check_panel(const Check& check, const GptqPanel& panel) {
  const Dims shape = float_matrix(check, "weight", panel.weight.spec()).shape;
  if (shape[0] < 1 || shape[0] > kMaxPanelColumns) {
    check.fail("a panel must have 1 to ", kMaxPanelColumns, " columns, not ", shape[0]);
  }
  check_matrix(check, "carried", panel.carried, shape);
  check_matrix(check, "factor", panel.factor, {shape[0], shape[0]});
}

void check_values(const Check& check, const SweepTask& task, int64_t scales) {
  for (int64_t j = 0; j < task.columns; ++j) {
    const float pivot = task.factor[j * task.columns + j];
    if (!(pivot > 0 && is_finite(pivot))) {
      check.fail("the diagonal of factor must be finite and positive, not ", pivot);
    }
  }
  // As bits, every negative float lies above Inf. The loop has no branch, so it vectorises.
  uint32_t greatest = 0;
  for (int64_t i = 0; i < scales; ++i) {
    greatest = std::max(greatest, load_unaligned<uint32_t>(task.scale.data, i));
  }
  if (greatest >= kInfBits) {
    check.fail("scales must be finite and not negative, not ", float_from(greatest));
  }
}

void run(const Check& check, const Context& context, const GptqPanel& panel,
         const TensorView& scale, bool is_search, const MutableTensorView& out,
         const std::optional<TensorView>& zero_points) {
  const FormatRow& format = check.format(panel.format);
  check_on_host(check, context);
  if (zero_points) {
    if (format.family != Family::Integer) check.fail(format.name, " takes no zero_points");
    check_matrix(check, "zero_points", *zero_points, scale.shape);
  }
  const Call call(check, context, {{"weight", panel.weight}, {"carried", panel.carried}},
                  {{"factor", panel.factor},
                   {is_search ? "candidates" : "scale", scale},
                   {"zero_points", zero_points}},
                  {{is_search ? "losses" : "codes", out}});
  if (out.size() == 0) return;

  const DenseInput weight(call, panel.weight);
  const DenseInput carried(call, panel.carried);
  const DenseInput factor(call, panel.factor);
  const DenseInput scales(call, scale);
  const DenseInput zeros(call, zero_points);
  const DenseOutput output(call, out);
  const SweepTask task{.weight = weight.source(),
                       .carried = carried.source(),
                       .factor = factor.source(),
                       .columns = panel.weight.shape[0],
                       .rows = panel.weight.shape[1],
                       .format = &format,
                       .scale = scales.source(),
                       .is_search = is_search,
                       .trials = is_search ? scale.shape[0] : 1,
                       .out = output.sink(),
                       .zero_point = zeros.source()};
  check_values(check, task, scale.size());
  check_zero_points(check, call, zero_points, format);
  call.run(task);
  output.commit();
}

}  // namespace

TensorSpec gptq_search_spec(const TensorSpec& candidates) {
  return float_matrix(kSearch, "candidates", candidates);
}

void gptq_search(const Context& context, const GptqPanel& panel, const TensorView& candidates,
                 const MutableTensorView& losses, const std::optional<TensorView>& zero_points) {
  check_panel(kSearch, panel);
  kSearch.output("losses", losses, gptq_search_spec(candidates.spec()));
  check_matrix(kSearch, "candidates", candidates, {candidates.shape[0], panel.weight.shape[1]});
  run(kSearch, context, panel, candidates, /*is_search=*/true, losses, zero_points);
}

TensorSpec gptq_sweep_spec(const TensorSpec& weight) {
  return float_matrix(kSweep, "weight", weight);
}

void gptq_sweep(const Context& context, const GptqPanel& panel, const TensorView& scale,
                const MutableTensorView& codes, const std::optional<TensorView>& zero_points) {
  check_panel(kSweep, panel);
  check_matrix(kSweep, "scale", scale, panel.weight.shape);
  kSweep.output("codes", codes, gptq_sweep_spec(panel.weight.spec()));
  run(kSweep, context, panel, scale, /*is_search=*/false, codes, zero_points);
}

}  // namespace lowcast
