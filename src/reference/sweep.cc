#include <algorithm>
#include <array>
#include <cmath>

#include "lowcast/gptq.h"
#include "reference/reference.h"

namespace lowcast::reference {
namespace {

/// Less the zero point.
float nearest_code(const FormatRow& format, float target, float scale, float zero_point) {
  if (scale == 0) return 0;
  const float least = static_cast<float>(format.min) - zero_point;
  const float greatest = static_cast<float>(format.max) - zero_point;
  const float quotient = target / scale;
  const float value = is_nan(quotient) ? least : std::clamp(quotient, least, greatest);
  // Adding 0 takes the sign off a zero.
  if (format.family == Family::Integer) return std::nearbyint(value) + 0.0F;
  return decode(format, encode(Encoding::sat(format, Rounding::Rint), value)) + 0.0F;
}

void sweep_row(const SweepTask& task, int64_t row, int64_t trial) {
  std::array<float, kMaxPanelColumns> errors{};
  float loss = 0;
  for (int64_t j = 0; j < task.columns; ++j) {
    const int64_t at = j * task.rows + row;
    const Source factor = task.factor + j * task.columns;
    float sum = task.carried[at];
    for (int64_t i = 0; i < j; ++i) sum += factor[i] * errors[i];
    const float target = task.weight[at] + sum * (1 / factor[j]);
    const int64_t scale_at = task.is_search ? trial * task.rows + row : at;
    const float scale = task.scale[scale_at];
    const float code =
        nearest_code(*task.format, target, scale, task.zero_point ? task.zero_point[scale_at] : 0);
    errors[j] = task.weight[at] - code * scale;
    const float miss = (target - code * scale) * factor[j];
    loss += miss * miss;
    if (!task.is_search) task.out.store(at, code);
  }
  if (task.is_search) task.out.store(trial * task.rows + row, canonical(loss));
}

}  // namespace

void run(const SweepTask& task) {
  for (int64_t trial = 0; trial < task.trials; ++trial) {
    for (int64_t row = 0; row < task.rows; ++row) sweep_row(task, row, trial);
  }
}

}  // namespace lowcast::reference
