// NVFP4's block scales and their search, with a block in each lane.
#include "cpu/simd/highway_config.h"

#define HWY_TARGET_INCLUDE "cpu/simd/nvfp4_scales.cc"
#include <hwy/foreach_target.h>

#if LOWCAST_IS_SIMD_TARGET

#include "cpu/simd/grid-inl.h"
#include "cpu/simd/pack-inl.h"
#include "task/nvfp4_quant.h"

HWY_BEFORE_NAMESPACE();
namespace lowcast::cpu::HWY_NAMESPACE {
namespace {

constexpr const Minifloat& kScales = Nvfp4Rule::kScales.minifloat;
constexpr int kDroppedBits = kFractionBits - kScales.mantissa_bits;
constexpr int32_t kLeastNormalCode = 1 << kScales.mantissa_bits;
constexpr int32_t kRebias = (kExponentBias - kScales.bias) << kScales.mantissa_bits;

HWY_INLINE F32 scale_of(I32 code) {
  const F32 denormal = hn::Mul(hn::ConvertTo(kF32, code), hn::Set(kF32, Nvfp4Rule::kLeastScale));
  const F32 normal = as_floats(hn::ShiftLeft<kDroppedBits>(hn::Add(code, hn::Set(kI32, kRebias))));
  const auto is_denormal = hn::RebindMask(kF32, hn::Lt(code, hn::Set(kI32, kLeastNormalCode)));
  return hn::IfThenElse(is_denormal, denormal, normal);
}

HWY_INLINE I32 allowed(I32 code, const Nvfp4Rule& rule) {
  return hn::Min(hn::Max(code, hn::Set(kI32, 1)), hn::Set(kI32, rule.greatest_code));
}

HWY_INLINE I32 plain_code(F32 amax, const Nvfp4Rule& rule) {
  const F32 unrounded =
      hn::Div(hn::Div(amax, hn::Set(kF32, Nvfp4Rule::kLimit)), hn::Set(kF32, rule.global_scale));
  const F32 scale = Grid(Nvfp4Rule::kScales).nearest_magnitude(unrounded);
  const I32 denormal = nearest_int(hn::Mul(scale, hn::Set(kF32, 1 / Nvfp4Rule::kLeastScale)));
  const I32 normal = hn::Sub(hn::ShiftRight<kDroppedBits>(as_bits(scale)), hn::Set(kI32, kRebias));
  const auto is_denormal = hn::Lt(denormal, hn::Set(kI32, kLeastNormalCode));
  return allowed(hn::IfThenElse(is_denormal, denormal, normal), rule);
}

/// The magnitudes of a vector's worth of blocks, each in its own lane.
class Lanes {
 public:
  /// Lanes past `blocks` get zeros.
  HWY_INLINE Lanes(const std::byte* x, int64_t blocks) {
    if (blocks < kFloats) {
      values_.fill(0);
      std::memcpy(values_.data(), x, blocks * kNvfp4BlockSize * sizeof(float));
      x = Source::of(values_.data()).data;
    }
    // Dealing even and odd elements apart four times transposes blocks of 16.
    alignas(64) Values other;
    deal(x, other);
    deal(Source::of(other.data()).data, values_);
    deal(Source::of(values_.data()).data, other);
    deal(Source::of(other.data()).data, values_);
    for (int64_t i = 0; i < kNvfp4BlockSize; ++i) store(hn::Abs(at(i)), &values_[i * kFloats]);
  }

  // No product is fused with its sum, since not every instruction set could do the same.
  HWY_INLINE F32 squared_error(F32 scale, float global_scale) const {
    const Grid grid(Nvfp4Rule::kCodes);
    const F32 inverse = hn::Div(hn::Set(kF32, 1), hn::Mul(scale, hn::Set(kF32, global_scale)));
    F32 sum = hn::Zero(kF32);
#pragma GCC unroll 16
    for (int64_t i = 0; i < kNvfp4BlockSize; ++i) {
      const F32 steps = hn::Mul(at(i), inverse);
      const F32 miss = hn::Sub(steps, grid.nearest_magnitude(steps));
      sum = hn::Add(sum, hn::Mul(miss, miss));
    }
    return hn::Mul(sum, hn::Mul(scale, scale));
  }

