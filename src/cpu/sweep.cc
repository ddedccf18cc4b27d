#include <algorithm>
#include <cstring>

#include "cpu/backend.h"
#include "cpu/off_stack.h"
#include "cpu/sweep_tile.h"

namespace lowcast::cpu {
namespace {

/// Fills the first `count` columns from these rows of `from`. Lanes past the last row get zeros.
void gather(Source from, int64_t stride, Span rows, int64_t count, SweepTile::Panel& to) {
  for (int64_t j = 0; j < count; ++j) {
    if (rows.size() < SweepTile::kRows) to[j].fill(0);
    std::memcpy(to[j].data(), (from + j * stride + rows.begin).data, rows.size() * sizeof(float));
  }
}

void scatter(const SweepTile::Column& from, Span rows, Sink to) {
  std::memcpy((to + rows.begin).data, from.data(), rows.size() * sizeof(float));
}

}  // namespace

void run(const Runtime& runtime, const SweepTask& task) {
  const int64_t sweeps = ceil_div(task.rows, SweepTile::kRows) * task.trials;
  const int64_t work = task.rows * task.trials * task.columns * ceil_div(task.columns, 16);
  runtime.split(sweeps, 1, work, [&](Span some) {
    const OffStack<SweepTile> tile;
    for (int64_t sweep = some.begin; sweep < some.end; ++sweep) {
      const int64_t trial = sweep % task.trials;
      const int64_t first = sweep / task.trials * SweepTile::kRows;
      const Span rows{first, std::min(first + SweepTile::kRows, task.rows)};
      if (trial == 0 || sweep == some.begin) {
        gather(task.weight, task.rows, rows, task.columns, tile->weight);
        gather(task.carried, task.rows, rows, task.columns, tile->carried);
      }
      const int64_t scales = task.is_search ? 1 : task.columns;
      gather(task.scale + trial * task.rows, task.rows, rows, scales, tile->scale);
      if (task.zero_point) {
        gather(task.zero_point + trial * task.rows, task.rows, rows, scales, tile->zero_point);
      }
      runtime.kernels->sweep(task, *tile);
      if (task.is_search) {
        scatter(tile->loss, rows, task.out + trial * task.rows);
        continue;
      }
      for (int64_t j = 0; j < task.columns; ++j) {
        scatter(tile->codes[j], rows, task.out + j * task.rows);
      }
    }
  });
}

}  // namespace lowcast::cpu
