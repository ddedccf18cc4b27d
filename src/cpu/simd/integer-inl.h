// Encodes integer formats of 8 bits or fewer. Packing does the clamping, for it saturates.
#if defined(LOWCAST_INTEGER_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef LOWCAST_INTEGER_INL_H
#undef LOWCAST_INTEGER_INL_H
#else
#define LOWCAST_INTEGER_INL_H
#endif

#include "cpu/simd/pack-inl.h"

HWY_BEFORE_NAMESPACE();
namespace lowcast::cpu::HWY_NAMESPACE {

/// For values that are known to fit a signed format.
struct UnclampedEncoder {
  HWY_INLINE U8 operator()(const Block& x) const {
    return pack_signed(nearest_int(x.a), nearest_int(x.b), nearest_int(x.c), nearest_int(x.d));
  }
};

class IntegerEncoder {
 public:
  /// No value may be above this.
  static constexpr float kGreatest = 0x1p30F;

  HWY_INLINE IntegerEncoder(const FormatRow& format, int32_t zero_point)
      : to_least_(hn::Set(kI16, static_cast<int16_t>(zero_point - format.min))),
        width_(byte_splat(static_cast<int>(format.max - format.min))),
        least_(byte_splat(static_cast<int>(format.min))) {}

  static HWY_INLINE U8 nan_codes(const Block& /*x*/) { return hn::Zero(kU8); }

  static HWY_INLINE Block capped(const Block& x) {
    const F32 cap = hn::Set(kF32, kGreatest);
    return {hn::Min(x.a, cap), hn::Min(x.b, cap), hn::Min(x.c, cap), hn::Min(x.d, cap)};
  }

  HWY_INLINE U8 operator()(const Block& x) const { return codes(x, to_least_, to_least_); }

  /// Adds more zero points, which are the bits of int32s.
  HWY_INLINE U8 operator()(const Block& x, const Block& zero_points) const {
    const auto& [a, b, c, d] = zero_points;
    return codes(x, hn::Add(pack(as_bits(a), as_bits(b)), to_least_),
                 hn::Add(pack(as_bits(c), as_bits(d)), to_least_));
  }

 private:
  /// Counted from the format's least code, signed and unsigned formats clamp alike.
  HWY_INLINE U8 codes(const Block& x, I16 first_shift, I16 second_shift) const {
    const I16 first = hn::SaturatedAdd(pack(nearest_int(x.a), nearest_int(x.b)), first_shift);
    const I16 second = hn::SaturatedAdd(pack(nearest_int(x.c), nearest_int(x.d)), second_shift);
    return hn::Add(hn::Min(pack_unsigned(first, second), width_), least_);
  }

  I16 to_least_;
  U8 width_;
  U8 least_;
};

}  // namespace lowcast::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
