// Encodes any IEEE-like format of 8 bits or fewer.
#if defined(LOWCAST_MINIFLOAT_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef LOWCAST_MINIFLOAT_INL_H
#undef LOWCAST_MINIFLOAT_INL_H
#else
#define LOWCAST_MINIFLOAT_INL_H
#endif

#include "cpu/simd/pack-inl.h"

HWY_BEFORE_NAMESPACE();
namespace lowcast::cpu::HWY_NAMESPACE {

/// Lets the float adder round. Adding 2^(23 - mantissa_bits) times a magnitude's own power of two
/// leaves its rounded significand in the sum's low half, and its exponent in the high one. Holding
/// that power at the format's least normal one makes denormals come out right too. One product of
/// the halves then joins them into the code.
template <Rounding kRounding>
class MinifloatEncoder {
 public:
  HWY_INLINE explicit MinifloatEncoder(const Encoding& encoding)
      : MinifloatEncoder(encoding.format->minifloat, encoding.saturate) {}

  HWY_INLINE U8 nan_codes(const Block& x) const {
    if (nan_code_ == 0) return hn::Zero(kU8);
    return with_signs(byte_splat(nan_code_), x);
  }

  HWY_INLINE U8 operator()(const Block& x) const {
    return with_signs(hn::Min(pack_unsigned(codes(x.a, x.b), codes(x.c, x.d)), overflow_code_), x);
  }

 private:
  /// Where the exponent field begins in a float's high half.
  static constexpr int kExponentBit = kFractionBits - 16;

  HWY_INLINE MinifloatEncoder(const Minifloat& format, bool saturate)
      : least_normal_(as_bits(hn::Set(kF32, power_of_two(1 - format.bias)))),
        spread_(hn::Set(kF32, spread_for(format))),
        weights_(hn::Set(kI32, 1 << 16 | 1 << (kExponentBit - format.mantissa_bits))),
        shift_down_(hn::Set(kI16, 1 << (16 - kExponentBit + format.mantissa_bits))),
        overflow_code_(byte_splat(format.overflow_code(saturate))),
        sign_bit_(byte_splat(format.sign_bit())),
        nan_code_(format.nan_code) {}

  /// Its low half, an even number so that ties stay as they are, takes the least exponent off.
  static float spread_for(const Minifloat& format) {
    const int dropped = kFractionBits - format.mantissa_bits;
    const int least_exponent = kExponentBias + 1 - format.bias + dropped;
    return float_from(bits_of(power_of_two(dropped)) +
                      static_cast<uint16_t>(-(least_exponent << format.mantissa_bits)));
  }

  /// A magnitude too great for the format gets a code too great for it.
  HWY_INLINE I16 codes(F32 a, F32 b) const {
    return hn::MulHigh(pack(weigh_halves(round(a), weights_), weigh_halves(round(b), weights_)),
                       shift_down_);
  }

  HWY_INLINE I32 round(F32 x) const {
    I32 magnitude = as_bits(hn::Abs(x));
    // No tie has its last bit set, so setting it moves only ties, and away from zero. A zero is
    // spared, since it would become a denormal, which is slow.
    if constexpr (kRounding == Rounding::Round) {
      magnitude = hn::Or(magnitude, hn::Min(magnitude, hn::Set(kI32, 1)));
    }
    const F32 binade =
        as_floats(hn::Max(hn::And(as_bits(x), hn::Set(kI32, kInfBits)), least_normal_));
    const F32 sum = hn::MulAdd(binade, spread_, as_floats(magnitude));
    if constexpr (kRounding != Rounding::Floor) return as_bits(sum);
    const F32 nearest = hn::CopySign(hn::NegMulAdd(binade, spread_, sum), x);
    const I32 went_up = as_bits(hn::VecFromMask(kF32, hn::Gt(nearest, x)));
    const I32 sign = hn::BroadcastSignBit(as_bits(x));
    return hn::Add(as_bits(sum), hn::Sub(hn::Xor(went_up, sign), sign));
  }

  HWY_INLINE U8 with_signs(U8 codes, const Block& x) const {
    const auto is_negative = greater(hn::Zero(kU8), pack_signs(x));
    if constexpr (kHasMasks) return hn::IfThenElse(is_negative, hn::Add(codes, sign_bit_), codes);
    return hn::Or(codes, hn::IfThenElseZero(is_negative, sign_bit_));
  }

  I32 least_normal_;
  F32 spread_;
  I32 weights_;
  I16 shift_down_;
  U8 overflow_code_;
  U8 sign_bit_;
  uint32_t nan_code_;
};

}  // namespace lowcast::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
