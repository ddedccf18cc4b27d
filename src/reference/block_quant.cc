#include <algorithm>
#include <array>
#include <cmath>
#include <vector>

#include "reference/reference.h"

namespace lowcast::reference {
namespace {

std::vector<Range> block_ranges(Source x, const BlockGrid& grid) {
  std::vector<Range> ranges(grid.scale_index(grid.size() - 1) + 1);
  for (int64_t i = 0; i < grid.size(); ++i) ranges[grid.scale_index(i)].merge(Range::of(x[i]));
  return ranges;
}

float rounded_to(DType dtype, float value) {
  std::array<std::byte, sizeof(double)> bytes{};
  Sink{bytes.data(), dtype}.store(0, value);
  return Source{bytes.data(), dtype}[0];
}

/// Each block's squared steps between its values and their codes.
std::vector<float> block_errors(const RangeQuantTask& task, const std::vector<Affine>& affines) {
  const BlockedMatrices& shape = task.shape;
  std::vector<float> errors(affines.size());
  for (int64_t row = 0; row < shape.size(); row += shape.columns) {
    for (int64_t first = 0; first < shape.columns; first += shape.block_columns) {
      const int64_t block = shape.grid().scale_index(row + first);
      const auto [scale, zero_point] = affines[block];
      std::array<float, RangeRule::kSums> sums{};
      for (int64_t i = 0; i < std::min(shape.block_columns, shape.columns - first); ++i) {
        const float steps = task.x[row + first + i] / scale;
        const float miss =
            steps - std::nearbyint(std::clamp(steps, task.rule.least_code - zero_point,
                                              task.rule.greatest_code - zero_point));
        sums[i % RangeRule::kSums] += miss * miss;
      }
      errors[block] += RangeRule::total(sums);
    }
  }
  return errors;
}

std::vector<Affine> trial_affines(const RangeRule& rule, const std::vector<Range>& ranges,
                                  int trial) {
  std::vector<Affine> affines;
  for (Range range : ranges) {
    range.merge(RangeRule::kZeros);
    const float scale = rounded_to(rule.quotient.scale_dtype, rule.unrounded_scale(range, trial));
    affines.push_back({scale, rule.zero_point(range, trial, scale)});
  }
  return affines;
}

std::vector<Affine> best_affines(const RangeQuantTask& task) {
  const std::vector<Range> ranges = block_ranges(task.x, task.shape.grid());
  const std::vector<Affine> first = trial_affines(task.rule, ranges, 0);
  std::vector<Affine> best = first;
  std::vector<float> least = block_errors(task, first);
  for (int trial = 1; trial < task.rule.trials; ++trial) {
    const std::vector<Affine> affines = trial_affines(task.rule, ranges, trial);
    const std::vector<float> errors = block_errors(task, affines);
    for (size_t i = 0; i < best.size(); ++i) {
      const float error = errors[i] * RangeRule::weight(affines[i].scale, first[i].scale);
      if (!(error < least[i])) continue;
      least[i] = error;
      best[i] = affines[i];
    }
  }
  return best;
}

}  // namespace

void run(const RangeQuantTask& task) {
  const std::vector<Affine> affines = best_affines(task);
  for (int64_t block = 0; const auto& [scale, zero_point] : affines) {
    if (task.zero_point)
      store_unaligned(task.zero_point.data, block, static_cast<int32_t>(zero_point));
    task.scale.store(block++, scale);
  }
  const BlockGrid grid = task.shape.grid();
  for (int64_t i = 0; i < grid.size(); ++i) {
    const Affine& affine = affines[grid.scale_index(i)];
    store_code(*task.encoding.format, task.codes, i,
               encode(task.encoding, task.x[i] / affine.divisor() + affine.offset));
  }
}

void run(const BlockQuantTask& task) {
  const BlockGrid grid = task.shape.grid();
  int64_t block = 0;
  for (const Range& range : block_ranges(task.x, grid)) {
    task.scale.store(block++,
                     rounded_to(task.rule.scale_dtype, task.rule.unrounded_scale(range.amax())));
  }
  for (int64_t i = 0; i < grid.size(); ++i) {
    const auto scale = load_unaligned<float>(task.scale.data, grid.scale_index(i));
    store_code(*task.encoding.format, task.codes, i,
               scale == 0 ? 0 : encode(task.encoding, task.x[i] / scale));
  }
}

void run(const MxQuantTask& task) {
  const BlockGrid grid = task.shape.grid();
  int64_t block = 0;
  for (const Range& range : block_ranges(task.x, grid)) {
    task.scale.data[block++] = static_cast<std::byte>(task.rule.code(bits_of(range.amax())));
  }
  for (int64_t i = 0; i < grid.size(); ++i) {
    const int code = load_unaligned<uint8_t>(task.scale.data, grid.scale_index(i));
    store_code(*task.encoding.format, task.codes, i,
               code == PowerRule::kNaNCode
                   ? 0
                   : encode(task.encoding, task.x[i] * power_of_two(kExponentBias - code)));
  }
}

}  // namespace lowcast::reference