 private:
  using Values = std::array<float, kNvfp4BlockSize * kFloats>;

  static HWY_INLINE void deal(const std::byte* from, Values& to) {
#pragma GCC unroll 8
    for (int64_t i = 0; i < kNvfp4BlockSize / 2; ++i) {
      const F32 low = load(kF32, from + 2 * i * kBytes);
      const F32 high = load(kF32, from + (2 * i + 1) * kBytes);
      store(hn::ConcatEven(kF32, high, low), &to[i * kFloats]);
      store(hn::ConcatOdd(kF32, high, low), &to[(kNvfp4BlockSize / 2 + i) * kFloats]);
    }
  }

  HWY_INLINE F32 at(int64_t element) const { return load(kF32, &values_[element * kFloats]); }

  alignas(64) Values values_;
};

HWY_NOINLINE void search(const std::byte* x, int64_t n, const Nvfp4Rule rule, int32_t* codes) {
  for (int64_t i = 0; i < n; i += kFloats) {
    const Lanes blocks(x + i * kNvfp4BlockSize * sizeof(float), n - i);
    const I32 plain = load(kI32, codes + i);
    I32 best = plain;
    F32 least = hn::Set(kF32, kInf);
    for (const int32_t step : Nvfp4Rule::kSearchSteps) {
      const I32 code = allowed(hn::Add(plain, hn::Set(kI32, step)), rule);
      const F32 error = blocks.squared_error(scale_of(code), rule.global_scale);
      const auto is_better = hn::Lt(error, least);
      best = hn::IfThenElse(hn::RebindMask(kI32, is_better), code, best);
      least = hn::IfThenElse(is_better, error, least);
    }
    store(best, codes + i);
  }
}

}  // namespace

void nvfp4_scales(const int32_t* amax_bits, int64_t n, const Nvfp4Rule& shared_rule,
                  const std::byte* searched, float* divisors, float* inverses, std::byte* codes) {
  const Nvfp4Rule rule = shared_rule;
  for (int64_t first = 0; first < n; first += kBlockSlack) {
    const int64_t count = std::min(kBlockSlack, n - first);
    alignas(64) std::array<int32_t, kBlockSlack> words;
    for (int64_t i = 0; i < kBlockSlack; i += kFloats) {
      store(plain_code(load(kF32, amax_bits + first + i), rule), &words[i]);
    }
    if (searched != nullptr) {
      search(searched + first * kNvfp4BlockSize * sizeof(float), count, rule, words.data());
    }
    alignas(64) std::array<uint8_t, kBlockSlack> bytes;
    for (int64_t i = 0; i < kBlockSlack; i += kFloats) {
      const auto is_finite = hn::Lt(load(kI32, amax_bits + first + i), hn::Set(kI32, kInfBits));
      const I32 code = load(kI32, &words[i]);
      const F32 divisor = hn::IfThenElse(hn::RebindMask(kF32, is_finite),
                                         hn::Mul(scale_of(code), hn::Set(kF32, rule.global_scale)),
                                         hn::Set(kF32, kNaN));
      store(divisor, divisors + first + i);
      store(hn::Div(hn::Set(kF32, 1), divisor), inverses + first + i);
      store(hn::IfThenElse(is_finite, code, hn::Set(kI32, kScales.nan_code)), &words[i]);
    }
    for (int64_t i = 0; i < kBlockSlack; i += kBlock) {
      const auto word = [&](int64_t vector) LOWCAST_INLINE_LAMBDA {
        return load(kI32, &words[i + vector * kFloats]);
      };
      store(sort_packed(pack_signed(word(0), word(1), word(2), word(3))), &bytes[i]);
    }
    std::memcpy(codes + first, bytes.data(), count);
  }
}

}  // namespace lowcast::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
