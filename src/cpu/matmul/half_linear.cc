#include <algorithm>

#include "cpu/backend.h"
#include "cpu/matmul/tokens.h"
#include "cpu/off_stack.h"

namespace lowcast::cpu {

void run(const Runtime& runtime, const HalfLinearTask& task) {
  using namespace matmul;
  const Kernels& row_kernels = *runtime.kernels;
  const MatmulKernels& kernels = kernels_beside(row_kernels);
  const auto* x = reinterpret_cast<const float*>(task.x.data);
  const Scratch<float> row_scales(runtime.scratch, task.tokens);
  for (int64_t token = 0; token < task.tokens; ++token) {
    const Source row = task.x + token * task.columns;
    const bool is_ordinary =
        task.columns == 0 ||
        is_finite(row_kernels.range(row, task.columns, /*magnitudes=*/true).amax());
    row_scales[token] = is_ordinary ? 1 : kNaN;
  }
  std::pmr::vector<Band> bands(runtime.scratch);
  add_bands({0, task.tokens}, 2, 0, bands);

  for_each_strip(runtime, bands, task.rows, 2 * task.columns, [&](const Band& band, Span panels) {
    const Span rows{panels.begin * kPanelRows, std::min(panels.end * kPanelRows, task.rows)};
    const OffStackArray<float, kBandTokens * kStripRows> totals;
    const auto totals_of = [&](int64_t token) {
      return &(*totals)[(token - band.tokens.begin) * kStripRows];
    };
    rows.for_each_tile(kPlainRows, [&](Span some) {
      const PlainRows plain{(task.weight + some.begin * task.columns).data,
                            task.columns * size_of(task.weight.dtype), some.size(), task.columns};
      band.for_each_tile([&](Span tokens) {
        kernels.dot_halves(plain, task.weight.dtype, x + tokens.begin * task.columns, tokens.size(),
                           totals_of(tokens.begin) + (some.begin - rows.begin));
      });
    });
    EpilogueRow operands;
    if (task.bias) operands.addend.each = (task.bias + rows.begin).data;
    for (int64_t token = band.tokens.begin; token < band.tokens.end; ++token) {
      operands.row_scale = row_scales[token];
      row_kernels.epilogue(Source::of(totals_of(token)), rows.size(), operands, /*stream=*/false,
                           task.out + (token * task.rows + rows.begin));
    }
  });
}

}  // namespace lowcast::cpu
