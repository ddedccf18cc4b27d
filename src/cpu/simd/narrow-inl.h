// Rounds float32 to the 16-bit floats, and stores blocks of any float type.
#if defined(LOWCAST_NARROW_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef LOWCAST_NARROW_INL_H
#undef LOWCAST_NARROW_INL_H
#else
#define LOWCAST_NARROW_INL_H
#endif

#include "cpu/simd/blocks-inl.h"

HWY_BEFORE_NAMESPACE();
namespace lowcast::cpu::HWY_NAMESPACE {

/// For processors that have no instruction for it. The method is that of MinifloatEncoder.
HWY_INLINE I32 float16_codes(F32 x) {
  const I32 magnitude = hn::Min(as_bits(hn::Abs(x)), as_bits(hn::Set(kF32, 0x1p16F)));
  const I32 least_normal = as_bits(hn::Set(kF32, power_of_two(1 - kFloat16.bias)));
  const I32 binade = hn::Max(hn::And(magnitude, hn::Set(kI32, kInfBits)), least_normal);
  constexpr int kDropped = kFractionBits - kFloat16.mantissa_bits;
  const I32 large = hn::Add(binade, hn::Set(kI32, kDropped << kFractionBits));
  const I32 significand = hn::Sub(as_bits(hn::Add(as_floats(large), as_floats(magnitude))), large);
  const I32 code = hn::Add(hn::ShiftRight<kDropped>(hn::Sub(binade, least_normal)), significand);
  const I32 nan = as_bits(hn::VecFromMask(kF32, hn::IsNaN(x)));
  return hn::Or3(code, hn::And(nan, hn::Set(kI32, kFloat16.nan_code)),
                 hn::And(hn::ShiftRight<16>(as_bits(x)), hn::Set(kI32, kFloat16.sign_bit())));
}

/// Rounds to nearest even. Any NaN must be quiet and have no payload.
template <DType kType>
HWY_INLINE U16 narrow(F32 a, F32 b) {
  if constexpr (kType == DType::BFloat16) {
    const I32 one = hn::Set(kI32, 1);
    const I32 below_half = hn::Set(kI32, 0x7FFF);
    const I32 odd_a = hn::And(hn::ShiftRight<16>(as_bits(a)), one);
    const I32 odd_b = hn::And(hn::ShiftRight<16>(as_bits(b)), one);
    return high_halves(hn::Add(hn::Add(as_bits(a), below_half), odd_a),
                       hn::Add(hn::Add(as_bits(b), below_half), odd_b));
  } else if constexpr (kHasFloat16) {
    const hn::Rebind<hwy::float16_t, hn::ScalableTag<float>> halves;
    const hn::Half<hn::ScalableTag<uint16_t>> codes;
    return hn::Combine(kU16, hn::BitCast(codes, hn::DemoteTo(halves, b)),
                       hn::BitCast(codes, hn::DemoteTo(halves, a)));
  } else {
    return low_halves(float16_codes(a), float16_codes(b));
  }
}

template <DType kType>
HWY_INLINE void store_block(const Block& x, std::byte* row, int64_t i, Stores stores) {
  std::byte* to = row + i * size_of(kType);
  if constexpr (kType == DType::Float32) {
    store_floats(x, to, stores);
  } else {
    store(narrow<kType>(x.a, x.b), to, stores);
    store(narrow<kType>(x.c, x.d), to + kBytes, stores);
  }
}

}  // namespace lowcast::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
