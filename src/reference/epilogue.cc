#include <algorithm>
#include <cmath>

#include "reference/reference.h"

namespace lowcast::reference {
namespace {

float s9(float value) {
  return is_nan(value) ? 0 : std::clamp(std::nearbyint(value), kLeastS9, kGreatestS9);
}

int64_t biased_product(const EpilogueTask& task, int64_t i) {
  const int64_t bias = task.integer_bias ? task.integer_bias.integer(i % task.columns) : 0;
  return task.product.integer(i) + bias;
}

}  // namespace

void run(const EpilogueTask& task) {
  for (int64_t i = 0; i < task.rows * task.columns; ++i) {
    if (task.out.dtype == DType::Int32) {
      store_unaligned(task.out.data, i, static_cast<int32_t>(biased_product(task, i)));
      continue;
    }
    const int64_t column = i % task.columns;
    float value = task.product.dtype == DType::Int32 ? static_cast<float>(biased_product(task, i))
                                                     : task.product[i];
    value *= task.scale[column];
    if (task.out.dtype == DType::Int8) {
      const float sum = s9(value) + (task.addend ? s9(task.addend[column]) : 0);
      task.out.data[i] = static_cast<std::byte>(encode_integer(row_of(Format::Int8), sum, 0));
      continue;
    }
    if (task.row_scale) value *= task.row_scale[i / task.columns % task.row_scales];
    if (task.addend) value += task.addend[column];
    task.out.store(i, canonical(value));
  }
}

}  // namespace lowcast::reference
