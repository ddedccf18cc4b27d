#include "cpu/pool_means.h"

#include <cmath>

#include "cpu/traffic.h"

namespace lowcast::cpu {
namespace {

/// The input passes through the cache meanwhile, and pushes out all but a small output.
bool streams(const PoolTask& task) {
  const int64_t output = task.output_size() * size_of(task.out.dtype);
  const int64_t input = task.input_size() * size_of(task.x.dtype);
  return output >= (1 << 20) && is_worth_streaming(input + output);
}

}  // namespace

Means::Means(const Kernels& kernels, const PoolTask& task)
    : kernels_(kernels), task_(task), stream_(streams(task)) {}

void Means::from_totals(std::span<const double> sums, double count, float* means) const {
  if (!task_.quantized()) {
    for (const double sum : sums) *means++ = static_cast<float>(sum / count);
    return;
  }
  for (const double sum : sums) {
    // Narrowing could turn a near tie into a tie, so only true ties are left to be rounded later.
    const double mean = sum / count;
    const double nearest = std::nearbyint(mean);
    *means++ = static_cast<float>(std::abs(mean - nearest) == 0.5 ? mean : nearest);
  }
}

void Means::flush() {
  if (pending_.size() == 0) return;
  task_.quantized() ? store_codes() : store_floats();
  pending_.begin = pending_.end;
}

void Means::store_floats() {
  const Source means = Source::of(means_.data());
  if (!is_finite(kernels_.range(means, pending_.size(), /*magnitudes=*/true).amax())) {
    // A float32 sum can overflow where the mean does not.
    for (int64_t i = 0; i < pending_.size(); ++i) {
      if (is_finite(means_[i])) continue;
      const auto [sum, count] = task_.total(pending_.begin + i);
      means_[i] = canonical(static_cast<float>(sum / count));
    }
  }
  kernels_.convert(means, pending_.size(), {}, stream_, task_.out + pending_.begin);
}

void Means::store_codes() {
  // rint(mean - zero_point) + zero_point: the zero point decides which way a tie goes.
  Scaling scaling;
  alignas(64) std::array<float, kBatch> offsets;
  alignas(64) std::array<int32_t, kBatch> zero_points;
  if (task_.zero_point && task_.zero_points == 1) {
    scaling.offset = {-task_.zero_point[0]};
    scaling.zero_point = {static_cast<int32_t>(task_.zero_point[0])};
  } else if (task_.zero_point) {
    const int64_t run = task_.channel_run();
    int64_t channel = pending_.begin / run % task_.zero_points;
    int64_t left = run - pending_.begin % run;
    for (int64_t i = 0; i < pending_.size(); ++i) {
      offsets[i] = -task_.zero_point[channel];
      zero_points[i] = static_cast<int32_t>(-offsets[i]);
      if (--left > 0) continue;
      left = run;
      if (++channel == task_.zero_points) channel = 0;
    }
    scaling.offset = Operand<float>::per_element(offsets.data());
    scaling.zero_point = Operand<int32_t>::per_element(zero_points.data());
  }
  const FormatRow& format = row_of(task_.out.dtype == DType::Int8 ? Format::Int8 : Format::UInt8);
  kernels_.encode(Source::of(means_.data()), pending_.size(), scaling,
                  Encoding::sat(format, Rounding::Rint), {}, task_.out.data + pending_.begin);
}

}  // namespace lowcast::cpu
