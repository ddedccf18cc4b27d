#include "reference/reference.h"

namespace lowcast::reference {
namespace {

/// One row of a packed weight.
class WeightRow {
 public:
  WeightRow(const PackedLayout& layout, const WeightGroup& group, int64_t row)
      : layout_(layout), group_(group), panel_(row / kPanelRows), lane_(row % kPanelRows) {}

  float code(int64_t column) const {
    const FormatRow& format = row_of(layout_.format);
    const int64_t in_lane = lane_bytes(format) * 8 / format.bits;
    const int64_t index = (column / in_lane * kPanelRows + lane_) * in_lane + column % in_lane;
    const std::byte* codes = layout_.codes_of(group_.weight, panel_);
    return decode(format, load_code(format, codes, index) ^ flipped_bit(format));
  }

  float scale(int64_t group) const {
    return layout_.scales_of(group_.weight, panel_)[group * kPanelRows + lane_] *
           group_.global_scale;
  }

  float zero_point(int64_t group) const {
    if (layout_.zero_points == ZeroPoints::None) return 0;
    return layout_.zero_points_of(group_.weight, panel_)[group * kPanelRows + lane_];
  }

 private:
  const PackedLayout& layout_;
  const WeightGroup& group_;
  int64_t panel_;
  int64_t lane_;
};

float block_scale(const LinearTask& task, int64_t token, int64_t column) {
  return task.block_scale ? task.block_scale[token * task.blocks() + column / kActivationBlock] : 1;
}

float integer_total(const LinearTask& task, int64_t token, const WeightRow& weight) {
  const Source x = task.x + token * task.layout.columns;
  float total = -0.0F;
  for_each_run(task.layout, task.run_length(), [&](int64_t begin, int64_t end, int64_t group) {
    int64_t sum = 0;
    int64_t sum_of_x = 0;
    for (int64_t k = begin; k < end; ++k) {
      sum += x.integer(k) * static_cast<int64_t>(weight.code(k) / task.unit());
      sum_of_x += x.integer(k);
    }
    const float zero_point = weight.zero_point(group);
    const float term = task.layout.zero_points == ZeroPoints::Float
                           ? static_cast<float>(sum) - zero_point * static_cast<float>(sum_of_x)
                           : static_cast<float>(sum - static_cast<int64_t>(zero_point) * sum_of_x);
    total += term * (weight.scale(group) * (block_scale(task, token, begin) * task.unit()));
  });
  return total;
}

float float_total(const LinearTask& task, int64_t token, const WeightRow& weight) {
  float total = -0.0F;
  for (int64_t k = 0; k < task.layout.columns; ++k) {
    const float x = task.x[token * task.layout.columns + k] * block_scale(task, token, k);
    if (!is_finite(x)) return kNaN;
    const int64_t group = k / task.layout.group;
    total += x * ((weight.code(k) - weight.zero_point(group)) * weight.scale(group));
  }
  return total;
}

}  // namespace

void run(const LinearTask& task) {
  int64_t token = 0;
  for (const WeightGroup& group : task.groups) {
    for (; token < group.end; ++token) {
      for (int64_t row = 0; row < task.layout.rows; ++row) {
        const WeightRow weight(task.layout, group, row);
        float value = task.has_integer_sums() ? integer_total(task, token, weight)
                                              : float_total(task, token, weight);
        if (task.token_scale) value *= task.token_scale[token];
        if (group.bias) value += group.bias[row];
        task.out.store(token * task.layout.rows + row, canonical(value));
      }
    }
  }
}

void run(const HalfLinearTask& task) {
  for (int64_t token = 0; token < task.tokens; ++token) {
    for (int64_t row = 0; row < task.rows; ++row) {
      float total = 0;
      for (int64_t k = 0; k < task.columns; ++k) {
        const float x = task.x[token * task.columns + k];
        total += is_finite(x) ? x * task.weight[row * task.columns + k] : kNaN;
      }
      task.out.store(token * task.rows + row,
                     canonical(task.bias ? total + task.bias[row] : total));
    }
  }
}

void run(const IntMmTask& task) {
  for (int64_t token = 0; token < task.tokens; ++token) {
    for (int64_t row = 0; row < task.rows; ++row) {
      int32_t sum = 0;
      for (int64_t k = 0; k < task.columns; ++k) {
        sum += load_unaligned<int8_t>(task.x, token * task.columns + k) *
               load_unaligned<int8_t>(task.weight, row * task.row_stride + k * task.column_stride);
      }
      store_unaligned(task.out, token * task.rows + row, sum);
    }
  }
}

}  // namespace lowcast::reference
