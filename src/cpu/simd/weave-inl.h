// Takes fields of a block's floats into byte lanes. Packing would saturate them, so two vectors are
// woven into one, with a shift and a blend.
#if defined(LOWCAST_WEAVE_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef LOWCAST_WEAVE_INL_H
#undef LOWCAST_WEAVE_INL_H
#else
#define LOWCAST_WEAVE_INL_H
#endif

#include <array>

#include "cpu/simd/blocks-inl.h"

HWY_BEFORE_NAMESPACE();
namespace lowcast::cpu::HWY_NAMESPACE {

HWY_INLINE U16 weave_low_halves(I32 a, I32 b) {
  return hn::OddEven(hn::BitCast(kU16, hn::ShiftLeft<16>(b)), hn::BitCast(kU16, a));
}

HWY_INLINE U16 weave_high_halves(F32 a, F32 b) {
  return hn::OddEven(hn::BitCast(kU16, b),
                     hn::BitCast(kU16, hn::ShiftRight<16>(hn::BitCast(kU32, a))));
}

/// The byte that begins at bit kBit of each lane.
template <int kBit>
HWY_INLINE U8 weave_bytes(U16 a, U16 b) {
  if constexpr (kBit > 0) a = hn::ShiftRight<kBit>(a);
  if constexpr (kBit < 8) b = hn::ShiftLeft<8 - kBit>(b);
  return hn::OddEven(hn::BitCast(kU8, b), hn::BitCast(kU8, a));
}

/// Each word gets the low bytes of a, c, b and d.
HWY_INLINE U8 weave_low_bytes(I32 a, I32 b, I32 c, I32 d) {
  return weave_bytes<0>(weave_low_halves(a, b), weave_low_halves(c, d));
}

/// The top 16 bits of a block's values, woven.
struct Tops {
  U16 ab;
  U16 cd;

  HWY_INLINE explicit Tops(const Block& x)
      : ab(weave_high_halves(x.a, x.b)), cd(weave_high_halves(x.c, x.d)) {}

  /// The sign is each byte's top bit.
  HWY_INLINE U8 signs() const { return weave_bytes<8>(ab, cd); }
  HWY_INLINE U8 exponents() const { return weave_bytes<7>(ab, cd); }
  /// The first four bits of the fraction.
  HWY_INLINE U8 sixteenths() const { return hn::And(weave_bytes<3>(ab, cd), byte_splat(15)); }
};

HWY_INLINE U8 to_packed_order(U8 woven) {
  alignas(16) static constexpr std::array<uint8_t, 16> kPlaces{0, 4, 8, 12, 2, 6, 10, 14,
                                                               1, 5, 9, 13, 3, 7, 11, 15};
  return hn::TableLookupBytes(woven, load_table(kPlaces.data()));
}

}  // namespace lowcast::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
