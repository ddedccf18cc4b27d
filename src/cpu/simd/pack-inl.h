// Narrows a block to bytes. x86 packs two vectors into one in a single instruction, but only within
// each 16 bytes. So encoders work in that packed order, and a block is sorted once at the end.
#if defined(LOWCAST_PACK_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef LOWCAST_PACK_INL_H
#undef LOWCAST_PACK_INL_H
#else
#define LOWCAST_PACK_INL_H
#endif

#include <array>

#include "cpu/simd/blocks-inl.h"

HWY_BEFORE_NAMESPACE();
namespace lowcast::cpu::HWY_NAMESPACE {

// Highway 1.0.3 lacks most of these, and adds a fix for overflow to its NearestInt.

#if HWY_ARCH_X86

#undef LOWCAST_X86
#if HWY_TARGET <= HWY_AVX3
#define LOWCAST_X86(name) _mm512_##name
#elif HWY_TARGET == HWY_AVX2
#define LOWCAST_X86(name) _mm256_##name
#else
#define LOWCAST_X86(name) _mm_##name
#endif

/// rint(x), for x below 2^31.
HWY_INLINE I32 nearest_int(F32 x) { return I32{LOWCAST_X86(cvtps_epi32)(x.raw)}; }

// Each saturates.
HWY_INLINE I16 pack(I32 a, I32 b) { return I16{LOWCAST_X86(packs_epi32)(a.raw, b.raw)}; }
HWY_INLINE U8 pack_signed(I16 a, I16 b) { return U8{LOWCAST_X86(packs_epi16)(a.raw, b.raw)}; }
HWY_INLINE U8 pack_unsigned(I16 a, I16 b) { return U8{LOWCAST_X86(packus_epi16)(a.raw, b.raw)}; }

/// The sum of each lane's two signed halves, each times the same half of `weights`.
HWY_INLINE I32 weigh_halves(I32 x, I32 weights) {
  return I32{LOWCAST_X86(madd_epi16)(x.raw, weights.raw)};
}

#else

HWY_INLINE I32 nearest_int(F32 x) { return hn::NearestInt(x); }

HWY_INLINE I16 pack(I32 a, I32 b) { return I16(vqmovn_high_s32(vqmovn_s32(a.raw), b.raw)); }
HWY_INLINE U8 pack_signed(I16 a, I16 b) {
  return U8(vreinterpretq_u8_s8(vqmovn_high_s16(vqmovn_s16(a.raw), b.raw)));
}
HWY_INLINE U8 pack_unsigned(I16 a, I16 b) {
  return U8(vqmovun_high_s16(vqmovun_s16(a.raw), b.raw));
}

HWY_INLINE I32 weigh_halves(I32 x, I32 weights) {
  const int16x8_t halves = vreinterpretq_s16_s32(x.raw);
  const int16x8_t by = vreinterpretq_s16_s32(weights.raw);
  return I32(
      vpaddq_s32(vmull_s16(vget_low_s16(halves), vget_low_s16(by)), vmull_high_s16(halves, by)));
}

#endif

/// Each 16 bytes get four lanes of a, then of b, c and d, saturated to int8.
HWY_INLINE U8 pack_signed(I32 a, I32 b, I32 c, I32 d) {
  return pack_signed(pack(a, b), pack(c, d));
}

/// Each byte's top bit is a value's sign.
HWY_INLINE U8 pack_signs(const Block& x) {
  return pack_signed(as_bits(x.a), as_bits(x.b), as_bits(x.c), as_bits(x.d));
}

/// Which elements a block's vectors hold.
enum class Order : uint8_t {
  Plain,
  Interleaved,  ///< As `interleave_with_zeros` leaves them.
};

/// Where each run of four elements lies among the packed ones.
template <Order kOrder>
inline constexpr std::array<int32_t, kFloats> kPackedRuns = [] {
  constexpr int kTogether = kOrder == Order::Plain ? 1 : 2;
  constexpr int kPerPart = kFloats / 4 * kTogether;
  std::array<int32_t, kFloats> runs{};
  for (int run = 0; run < kFloats; ++run) {
    const int within = run % kPerPart;
    runs[run] = within / kTogether * 4 + run / kPerPart * kTogether + within % kTogether;
  }
  return runs;
}();

template <Order kOrder = Order::Plain>
HWY_INLINE U8 sort_packed(U8 packed) {
  if constexpr (kFloats == 4) return packed;
  const auto order = hn::SetTableIndices(kI32, kPackedRuns<kOrder>.data());
  return hn::BitCast(kU8, hn::TableLookupLanes(hn::BitCast(kI32, packed), order));
}

}  // namespace lowcast::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
