#include <algorithm>
#include <cmath>

#include "reference/reference.h"

namespace lowcast::reference {
namespace {

constexpr Encoding kEncoding = Encoding::sat(Nvfp4Rule::kCodes, Rounding::Rint);
constexpr const Minifloat& kScales = Nvfp4Rule::kScales.minifloat;

float squared_error(Source block, float scale, float global_scale) {
  const float inverse = 1 / (scale * global_scale);
  float sum = 0;
  for (int64_t i = 0; i < kNvfp4BlockSize; ++i) {
    const float steps = block[i] * inverse;
    const float miss = steps - decode(Nvfp4Rule::kCodes, encode(kEncoding, steps));
    sum += miss * miss;
  }
  return sum * (scale * scale);
}

uint32_t scale_code(Source block, const Nvfp4Rule& rule, bool search) {
  Range range;
  for (int64_t i = 0; i < kNvfp4BlockSize; ++i) range.merge(Range::of(block[i]));
  if (!is_finite(range.amax())) return kScales.nan_code;

  const float unrounded = range.amax() / Nvfp4Rule::kLimit / rule.global_scale;
  const auto nearest = static_cast<int32_t>(kScales.encode(unrounded, Rounding::Rint, true));
  const int32_t plain = std::clamp(nearest, 1, rule.greatest_code);
  if (!search) return plain;

  int32_t best = plain;
  float least = kInf;
  for (const int32_t step : Nvfp4Rule::kSearchSteps) {
    const int32_t code = std::clamp(plain + step, 1, rule.greatest_code);
    const float error = squared_error(block, kScales.decode(code), rule.global_scale);
    if (error < least) best = code;
    least = std::min(least, error);
  }
  return best;
}

float found_global_scale(const Nvfp4Task& task) {
  float amax = 0;
  for (int64_t i = 0; i < task.blocks * kNvfp4BlockSize; ++i) {
    if (is_finite(task.x[i])) amax = std::max(amax, std::abs(task.x[i]));
  }
  return Nvfp4Rule::global_scale_for(amax);
}

}  // namespace

float run(const Nvfp4Task& task) {
  const auto rule =
      Nvfp4Rule::under(task.global_scale != 0 ? task.global_scale : found_global_scale(task));
  for (int64_t block = 0; block < task.blocks; ++block) {
    const int64_t first = block * kNvfp4BlockSize;
    const uint32_t code = scale_code(task.x + first, rule, task.search);
    task.scale[block] = static_cast<std::byte>(code);
    const float divisor = kScales.decode(code) * rule.global_scale;
    for (int64_t i = first; i < first + kNvfp4BlockSize; ++i) {
      store_code(Nvfp4Rule::kCodes, task.codes, i, encode(kEncoding, task.x[i] / divisor));
    }
  }
  return rule.global_scale;
}

}  // namespace lowcast::reference
