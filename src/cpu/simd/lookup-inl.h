// Tables of bytes that are longer than one shuffle reaches.
#if defined(LOWCAST_LOOKUP_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef LOWCAST_LOOKUP_INL_H
#undef LOWCAST_LOOKUP_INL_H
#else
#define LOWCAST_LOOKUP_INL_H
#endif

#include "cpu/simd/vectors-inl.h"

HWY_BEFORE_NAMESPACE();
namespace lowcast::cpu::HWY_NAMESPACE {

/// entries[index % kEntries]: a lookup in each run of 16, and a tree of selects on the higher bits.
template <int kEntries>
HWY_INLINE U8 lookup(const uint8_t* entries, U8 index) {
#if HWY_TARGET == HWY_AVX3_DL
  // VBMI has the whole of it as one instruction, which Highway 1.0.3 does not offer.
  if constexpr (kEntries == 64) {
    return U8{_mm512_permutexvar_epi8(index.raw, load(kU8, entries).raw)};
  }
  if constexpr (kEntries == 128) {
    return U8{
        _mm512_permutex2var_epi8(load(kU8, entries).raw, index.raw, load(kU8, entries + 64).raw)};
  }
#endif
  if constexpr (kEntries == 16) {
    return hn::TableLookupBytes(load_table(entries), hn::And(index, byte_splat(0x0F)));
  } else {
    return hn::IfThenElse(hn::TestBit(index, byte_splat(kEntries / 2)),
                          lookup<kEntries / 2>(entries + kEntries / 2, index),
                          lookup<kEntries / 2>(entries, index));
  }
}

}  // namespace lowcast::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
