#include "reference/reference.h"

namespace lowcast::reference {

void run(const ScaleCastTask& task) {
  const auto& [grid, scale, offset, no_global_scale] = task.scales;
  const int64_t size = grid.size();
  for (int64_t i = 0; i < size; ++i) {
    const int64_t block = grid.scale_index(i);
    float value = task.divide ? task.x[i] / scale[block] : task.x[i] * scale[block];
    if (offset) value += offset[block];
    store_code(*task.encoding.format, task.codes, i, encode(task.encoding, value));
  }
}

void run(const GroupedScaleCastTask& task) {
  int64_t i = 0;
  for (int64_t group = 0; group < std::ssize(task.group_ends); ++group) {
    for (; i < task.group_ends[group] * task.columns; ++i) {
      const float value = task.x[i] * task.scale[group * task.columns + i % task.columns];
      store_code(*task.encoding.format, task.codes, i,
                 encode(task.encoding, value + task.addend()));
    }
  }
}

}  // namespace lowcast::reference
