// Encodes HiFloat8 in byte lanes, where a table lookup serves four float vectors at once.
#if defined(LOWCAST_HIFLOAT8_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef LOWCAST_HIFLOAT8_INL_H
#undef LOWCAST_HIFLOAT8_INL_H
#else
#define LOWCAST_HIFLOAT8_INL_H
#endif

#include <array>
#include <bit>

#include "cpu/simd/weave-inl.h"

HWY_BEFORE_NAMESPACE();
namespace lowcast::cpu::HWY_NAMESPACE {

struct alignas(16) HiFloatTables {
  using Table = std::array<uint8_t, 16>;

  /// Half a step, in sixteenths of the binade, by |E| - 1. E = 0 has the width of E = 1.
  Table half_step;
  /// The mantissa, by its bits followed by a 1 and then zeros. The 1 tells the width.
  Table mantissa;
  /// The code of 2^E is positive[max(E, 0)] ^ negative[max(-E, 0)].
  Table positive;
  Table negative;
};

inline constexpr HiFloatTables kHiFloatTables = [] {
  HiFloatTables tables{};
  for (int i = 0; i < 16; ++i) {
    tables.half_step[i] = 8 >> hifloat8::mantissa_bits(-i - 1);
    tables.mantissa[i] = i >> (std::countr_zero(static_cast<uint8_t>(i)) + 1);
    tables.positive[i] = hifloat8::power_code(i);
    tables.negative[i] = hifloat8::power_code(-i) ^ hifloat8::power_code(0);
  }
  return tables;
}();

/// There is one zero: the code that would be -0 is NaN.
HWY_INLINE U8 with_hifloat8_signs(U8 codes, U8 signs) {
  const U8 with_signs = hn::OrAnd(codes, signs, byte_splat(hifloat8::kSign));
  return hn::IfThenZeroElse(hn::Eq(codes, hn::Zero(kU8)), with_signs);
}

template <Rounding kRounding>
class HiFloatEncoder {
 public:
  HWY_INLINE explicit HiFloatEncoder(const Encoding& encoding)
      : overflow_code_(byte_splat(encoding.saturate ? hifloat8::kMaxCode : hifloat8::kInfCode)) {}

  HWY_INLINE U8 nan_codes(const Block& /*x*/) const { return byte_splat(hifloat8::kNaNCode); }

  HWY_INLINE U8 operator()(const Block& x) const {
    const Tops tops(x);
    const U8 exponent = tops.exponents();

    const U8 distance = hn::Min(hn::Or(above_one(exponent), below_one(exponent)), byte_splat(16));
    const U8 half = lookup(kHiFloatTables.half_step, hn::SaturatedSub(distance, byte_splat(1)));
    const U8 sum = hn::Add(tops.sixteenths(), increment(x, exponent, distance, half));

    // On a carry the kept bits are all 0, so it does not matter that the width may change.
    const U8 marked = hn::And(hn::Or(sum, half), hn::Sub(byte_splat(16), half));
    const U8 carry = hn::IfThenElseZero(greater(sum, byte_splat(15)), byte_splat(1));
    const U8 code =
        code_of(hn::SaturatedAdd(exponent, carry), lookup(kHiFloatTables.mantissa, marked));
    return to_packed_order(with_hifloat8_signs(code, tops.signs()));
  }

 private:
  static constexpr int kZeroBiased = hifloat8::kZeroExponent + kExponentBias;

  static HWY_INLINE U8 lookup(const HiFloatTables::Table& table, U8 index) {
    return hn::TableLookupBytes(load_table(table.data()), index);
  }
  static HWY_INLINE U8 above_one(U8 exponent) {
    return hn::SaturatedSub(exponent, byte_splat(kExponentBias));
  }
  static HWY_INLINE U8 below_one(U8 exponent) {
    return hn::SaturatedSub(byte_splat(kExponentBias), exponent);
  }

  /// What to add to the fraction, in sixteenths, before its dropped bits are cut off.
  static HWY_INLINE U8 increment(const Block& x, U8 exponent, U8 distance, U8 half) {
    if constexpr (kRounding == Rounding::Hybrid) {
      const U8 down =
          weave_low_bytes(stays_down(x.a), stays_down(x.b), stays_down(x.c), stays_down(x.d));
      return hn::IfThenElse(greater(distance, byte_splat(hifloat8::kHybridFromExponent - 1)),
                            hn::AndNot(down, hn::Add(half, half)), half);
    } else {
      return hn::IfThenElse(hn::Eq(exponent, byte_splat(kZeroBiased)), byte_splat(16), half);
    }
  }

  /// All ones where hybrid rounding goes down, for |E| of 4 or more.
  static HWY_INLINE I32 stays_down(F32 x) {
    const I32 bits = as_bits(hn::Abs(x));
    const I32 mask = hn::Set(kI32, hifloat8::kHybridMask);
    const I32 exponent = hn::Sub(hn::ShiftRight<kFractionBits>(bits), hn::Set(kI32, kExponentBias));
    const I32 distance = hn::Abs(exponent);
    I32 dropped = hn::IfThenElse(hn::Lt(distance, hn::Set(kI32, 8)), hn::ShiftRight<7>(bits),
                                 hn::ShiftRight<8>(bits));
    dropped = hn::IfThenElse(hn::Gt(distance, hn::Set(kI32, hifloat8::kMaxExponent)),
                             hn::ShiftRight<9>(bits), dropped);
    dropped = hn::IfThenElse(hn::Eq(exponent, hn::Set(kI32, hifloat8::kZeroExponent)),
                             hn::Or(hn::ShiftRight<10>(bits), hn::Set(kI32, 0x2000)), dropped);
    return hn::VecFromMask(kI32, hn::Lt(hn::And(dropped, mask), hn::And(bits, mask)));
  }

  HWY_INLINE U8 code_of(U8 exponent, U8 mantissa) const {
    const U8 limit = byte_splat(hifloat8::kMaxExponent);
    const U8 above = above_one(exponent);
    const U8 below = below_one(exponent);
    const U8 power = hn::Xor(lookup(kHiFloatTables.positive, hn::Min(above, limit)),
                             lookup(kHiFloatTables.negative, hn::Min(below, limit)));
    const U8 code =
        hn::IfThenElse(greater(below, limit), hn::SaturatedSub(exponent, byte_splat(kZeroBiased)),
                       hn::Add(power, mantissa));
    // Inf's code stands where 1.5 * 2^15 would, and a mantissa up there is 0 or 1.
    const U8 reach = hn::Add(hn::Min(above, byte_splat(16)), mantissa);
    return hn::IfThenElse(greater(reach, limit), overflow_code_, code);
  }

  U8 overflow_code_;
};

}  // namespace lowcast::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
