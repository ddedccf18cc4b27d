#include "cpu/block_scales.h"

#include <algorithm>
#include <cstring>

#include "task/dynamic_quant.h"

namespace lowcast::cpu {
namespace {

/// `spare` has room for as many scales of 16 bits.
void round_scales(const Kernels& kernels, DType dtype, float* scales, int64_t count, void* spare) {
  if (dtype == DType::Float32) return;
  const Sink narrow{static_cast<std::byte*>(spare), dtype};
  kernels.convert(Source::of(scales), count, {}, /*stream=*/false, narrow);
  as_float32(kernels, {narrow.data, narrow.dtype}, count, scales);
}

/// Turns the scales in `factors` into divisors.
void store_scales(StripBlocks& blocks, Sink out) {
  float* scales = blocks.factors.data();
  std::memcpy(out.data, scales, blocks.count * sizeof(float));
  for (int64_t i = 0; i < blocks.count; ++i) scales[i] = Affine{scales[i]}.divisor();
}

/// The scales and zero points of one trial for some of a strip's blocks, and what they lose.
class Trial {
 public:
  static constexpr int64_t kBlocks = 64;

  Trial(const Kernels& kernels, const RangeRule rule, const StripBlocks& blocks, Span some,
        int number) {
    const auto range = [&](int64_t i) {
      return Range{blocks.min_keys[some.begin + i], blocks.max_keys[some.begin + i]};
    };
    for (int64_t i = 0; i < some.size(); ++i) scales[i] = rule.unrounded_scale(range(i), number);
    round_scales(kernels, rule.quotient.scale_dtype, scales.data(), some.size(), errors.data());
    for (int64_t i = 0; i < some.size(); ++i) {
      zero_points[i] = rule.zero_point(range(i), number, scales[i]);
    }
  }

  void measure(const Kernels& kernels, const RangeRule& rule, const Strip& strip, Span some) {
    const int64_t first = some.begin * strip.length;
    const int64_t columns = std::min(some.size() * strip.length, strip.columns - first);
    errors.fill(0);
    for (int64_t row = 0; row < strip.x.rows; ++row) {
      kernels.add_block_errors(strip.x.row(row) + first, columns, strip.length, rule, scales.data(),
                               zero_points.data(), errors.data());
    }
  }

  std::array<float, kBlocks> scales{};
  std::array<float, kBlocks> zero_points{};
  std::array<float, kBlocks> errors{};  ///< In squared steps.
};

/// Gives each block the best of its trials. `best` begins as the first.
void search(const Kernels& kernels, const RangeRule& rule, const Strip& strip,
            const StripBlocks& blocks, Span some, Trial& best) {
  best.measure(kernels, rule, strip, some);
  const auto first_scales = best.scales;
  for (int number = 1; number < rule.trials; ++number) {
    Trial trial(kernels, rule, blocks, some, number);
    trial.measure(kernels, rule, strip, some);
    for (int64_t i = 0; i < some.size(); ++i) {
      const float error = trial.errors[i] * RangeRule::weight(trial.scales[i], first_scales[i]);
      if (!(error < best.errors[i])) continue;
      best.errors[i] = error;
      best.scales[i] = trial.scales[i];
      best.zero_points[i] = trial.zero_points[i];
    }
  }
}

/// How many of a row's first blocks the kernel can measure together.
int64_t blocks_in_bulk(int64_t columns, int64_t length) {
  if (length == kShortRun) return columns / kLeastRun * (kLeastRun / kShortRun);
  return length % kLeastRun == 0 && length <= kLongestRun ? columns / length : 0;
}

}  // namespace

void measure_blocks(const Kernels& kernels, const Stack& x, int64_t columns, int64_t length,
                    int32_t* min_keys, int32_t* max_keys) {
  const bool magnitudes = min_keys == nullptr;
  if (length == 1) return kernels.widen_ranges(x, columns, magnitudes, x.first, min_keys, max_keys);
  const int64_t in_bulk = blocks_in_bulk(columns, length);
  if (in_bulk > 0) kernels.widen_block_ranges(x, in_bulk, length, min_keys, max_keys);
  for (int64_t row = 0; row < x.rows; ++row) {
    for (int64_t block = in_bulk; block * length < columns; ++block) {
      const int64_t count = std::min(length, columns - block * length);
      const Range range = kernels.range(x.row(row) + block * length, count, magnitudes);
      if (!magnitudes) min_keys[block] = std::min(min_keys[block], range.min_key);
      max_keys[block] = std::max(max_keys[block], range.max_key);
    }
  }
}

float greatest_amax(const Kernels& kernels, const int32_t* amax_bits, int64_t count) {
  const Source maxima{reinterpret_cast<const std::byte*>(amax_bits), DType::Float32};
  return kernels.range(maxima, count, /*magnitudes=*/true).amax();
}

void find_scales(const Kernels& kernels, const QuotientRule& rule, const Strip& strip,
                 StripBlocks& blocks) {
  float* scales = blocks.factors.data();
  for (int64_t i = 0; i < blocks.count; ++i) {
    scales[i] = rule.unrounded_scale(float_from(blocks.max_keys[i]));
  }
  round_scales(kernels, rule.scale_dtype, scales, blocks.count, blocks.max_keys.data());
  store_scales(blocks, strip.scale);
  for (int64_t i = 0; i < blocks.count; ++i) blocks.inverses[i] = 1 / scales[i];
}

void find_scales(const Kernels& kernels, const PowerRule& rule, const Strip& strip,
                 StripBlocks& blocks) {
  kernels.power_scales(blocks.max_keys.data(), blocks.count, rule, blocks.factors.data(),
                       strip.scale.data);
}

void find_scales(const Kernels& kernels, const RangeRule& rule, const Strip& strip,
                 StripBlocks& blocks) {
  Span{0, blocks.count}.for_each_tile(Trial::kBlocks, [&](Span some) {
    Trial best(kernels, rule, blocks, some, 0);
    if (rule.trials > 1) search(kernels, rule, strip, blocks, some, best);
    std::copy_n(best.scales.begin(), some.size(), &blocks.factors[some.begin]);
    std::copy_n(best.zero_points.begin(), some.size(), &blocks.zero_points[some.begin]);
  });
  store_scales(blocks, strip.scale);
  if (!strip.zero_point) return;
  for (int64_t i = 0; i < blocks.count; ++i) {
    store_unaligned(strip.zero_point.data, i, static_cast<int32_t>(blocks.zero_points[i]));
  }
}

}  // namespace lowcast::cpu
