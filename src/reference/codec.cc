#include "reference/reference.h"

namespace lowcast::reference {
namespace {

uint32_t code_at(const EncodeTask& task, int64_t i) {
  const FormatRow& format = *task.encoding.format;
  if (task.rounds_from_double()) {
    const auto x = load_unaligned<double>(task.x.data, i);
    return format.family == Family::Integer ? encode_integer(format, x, 0)
                                            : encode(task.encoding, round_to_odd(x));
  }
  const float x = task.x[i];
  const auto& [grid, scale, zero_point, global_scale] = task.scales;
  if (!scale) return encode(task.encoding, x);

  const int64_t block = grid.scale_index(i);
  // A NaN skips the division, so that its code has x's sign on any processor.
  const float scaled = is_nan(x) ? x : x / (scale[block] * global_scale);
  return encode(task.encoding, scaled,
                zero_point ? load_unaligned<int32_t>(zero_point.data, block) : 0);
}

float value_at(const Codes& codes, int64_t i) {
  const float value = decode(*codes.format, load_code(*codes.format, codes.data, i));
  const auto& [grid, scale, zero_point, global_scale] = codes.scales;
  if (!scale) return value;

  const int64_t block = grid.scale_index(i);
  return canonical((value - (zero_point ? zero_point[block] : 0)) * (scale[block] * global_scale));
}

}  // namespace

void run(const EncodeTask& task) {
  const int64_t size = task.scales.grid.size();
  for (int64_t i = 0; i < size; ++i) {
    store_code(*task.encoding.format, task.codes, i, code_at(task, i));
  }
}

void run(const DecodeTask& task) {
  const Codes& codes = task.codes;
  // An int32 on its way to 16 bits must not be rounded twice.
  const bool narrows_int32 =
      codes.format->bits == 32 && !codes.scales.scale && task.out.dtype != DType::Float32;
  const int64_t size = codes.scales.grid.size();
  for (int64_t i = 0; i < size; ++i) {
    task.out.store(i, narrows_int32 ? round_to_odd(load_unaligned<int32_t>(codes.data, i))
                                    : value_at(codes, i));
  }
}

SquaredError run(const SquaredErrorTask& task) {
  SquaredError sums;
  const int64_t size = task.codes.scales.grid.size();
  for (int64_t i = 0; i < size; ++i) {
    const double x = task.x[i];
    const double error = x - value_at(task.codes, i);
    sums.signal += x * x;
    sums.noise += error * error;
  }
  return sums;
}

}  // namespace lowcast::reference
