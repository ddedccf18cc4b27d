#include <algorithm>

#include "cpu/backend.h"
#include "cpu/block_walker.h"
#include "cpu/off_stack.h"
#include "cpu/traffic.h"

namespace lowcast::cpu {

void run(const Runtime& runtime, const ScaleCastTask& task) {
  const Kernels& kernels = *runtime.kernels;
  const FormatRow& format = *task.encoding.format;
  const int64_t size = task.scales.grid.size();
  const TrafficPlan traffic(task.x, size, format);

  runtime.split(size, kSplitUnit, size, [&](Span span) {
    BlockWalker<float> walker(kernels, task.scales, format);
    walker.for_each_run(span, [&](Span run, Operand<float> scale, Operand<float> offset) {
      Scaling scaling{.scale = scale, .divide = task.divide};
      if (task.scales.zero_point) scaling.offset = offset;
      kernels.encode(task.x + run.begin, run.size(), scaling, task.encoding, traffic.during(run),
                     task.codes + format.bytes(run.begin));
    });
  });
}

void run(const Runtime& runtime, const GroupedScaleCastTask& task) {
  const Kernels& kernels = *runtime.kernels;
  const FormatRow& format = *task.encoding.format;
  const std::span<const int64_t> ends = task.group_ends;
  const int64_t size = ends.back() * task.columns;
  const TrafficPlan traffic(task.x, size, format);

  runtime.split(ends.back(), 1, size, [&](Span rows) {
    const OffStackArray<float, 4 * kTile> floats;
    int64_t group = std::upper_bound(ends.begin(), ends.end(), rows.begin) - ends.begin();
    for (int64_t first = rows.begin; first < rows.end; first = ends[group++]) {
      if (first == ends[group]) continue;
      Span{0, task.columns}.for_each_tile(floats->size(), [&](Span columns) {
        const Source scales =
            as_float32(kernels, task.scale + (group * task.columns + columns.begin), columns.size(),
                       floats->data());
        const Scaling scaling{.scale = {.each = scales.data}, .offset = {task.addend()}};
        for (int64_t row = first; row < std::min(rows.end, ends[group]); ++row) {
          const Span run{row * task.columns + columns.begin, row * task.columns + columns.end};
          kernels.encode(task.x + run.begin, run.size(), scaling, task.encoding,
                         traffic.during(run), task.codes + format.bytes(run.begin));
        }
      });
    }
  });
}

}  // namespace lowcast::cpu
