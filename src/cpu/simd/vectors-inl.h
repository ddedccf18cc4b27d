// Vector types, and loads and stores of each element type at any byte address.
#if defined(LOWCAST_VECTORS_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef LOWCAST_VECTORS_INL_H
#undef LOWCAST_VECTORS_INL_H
#else
#define LOWCAST_VECTORS_INL_H
#endif

#include <hwy/highway.h>

#include "cpu/simd/entry_points-inl.h"
#include "cpu/tuning.h"

HWY_BEFORE_NAMESPACE();
namespace lowcast::cpu::HWY_NAMESPACE {

namespace hn = hwy::HWY_NAMESPACE;

inline constexpr hn::ScalableTag<float> kF32;
inline constexpr hn::ScalableTag<double> kF64;
inline constexpr hn::ScalableTag<int32_t> kI32;
inline constexpr hn::ScalableTag<uint32_t> kU32;
inline constexpr hn::ScalableTag<int16_t> kI16;
inline constexpr hn::ScalableTag<uint16_t> kU16;
inline constexpr hn::ScalableTag<uint8_t> kU8;
inline constexpr hn::ScalableTag<int8_t> kI8;
/// As many floats as there are doubles in a vector.
inline constexpr hn::Half<hn::ScalableTag<float>> kHalfF32;

using F32 = hn::Vec<hn::ScalableTag<float>>;
using F64 = hn::Vec<hn::ScalableTag<double>>;
using I32 = hn::Vec<hn::ScalableTag<int32_t>>;
using I16 = hn::Vec<hn::ScalableTag<int16_t>>;
using U16 = hn::Vec<hn::ScalableTag<uint16_t>>;
using U8 = hn::Vec<hn::ScalableTag<uint8_t>>;

inline constexpr int64_t kFloats = hn::MaxLanes(kF32);
inline constexpr int64_t kDoubles = kFloats / 2;
inline constexpr int64_t kBytes = kFloats * 4;

/// Highway's float16 conversions are exact only where they are one instruction.
inline constexpr bool kHasFloat16 = HWY_ARCH_ARM_A64 || (HWY_ARCH_X86 && HWY_TARGET <= HWY_AVX2);

/// Whether an operation on some lanes costs no more than one on all.
inline constexpr bool kHasMasks = HWY_ARCH_X86 && HWY_TARGET <= HWY_AVX3;

/// Where there is an FMA, three of them take far less time than a division. See Reciprocal.
inline constexpr bool kDividesByInverse = HWY_ARCH_X86 && HWY_TARGET <= HWY_AVX2;

/// Calls `body.operator()<type>()` with whichever of kTypes `dtype` is.
template <DType... kTypes, class Body>
HWY_INLINE void with_dtype(DType dtype, Body body) {
  (void)((dtype == kTypes && (body.template operator()<kTypes>(), true)) || ...);
}

template <class Body>
HWY_INLINE void with_float_dtype(DType dtype, Body body) {
  with_dtype<DType::Float32, DType::BFloat16, DType::Float16, DType::Float64>(dtype, body);
}

template <class D>
HWY_INLINE hn::Vec<D> load(D d, const void* from) {
  const hn::Repartition<uint8_t, D> bytes;
  return hn::BitCast(d, hn::LoadU(bytes, static_cast<const uint8_t*>(from)));
}

template <class V>
HWY_INLINE void store(V v, void* to) {
  const hn::Repartition<uint8_t, hn::DFromV<V>> bytes;
  hn::StoreU(hn::BitCast(bytes, v), bytes, static_cast<uint8_t*>(to));
}

/// Fetches kSize bytes from `distance` further on. Hardware follows only a few streams at a time,
/// and loses each at the end of a page.
template <int64_t kSize>
HWY_INLINE void prefetch(const std::byte* from, int64_t distance = 0) {
  constexpr int kIntoSecondLevel = 2;
  // As an integer, since the address may lie past the tensor.
  const uintptr_t address = reinterpret_cast<uintptr_t>(from) + distance;
#pragma GCC unroll 8
  for (int64_t at = 0; at < kSize; at += 64) {
    // NOLINTNEXTLINE(performance-no-int-to-ptr)
    __builtin_prefetch(reinterpret_cast<const void*>(address + at), 0, kIntoSecondLevel);
  }
}

inline constexpr int64_t kPage = 4096;

/// For data that is read in order: fetches kSize bytes from somewhere in the 64 KiB after `from`.
/// Such calls cover each 32 KiB by taking lines from its eight pages in turn. That keeps eight of
/// the hardware's streams going, and an Intel core then gets a quarter more from memory.
template <int64_t kSize>
HWY_INLINE void prefetch_across_pages(const std::byte* from) {
  constexpr uintptr_t kWindow = 8 * kPage;
  constexpr uintptr_t kLines = (kSize + 63) / 64;
  const uintptr_t address = reinterpret_cast<uintptr_t>(from);
  const uintptr_t page = address / 64 & (8 - kLines);
  const uintptr_t line = address % kWindow / (8 * 64);
  const uintptr_t first = address - address % kWindow + kWindow + page * kPage + line * 64;
#pragma GCC unroll 8
  for (uintptr_t i = 0; i < kLines; ++i) prefetch<1>(nullptr, first + i * kPage);
}

/// For data that is read in order, kSize bytes at a time.
template <int64_t kSize>
HWY_INLINE void prefetch_in_order(const std::byte* from) {
  fetches_across_pages() ? prefetch_across_pages<kSize>(from) : prefetch<kSize>(from, kPage);
}

/// A streamed store bypasses the cache and must be aligned. malloc aligns to 16 bytes only, so a
/// vector can also go in pieces of that size, which the processor joins into cache lines.
enum class Stores : uint8_t { Cached, StreamedPieces, Streamed };

inline constexpr int64_t kPiece = 16;

HWY_INLINE Stores stores_for(bool stream, const std::byte* row, int64_t bytes) {
  const uintptr_t ends = reinterpret_cast<uintptr_t>(row) | bytes;
  if (!stream || ends % kPiece != 0) return Stores::Cached;
  return ends % kBytes == 0 ? Stores::Streamed : Stores::StreamedPieces;
}

template <class V>
HWY_INLINE void stream_pieces(V bytes, uint8_t* to) {
  const hn::DFromV<V> d;
  if constexpr (hn::MaxLanes(d) == kPiece) {
    hn::Stream(bytes, d, to);
  } else {
    const hn::Half<hn::DFromV<V>> half;
    stream_pieces(hn::LowerHalf(half, bytes), to);
    stream_pieces(hn::UpperHalf(half, bytes), to + hn::MaxLanes(half));
  }
}

template <class V>
HWY_INLINE void store(V v, std::byte* to, Stores stores) {
  if (stores == Stores::Cached) return store(v, to);
  auto* bytes = reinterpret_cast<uint8_t*>(to);
  const hn::Repartition<uint8_t, hn::DFromV<V>> d;
  if (stores == Stores::Streamed) return hn::Stream(hn::BitCast(d, v), d, bytes);
  stream_pieces(hn::BitCast(d, v), bytes);
}

template <class D>
HWY_INLINE hn::Vec<D> widen_float16(D d, hn::Vec<hn::RebindToSigned<D>> code) {
  const hn::RebindToSigned<D> di;
  const auto magnitude = hn::And(code, hn::Set(di, 0x7FFF));
  const auto rebias = hn::Set(di, (kExponentBias - kFloat16.bias) << kFractionBits);
  const auto normal = hn::Add(hn::ShiftLeft<13>(magnitude), rebias);
  const auto denormal = hn::BitCast(di, hn::Mul(hn::ConvertTo(d, magnitude), hn::Set(d, 0x1p-24F)));
  auto bits = hn::IfThenElse(hn::Lt(magnitude, hn::Set(di, 0x400)), denormal, normal);
  // Adding the bias again fills the exponent field of Inf and NaN.
  bits = hn::Add(bits, hn::IfThenElseZero(hn::Gt(magnitude, hn::Set(di, 0x7BFF)), rebias));
  return hn::BitCast(d, hn::Or(bits, hn::ShiftLeft<16>(hn::Xor(code, magnitude))));
}

/// A vector of floats from as many elements of kType.
template <DType kType, class D>
HWY_INLINE hn::Vec<D> load_floats(D d, const std::byte* from) {
  const hn::RebindToSigned<D> di;
  const hn::Rebind<uint16_t, D> halves;
  if constexpr (kType == DType::Float32) {
    return load(d, from);
  } else if constexpr (kType == DType::BFloat16) {
    return hn::BitCast(d, hn::ShiftLeft<16>(hn::PromoteTo(di, load(halves, from))));
  } else if constexpr (kType == DType::Float16 && kHasFloat16) {
    return hn::PromoteTo(d, load(hn::Rebind<hwy::float16_t, D>(), from));
  } else if constexpr (kType == DType::Float16) {
    return widen_float16(d, hn::PromoteTo(di, load(halves, from)));
  } else if constexpr (kType == DType::Float64 && hn::MaxLanes(D()) == kDoubles) {
    return hn::DemoteTo(d, load(kF64, from));
  } else if constexpr (kType == DType::Float64) {
    return hn::Combine(d, load_floats<kType>(kHalfF32, from + kBytes),
                       load_floats<kType>(kHalfF32, from));
  } else if constexpr (kType == DType::Int32) {
    return hn::ConvertTo(d, load(di, from));
  } else {
    using Byte = std::conditional_t<kType == DType::Int8, int8_t, uint8_t>;
    return hn::ConvertTo(d, hn::PromoteTo(di, load(hn::Rebind<Byte, D>(), from)));
  }
}

HWY_INLINE I32 as_bits(F32 v) { return hn::BitCast(kI32, v); }
HWY_INLINE F32 as_floats(I32 v) { return hn::BitCast(kF32, v); }

/// Adding this rounds a value below 2^22 to a whole number, which lands in the sum's low bits.
inline constexpr float kRoundingBias = 0x1.8p23F;
/// The same for a double below 2^51.
inline constexpr double kDoubleRoundingBias = 0x1.8p52;

/// The low 32 bits of each lane, in order.
HWY_INLINE I32 low_words(F64 a, F64 b) {
  return hn::ConcatEven(kI32, hn::BitCast(kI32, b), hn::BitCast(kI32, a));
}

template <class V>
HWY_INLINE U16 low_halves(V a, V b) {
  return hn::ConcatEven(kU16, hn::BitCast(kU16, b), hn::BitCast(kU16, a));
}

template <class V>
HWY_INLINE U16 high_halves(V a, V b) {
  return hn::ConcatOdd(kU16, hn::BitCast(kU16, b), hn::BitCast(kU16, a));
}

HWY_INLINE U8 low_bytes(U16 a, U16 b) {
  return hn::ConcatEven(kU8, hn::BitCast(kU8, b), hn::BitCast(kU8, a));
}

HWY_INLINE U8 byte_splat(uint32_t value) { return hn::Set(kU8, static_cast<uint8_t>(value)); }

/// a > b, for bytes below 128.
HWY_INLINE auto greater(U8 a, U8 b) {
  return hn::RebindMask(kU8, hn::Gt(hn::BitCast(kI8, a), hn::BitCast(kI8, b)));
}

/// A 16-byte table for TableLookupBytes.
HWY_INLINE U8 load_table(const uint8_t* entries) { return hn::LoadDup128(kU8, entries); }

}  // namespace lowcast::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
