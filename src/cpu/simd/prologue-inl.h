// The loop that the prologues share: it stores and measures a row's blocks, and fetches others.
#if defined(LOWCAST_PROLOGUE_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef LOWCAST_PROLOGUE_INL_H
#undef LOWCAST_PROLOGUE_INL_H
#else
#define LOWCAST_PROLOGUE_INL_H
#endif

#include "cpu/simd/keys-inl.h"
#include "cpu/simd/narrow-inl.h"
#include "cpu/simd/prologue_rows.h"

HWY_BEFORE_NAMESPACE();
namespace lowcast::cpu::HWY_NAMESPACE {

/// What a row of kFrom becomes when it keeps its width.
template <DType kFrom>
inline constexpr DType kOwnType = kFrom == DType::Float64 ? DType::Float32 : kFrom;

HWY_INLINE Block canonical_block(const Block& x) {
  return HWY_UNLIKELY(may_hold_nan(x)) ? replace_nan(x, kNaN) : x;
}

HWY_INLINE I32 greater_magnitudes(F32 a, F32 b) {
  return hn::Max(keys_of<true>(as_bits(a)), keys_of<true>(as_bits(b)));
}

/// `maker.block(i)` gives the block at element i of a row that is at least a block long.
template <DType kFrom, DType kTo, class Maker>
HWY_NOINLINE Range write_blocks(const Maker maker, int64_t n, const RowsAhead ahead, bool stream,
                                std::byte* out) {
  const Stores stores = stores_for(stream, out, n * size_of(kTo));
  I32 greatest = hn::Zero(kI32);
  for (const int64_t i : Blocks(n)) {
    if (ahead[0]) prefetch<kBlock * size_of(kFrom)>(ahead[0].data, i * size_of(kFrom));
    if (ahead[1]) prefetch<kBlock * size_of(kFrom)>(ahead[1].data, i * size_of(kFrom));
    const Block x = canonical_block(maker.block(i));
    store_block<kTo>(x, out, i, stores);
    if constexpr (kTo == DType::Float32) {
      greatest =
          hn::Max(greatest, hn::Max(greater_magnitudes(x.a, x.b), greater_magnitudes(x.c, x.d)));
    }
  }
  return {0, hn::GetLane(hn::MaxOfLanes(kI32, greatest))};
}

template <DType kFrom, class Maker>
HWY_INLINE Range write_row(const Maker& maker, int64_t n, const RowsAhead& ahead, bool stream,
                           Sink out) {
  return out.dtype == DType::Float32
             ? write_blocks<kFrom, DType::Float32>(maker, n, ahead, stream, out.data)
             : write_blocks<kFrom, kOwnType<kFrom>>(maker, n, ahead, stream, out.data);
}

/// `write_block(sink)` writes a row of under a block that has been padded to one.
template <class WriteBlock>
HWY_INLINE Range write_short_row(int64_t n, Sink out, WriteBlock write_block) {
  Padding padding;
  write_block(Sink{padding.data(), out.dtype});
  std::memcpy(out.data, padding.data(), n * size_of(out.dtype));
  return range({out.data, out.dtype}, n, /*magnitudes=*/true);
}

HWY_INLINE Source hold_if_present(Padding& padding, Source row, int64_t n) {
  return row ? padding.hold(row, n) : row;
}

}  // namespace lowcast::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
