// What blocks lose by rounding to integers, for block_quant's search.
#include "cpu/simd/highway_config.h"

#define HWY_TARGET_INCLUDE "cpu/simd/block_errors.cc"
#include <hwy/foreach_target.h>

#if LOWCAST_IS_SIMD_TARGET

#include "cpu/simd/grid-inl.h"
#include "task/range_quant.h"

HWY_BEFORE_NAMESPACE();
namespace lowcast::cpu::HWY_NAMESPACE {
namespace {

constexpr int64_t kSums = RangeRule::kSums;
constexpr int64_t kVectors = kSums / kFloats;

template <DType kType>
HWY_INLINE float block_error(const std::byte* x, int64_t n, const RangeRule& rule, float scale,
                             float zero_point) {
  constexpr int64_t kSize = size_of(kType);
  const F32 least = hn::Set(kF32, rule.least_code - zero_point);
  const F32 greatest = hn::Set(kF32, rule.greatest_code - zero_point);
  const F32 bias = hn::Set(kF32, kRoundingBias);
  F32 sums[kVectors];  // NOLINT(modernize-avoid-c-arrays): std::array drops its attributes.
  for (F32& sum : sums) sum = hn::Zero(kF32);
  const auto add = [&](const std::byte* from) LOWCAST_INLINE_LAMBDA {
#pragma GCC unroll 4
    for (int64_t v = 0; v < kVectors; ++v) {
      const F32 steps =
          hn::Div(load_floats<kType>(kF32, from + v * kFloats * kSize), hn::Set(kF32, scale));
      const F32 miss = hn::Sub(steps, hn::Sub(hn::Add(clamp(steps, least, greatest), bias), bias));
      sums[v] = hn::Add(sums[v], hn::Mul(miss, miss));
    }
  };
  int64_t i = 0;
  for (; i + kSums <= n; i += kSums) add(x + i * kSize);
  if (i < n) {
    std::array<std::byte, kSums * kSize> padded{};
    std::memcpy(padded.data(), x + i * kSize, (n - i) * kSize);
    add(padded.data());
  }

  std::array<float, kSums> parts;
  for (int64_t v = 0; v < kVectors; ++v) store(sums[v], &parts[v * kFloats]);
  return RangeRule::total(parts);
}

}  // namespace

void add_block_errors(Source x, int64_t n, int64_t length, const RangeRule& rule,
                      const float* scales, const float* zero_points, float* errors) {
  with_float_dtype(x.dtype, [&]<DType kType>() {
    for (int64_t block = 0, first = 0; first < n; ++block, first += length) {
      errors[block] += block_error<kType>((x + first).data, std::min(length, n - first), rule,
                                          scales[block], zero_points[block]);
    }
  });
}

}  // namespace lowcast::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
